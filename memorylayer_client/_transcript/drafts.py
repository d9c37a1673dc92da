"""Which rows to append, with which marks, and under which ids."""

from bisect import bisect_left
from itertools import groupby

from .._messages.message import ChatMessage
from .rows.marks import UNMARKED, Mark, Place
from .rows.ordering import by_index
from .rows.row import Row, row_id
from .situation import Situation, is_summary, keeps_its_place
from .steps import Draft
from .table import BATCH_ROWS

# A taken row id fails like any passing fault. This many in a row are worth looking into.
SUSPICIOUS_REFUSALS = 2
_MAX_HANDED_ON = 500


def drafts(now: Situation) -> list[Draft]:
    """Return the rows that the thread lacks, in the order to send them."""
    if probe := _probe_of_plain_id(now):
        return [probe]
    owned = now.memory.plain_ids_are_taken or now.view.has_owned_ids
    places, moved = _repair(now) if now.held else ({}, set())
    updates = {message.id for message, _ in now.differing} if now.wanted.update else set()
    absent = {message.id for message in now.absent}
    found = []
    for message in now.messages:
        if message.id in absent:
            found.append(_first_version(now, message, places.get(message.id), owned))
        elif row := now.view.live.get(message.id):
            if message.id in updates:
                found.append(_next_version(now, row, message))
            elif row.key in moved or row.id in now.memory.spent or message.id in places:
                copy = now.known.message_of(row) or message
                draft = _next_version(now, row, copy, places.get(message.id), is_copy=True)
                found.append(draft._replace(is_moved=row.key in moved))
    if now.wanted.exclusive and now.absent:
        first = found.pop(next(n for n, draft in enumerate(found) if draft.over is None))
        found.insert(0, _as_compare_and_set(now, first))
    if now.victims:
        found = _retiring(now, found)
    if not found and now.view.dead and now.call.reads and not now.wanted.clears:
        found = _keeping_marks(now)
    refusals = now.call.refusals[found[0].message.id] if found else 0
    if refusals and refusals % SUSPICIOUS_REFUSALS == 0 and _can_collide(found[0]) and not owned:
        return [found[0]._replace(owned=True, is_trial=True)] if now.memory.owner else found
    return found


def id_for(draft: Draft, home: tuple[str, str], now: Situation) -> str:
    """Return the draft's row id: the first of its series that is not spent or on a dead row."""
    owner = now.memory.owner if draft.owned else None
    chosen, number = row_id(*home, draft.name, owner), 0
    while chosen in now.memory.spent or chosen in [row.id for row, _ in now.view.dead]:
        number += 1
        chosen = row_id(*home, ["again", draft.name, number], owner)
    return chosen


def _can_collide(draft: Draft) -> bool:
    """Whether another user's thread of this name could have the same id: it names no row's time."""
    return isinstance(draft.name, str) or draft.name[0] == "first"


def _probe_of_plain_id(now: Situation) -> Draft | None:
    """After an owned id was accepted, the plain one is tried again, and is kept if it is free."""
    trial = now.call.trial
    row = now.view.live.get(trial.message.id) if trial else None
    if trial is None or row is None or not row.has_owned_id:
        return None
    return _next_version(now, row, trial.message, is_copy=True)._replace(name=trial.name)


def _first_version(now: Situation, message: ChatMessage, place: Place | None, owned: bool) -> Draft:
    if retirement := now.view.retired.get(message.id):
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
    mark = row.mark._replace(version=row.mark.version + 1, place=place or row.place, over=row.index)
    return Draft(message, ["over", row.id, row.time.isoformat()], mark, row, is_copy=is_copy)


def _as_compare_and_set(now: Situation, draft: Draft) -> Draft:
    """Name the row after the one that it follows, so that the server takes one racer's only."""
    rows = (row for row in reversed(now.view.rows) if not is_summary(now.known.message_of(row)))
    last = next(rows, None)
    # Where an earlier winner was removed, its id must not come round again.
    start = last.index + 1 if last else 0
    used = {row.index for row in now.known.rows[bisect_left(now.known.rows, start, key=by_index) :]}
    hole = next((n for n in reversed(range(start, now.known.count)) if n not in used), None)
    if last is None:
        return draft._replace(name=["first", hole])
    time = last.place.time.isoformat()
    return draft._replace(name=["after", last.message_id, time, hole], owned=False)


