"""Which rows to append, with which marks, and under which ids."""

from collections.abc import Iterator

from ..._messages.message import ChatMessage
from ..rows.marks import UNMARKED, Mark, Place
from ..rows.ordering import Transcript
from ..rows.roles import is_summary
from ..rows.row import Row, row_id
from .repairs import repairs
from .situation import Situation
from .steps import Draft

# A taken row id fails like any passing fault. This many in a row are worth looking into.
SUSPICIOUS_REFUSALS = 2
_MAX_HANDED_ON = 500
_MAX_RESENDS = 3


def drafts(now: Situation) -> list[Draft]:
    """Return the rows that the thread lacks, in the order to send them."""
    if probe := _probe_of_plain_id(now):
        return [probe]
    owned = now.cached.plain_ids_are_taken or now.has_owned_ids
    places, moved = repairs(now) if now.held else ({}, set())
    updates = {m.id for m, row in now.differing if now.wanted.update or _was_damaged(now, row)}
    absent = {message.id for message in now.absent}
    found = []
    rewrites = updates or moved or places or now.cached.spent
    for message in now.messages if rewrites else now.absent:
        if message.id in absent:
            found.append(_first_version(now, message, places.get(message.id), owned))
        elif row := now.thread.live.get(message.id):
            if message.id in updates:
                found.append(_next_version(now, row, message))
            elif row.key in moved or row.id in now.cached.spent or message.id in places:
                copy = row.message or message
                draft = _next_version(now, row, copy, places.get(message.id), is_copy=True)
                found.append(draft._replace(is_moved=row.key in moved))
    if now.wanted.exclusive and (
        moves := [d for d in found if d.is_copy and d.message.id in places]
    ):
        return moves  # Whose turn it is shows only once the thread is in order.
    if now.wanted.exclusive and now.absent:
        first = found.pop(next(n for n, draft in enumerate(found) if draft.over is None))
        found.insert(0, _as_compare_and_set(now, first))
    if now.victims:
        found = _retiring(now, found)
    if not found and now.thread.dead and not now.wanted.clears:
        found = _keeping_marks(now)
    refusals = now.call.refusals[found[0].message.id] if found else 0
    if refusals and refusals % SUSPICIOUS_REFUSALS == 0 and _can_collide(found[0]) and not owned:
        return [found[0]._replace(owned=True, is_trial=True)] if now.cached.owner else found
    return found


def id_for(draft: Draft, home: tuple[str, str], now: Situation) -> str:
    """Return the draft's row id: the first of its series that is not spent or on a dead row."""
    owner = now.cached.owner if draft.owned else None
    chosen, number = row_id(*home, draft.name, owner), 0
    while chosen in now.cached.spent or chosen in [row.id for row, _ in now.thread.dead]:
        number += 1
        chosen = row_id(*home, ["again", draft.name, number], owner)
    return chosen


def _was_damaged(now: Situation, row: Row) -> bool:
    """Whether a row that differs is this call's own. Aether can lose a piece of a large request."""
    own = now.call.acknowledged.get(row.message_id)
    is_ours = own is not None and own.key == row.key and row.message_id in now.call.appended
    return is_ours and row.mark.version < _MAX_RESENDS


def _can_collide(draft: Draft) -> bool:
    """Whether another user's thread of this name could have the same id: it names no row's time."""
    return isinstance(draft.name, str) or draft.name[0] == "first"


def _probe_of_plain_id(now: Situation) -> Draft | None:
    """After an owned id was accepted, the plain one is tried again, and is kept if it is free."""
    trial = now.call.trial
    row = now.thread.live.get(trial.message.id) if trial else None
    if trial is None or row is None or not row.has_owned_id:
        return None
    return _next_version(now, row, trial.message, is_copy=True)._replace(name=trial.name)


def _first_version(now: Situation, message: ChatMessage, place: Place | None, owned: bool) -> Draft:
    if retirement := now.thread.retired.get(message.id):
        life, time = retirement.life, retirement.by.time.isoformat()
        return Draft(message, ["revives", message.id, life, time], Mark(life + 1, place=place))
    return Draft(message, message.id, Mark(place=place) if place else UNMARKED, owned=owned)


def _next_version(
    now: Situation,
    row: Row,
    message: ChatMessage,
    place: Place | None = None,
    *,
    is_copy: bool = False,
) -> Draft:
    # Those who race to supersede one row derive the same id, so the server takes one at a time.
    mark = Mark(
        row.mark.life, row.mark.version + 1, place or row.place, row.index, row.mark.retires
    )
    return Draft(message, ["over", row.id, row.time.isoformat()], mark, row, is_copy=is_copy)


def _as_compare_and_set(now: Situation, draft: Draft) -> Draft:
    """Name the row after the one that it follows, so that the server takes one racer's only."""
    rows = (row for row in reversed(now.thread.rows) if not is_summary(row.message))
    last = next(rows, None)
    # Where an earlier winner was removed, its id must not come round again.
    start = last.index + 1 if last else 0
    used = {row.index for row in now.copy.rows}
    hole = next((n for n in reversed(range(start, now.copy.count)) if n not in used), None)
    if last is None:
        return draft._replace(name=["first", hole])
    time = last.place.time.isoformat()
    return draft._replace(name=["after", last.message_id, time, hole], owned=False)


def _retiring(now: Situation, found: list[Draft]) -> list[Draft]:
    """Put the mark on the last row, so that old messages go only once all new ones are stored."""
    if not found:
        victims = set(now.victims)
        survivor = next((row for row in reversed(now.thread.rows) if row not in victims), None)
        if survivor is None or (message := survivor.message) is None:
            return []
        found = [_next_version(now, survivor, message, is_copy=True)]
    last = found[-1]
    handed_on = dict(last.mark.retires)
    for row in now.victims:
        handed_on |= row.mark.retires
    retires = dict(list(handed_on.items())[-_MAX_HANDED_ON:])
    new = {message.id for message in now.wanted.messages}
    for name in now.wanted.replaces or ():
        if name not in new and not now.thread.knows(name):
            retires[name] = 0, now.copy.count  # It may be on its way.
    retires |= {row.message_id: (row.mark.life, row.position) for row in now.victims}
    return [*found[:-1], last._replace(mark=last.mark._replace(retires=retires))]


def _keeping_marks(now: Situation) -> list[Draft]:
    """A racer's row can outrank or retire one that has a mark. It then takes that over."""
    for loser, winner in _heirs(now.thread):
        held, message = winner.mark.retires, winner.message
        if (
            now.thread.live.get(winner.message_id) is not winner
            or winner.message_id in now.wanted.removes
        ):
            continue
        lacking = {
            name: (life, position)
            for name, (life, position) in loser.mark.retires.items()
            if name in now.thread.retired and life > held.get(name, (-1, 0))[0]
        }
        if lacking and message and len(held) < _MAX_HANDED_ON:
            draft = _next_version(now, winner, message, is_copy=True)
            return [draft._replace(mark=draft.mark._replace(retires={**held, **lacking}))]
    return []


def _heirs(thread: Transcript) -> Iterator[tuple[Row, Row]]:
    """Yield each dead row with the row that is to keep its marks."""
    dead = {row for row, _ in thread.dead}
    for loser, winner in thread.dead:
        yield loser, winner
        # Racers can each retire the row that has the other's mark, so that neither can go first.
        if loser.mark.retires and winner in dead and winner.time <= loser.time and thread.rows:
            yield winner, thread.rows[-1]
