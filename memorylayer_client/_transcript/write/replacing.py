"""A replacement: where its messages stand, and which of several wins.

The server has no conditional write, but it refuses a second row with the same id. So racing calls
derive their first row's id from the last message that they replace, and the server picks one.
"""

import math
from itertools import takewhile

from ..rows.marks import Place
from ..rows.roles import is_summary
from ..rows.row import Row, row_id
from .situation import Situation
from .standing import Standing


def race_name(now: Situation) -> list[object] | None:
    """Racers name their first row after the last message that they retire, so one is refused.

    Return None if this replacement's first row is stored.
    """
    name, first = _race(now)
    if first and not unfinished_rival(now):
        return None
    return name


def unfinished_rival(now: Situation) -> list[Row]:
    """Return the rows of a call that has won the race, but has not stored its last row."""
    first = _race(now)[1] if now.wanted.replaces and now.to_retire else None
    if first is None or any(message.id == first.message_id for message in now.messages):
        return []
    start, end = first.place, first.place._replace(tie=math.floor(first.place.tie) + 1)
    return [row for row in now.thread.rows if start <= row.place < end and row.time >= first.time]


def _race(now: Situation) -> tuple[list[object], Row | None]:
    """Return the first row name that no rival has taken, and the latest rival's row, if any."""
    to_retire = now.to_retire
    last = next((row for row in reversed(to_retire) if not is_summary(row.message)), to_retire[-1])
    name: list[object] = ["instead", last.message_id, last.mark.life, last.place.time.isoformat()]
    live, first = {row.id: row for row in now.thread.rows}, None
    while row := live.get(row_id(*now.wanted.address, name, None, now.thread.cleared)):
        name, first = [*name, row.time.isoformat()], row
    return name, first


def places_of_the_new(now: Situation) -> dict[str, Place]:
    """Return places just after the first old messages, or after the last new one that is stored.

    The rest of an exclusive save's turn also follows its start, if others have come in between.
    """
    if not (now.wanted.races and now.to_append):
        return {}
    live = now.thread.live
    last_held = max((n for n, m in enumerate(now.messages) if m.id in live), default=-1)
    rows = now.to_retire[:1] + ([live[now.messages[last_held].id]] if last_held >= 0 else [])
    rows += [live[name] for name in now.wanted.behind]
    if not rows:
        return {}
    if now.wanted.exclusive and (
        rows[0].message_id not in now.call.appended or rows[0] is now.thread.rows[-1]
    ):
        return {}
    number = max(now.thread.order[row.message_id] for row in rows)
    # The end of the run is as good as its start, and is inside more followers' windows.
    going, later = set(now.to_retire), now.thread.rows[number + 1 :]
    run = list(takewhile(going.__contains__, later))
    place = now.thread.rows[number + len(run)].place
    following = later[len(run)].place if len(run) < len(later) else None
    room = following.tie - place.tie if following and following[:2] == place[:2] else 1.0
    new = now.messages[last_held + 1 :]
    step = room / (len(new) + 1)
    return {m.id: place._replace(tie=place.tie + step * n) for n, m in enumerate(new, 1)}


def name_behind(now: Situation) -> list[object]:
    """Racers who stand behind the same messages name their row after the last of those."""
    last = now.thread.live[max(now.wanted.behind, key=now.thread.order.__getitem__)]
    return ["behind", last.message_id, last.mark.life, last.place.time.isoformat()]


def why_it_cannot_stand_behind(now: Situation) -> str:
    missing = next((name for name in now.wanted.behind if name not in now.thread.live), None)
    if missing is not None:
        return _it_has_gone(now, missing)
    return f"message {now.left_out[0].id!r} has been taken out" if now.left_out else ""


def why_the_replacement_has_lost(now: Situation) -> str:
    """Return "" unless old messages have gone, and not by this call or one that it repeats."""
    call, new = now.call, {message.id for message in now.wanted.messages}
    old = [name for name in now.wanted.replaces or () if name not in new]
    missing = next((name for name in old if name not in now.thread.live), None)
    if missing is None:
        return ""
    firsts = [call.first_marks.get(name) for name in old]
    came_second = all(row and row.message_id not in new for row in firsts) and not now.left_out
    if _has_left_its_mark(now, set(old)) and not (came_second and call.appended):
        return ""
    return _it_has_gone(now, missing)


def _it_has_gone(now: Situation, missing: str) -> str:
    cause = "someone has removed it, or the id is wrong"
    if missing in now.thread.retired and not now.is_removal(missing):
        cause = "another call has replaced it"
    return f"message {missing!r} is no longer in it ({cause}), so nothing was stored in its place"


def _has_left_its_mark(now: Situation, old: set[str]) -> bool:
    call = now.call
    differing = {m.id for m, _, how in now.differing if how is not Standing.OUTDATED}
    if not (now.to_append or now.left_out or differing or call.appended):
        return True
    if any(m.id in call.acknowledged and m.id in now.thread.retired for m in now.left_out):
        return True  # Its own messages have been replaced in turn.
    return any(
        not old.isdisjoint(row.mark.retires)
        for message, row in now.present
        if message.id not in differing
        and (message is now.messages[-1] or message.id in call.appended | call.updated)
    )