def _retiring(now: Situation, found: list[Draft]) -> list[Draft]:
    """Put the mark on the last row, so that old messages go only once all new ones are stored."""
    if not found:
        victims = set(now.victims)
        survivor = next((row for row in reversed(now.view.rows) if row not in victims), None)
        if survivor is None or (message := now.known.message_of(survivor)) is None:
            return []
        found = [_next_version(now, survivor, message, is_copy=True)]
    last = found[-1]
    handed_on = dict(last.mark.retires)
    for row in now.victims:
        handed_on |= row.mark.retires
    retires = dict(list(handed_on.items())[-_MAX_HANDED_ON:])
    new = {message.id for message in now.wanted.messages}
    for name in now.wanted.replaces or ():
        if name not in new and not now.view.knows(name):
            retires[name] = 0, now.known.count  # It may be on its way.
    retires |= {row.message_id: (row.mark.life, row.place.position) for row in now.victims}
    return [*found[:-1], last._replace(mark=last.mark._replace(retires=retires))]


def _keeping_marks(now: Situation) -> list[Draft]:
    """A racer's copy of a message can win over the one that has a mark. It then takes that over."""
    for loser, winner in now.view.dead:
        held, message = winner.mark.retires, now.known.message_of(winner)
        if loser.message_id != winner.message_id or loser.message_id in now.wanted.removes:
            continue
        lacking = {
            k: v for k, v in loser.mark.retires.items() if k not in held or v[0] > held[k][0]
        }
        if lacking and message and len(held) < _MAX_HANDED_ON:
            draft = _next_version(now, winner, message, is_copy=True)
            return [draft._replace(mark=draft.mark._replace(retires={**held, **lacking}))]
    return []


def _repair(now: Situation) -> tuple[dict[str, Place], set[object]]:
    """Return places for messages that would be out of order, and the rows to rewrite behind them.

    A place puts a message in order for this package's readers at once, and moves no other.
    Rewriting what follows it does the same for clients that know nothing of marks.
    """
    moved: set[object] = set(now.call.moving)
    places = _after_a_slow_clock(now)
    absent = {message.id for message in now.absent}
    if now.wanted.unread:
        # An append that did not look may have put a row behind those that it precedes.
        own = [name for name in now.misplaced if name in now.call.appended]
        absent.update(name for name in own if now.view.live[name].mark is UNMARKED)
    if not absent:
        return places, moved
    placed = absent.union(message.id for message, _ in now.held if keeps_its_place(message))
    line = [message for message in now.messages if message.id in placed]
    runs = [list(run) for _, run in groupby(line, lambda message: message.id in absent)]
    runs = runs[0 if runs[0][0].id in absent else 1 :]
    gaps = list(zip(runs[::2], runs[1::2], strict=False))
    behind = [now.view.live[message.id] for _, run in gaps for message in run]
    if behind and _may_rewrite(now, behind, [message for run, _ in gaps for message in run]):
        moved.update(row.key for row in behind)
        for missing, following in gaps:
            places |= _places_before(now, now.view.live[following[0].id], missing)
    return places, moved


def _may_rewrite(now: Situation, rows: list[Row], missing: list[ChatMessage]) -> bool:
    """Whether the rows are this call's own, or look like what a failed call left at the end."""
    if any(row.problem for row in rows):
        return False
    if now.wanted.replaces is not None or all(row.message_id in now.call.appended for row in rows):
        return True
    others = [row for row in rows if row.message_id not in now.call.appended]
    moving = {message.id for message in missing}
    indexes = {-1, *(row.index for row in now.known.rows)}
    return (
        # An append goes to the end, unless a rollback has left a hole for it.
        (not now.wanted.unread or rows[0].index - 1 not in indexes)
        and len(others) <= BATCH_ROWS
        and len({row.time for row in others}) == 1
        and all(row.has_derived_id for row in rows)
        and [row for row in now.view.rows if row.message_id not in moving][-len(rows) :] == rows
        # A prompt that is put in front on every turn must not have the thread rewritten each time.
        and any(message.role != "system" for message in missing)
    )


def _places_before(now: Situation, row: Row, messages: list[ChatMessage]) -> dict[str, Place]:
    place, number = row.place, now.view.order[row.message_id]
    previous = now.view.rows[number - 1].place if number else None
    room = place.tie - previous.tie if previous and previous[:2] == place[:2] else 1.0
    step = room / (len(messages) + 1)
    return {
        message.id: place._replace(tie=place.tie - step * (len(messages) - n))
        for n, message in enumerate(messages)
    }


def _after_a_slow_clock(now: Situation) -> dict[str, Place]:
    """Return places for own rows that a clock, a little behind, has sorted before earlier ones."""
    places: dict[str, Place] = {}
    order, live = now.view.order, now.view.live
    before = now.wanted.messages[now.skipped - 1 : now.skipped] if now.skipped else []
    previous = live.get(before[0].id) if before else None
    for message, row in now.held:
        if previous is None or order[message.id] > order[previous.message_id]:
            previous = row if keeps_its_place(message) else previous
        elif message.id in now.call.acknowledged and not row.rank[1] and row.index > previous.index:
            tie = previous.place.tie + 1 + len(places)
            places[message.id] = previous.place._replace(tie=tie)
    return places
