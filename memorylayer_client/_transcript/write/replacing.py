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


def race_name(situation: Situation) -> list[object] | None:
    """Racers name their first row after the last message that they retire, so one is refused.

    Return None if this replacement's first row is stored.
    """
    name, first = _race(situation)
    if first and not unfinished_rival(situation):
        return None
    return name


def unfinished_rival(situation: Situation) -> list[Row]:
    """Return the rows of a call that has won the race, but has not stored its last row."""
    first = _race(situation)[1] if situation.wanted.replaces and situation.to_retire else None
    if first is None or any(message.id == first.message_id for message in situation.messages):
        return []
    start, end = first.place, first.place._replace(tie=math.floor(first.place.tie) + 1)
    return [
        row for row in situation.thread.rows if start <= row.place < end and row.time >= first.time
    ]


def _race(situation: Situation) -> tuple[list[object], Row | None]:
    """Return the first row name that no rival has taken, and the latest rival's row, if any."""
    to_retire = situation.to_retire
    last = next((row for row in reversed(to_retire) if not is_summary(row.message)), to_retire[-1])
    name: list[object] = ["instead", last.message_id, last.mark.life, last.place.time.isoformat()]
    live, first = {row.id: row for row in situation.thread.rows}, None
    while row := live.get(row_id(*situation.wanted.address, name, None, situation.thread.cleared)):
        name, first = [*name, row.time.isoformat()], row
    return name, first


def places_of_the_new(situation: Situation) -> dict[str, Place]:
    """Return places just after the first old messages, or after the last new one that is stored.

    The rest of an exclusive save's turn also follows its start, if others have come in between.
    """
    if not (situation.wanted.races and situation.to_append):
        return {}
    live = situation.thread.live
    last_held = max((n for n, m in enumerate(situation.messages) if m.id in live), default=-1)
    rows = situation.to_retire[:1] + (
        [live[situation.messages[last_held].id]] if last_held >= 0 else []
    )
    rows += [live[name] for name in situation.wanted.behind]
    if not rows:
        return {}
    if situation.wanted.exclusive and (
        rows[0].message_id not in situation.progress.appended
        or rows[0] is situation.thread.rows[-1]
    ):
        return {}
    number = max(situation.thread.order[row.message_id] for row in rows)
    # The end of the run is as good as its start, and is inside more followers' windows.
    going, later = set(situation.to_retire), situation.thread.rows[number + 1 :]
    run = list(takewhile(going.__contains__, later))
    place = situation.thread.rows[number + len(run)].place
    following = later[len(run)].place if len(run) < len(later) else None
    room = following.tie - place.tie if following and following[:2] == place[:2] else 1.0
    new = situation.messages[last_held + 1 :]
    step = room / (len(new) + 1)
    return {m.id: place._replace(tie=place.tie + step * n) for n, m in enumerate(new, 1)}


def name_behind(situation: Situation) -> list[object]:
    """Racers who stand behind the same messages name their row after the last of those."""
    last = situation.thread.live[
        max(situation.wanted.behind, key=situation.thread.order.__getitem__)
    ]
    return ["behind", last.message_id, last.mark.life, last.place.time.isoformat()]


def why_it_cannot_stand_behind(situation: Situation) -> str:
    missing = next(
        (name for name in situation.wanted.behind if name not in situation.thread.live), None
    )
    if missing is not None:
        return _it_has_gone(situation, missing)
    return f"message {situation.left_out[0].id!r} has been taken out" if situation.left_out else ""


def why_the_replacement_has_lost(situation: Situation) -> str:
    """Return "" unless old messages have gone, and not by this call or one that it repeats."""
    progress, new = situation.progress, {message.id for message in situation.wanted.messages}
    old = [name for name in situation.wanted.replaces or () if name not in new]
    missing = next((name for name in old if name not in situation.thread.live), None)
    if missing is None:
        return ""
    firsts = [progress.first_marks.get(name) for name in old]
    came_second = (
        all(row and row.message_id not in new for row in firsts) and not situation.left_out
    )
    if _has_left_its_mark(situation, set(old)) and not (came_second and progress.appended):
        return ""
    return _it_has_gone(situation, missing)


def _it_has_gone(situation: Situation, missing: str) -> str:
    cause = "someone has removed it, or the id is wrong"
    if missing in situation.thread.retired and not situation.is_removal(missing):
        cause = "another call has replaced it"
    return f"message {missing!r} is no longer in it ({cause}), so nothing was stored in its place"


def _has_left_its_mark(situation: Situation, old: set[str]) -> bool:
    progress = situation.progress
    differing = {m.id for m, _, how in situation.differing if how is not Standing.OUTDATED}
    if not (situation.to_append or situation.left_out or differing or progress.appended):
        return True
    if any(
        m.id in progress.acknowledged and m.id in situation.thread.retired
        for m in situation.left_out
    ):
        return True  # Its own messages have been replaced in turn.
    return any(
        not old.isdisjoint(row.mark.retires)
        for message, row in situation.present
        if message.id not in differing
        and (
            message is situation.messages[-1] or message.id in progress.appended | progress.updated
        )
    )
