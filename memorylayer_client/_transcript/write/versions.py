"""A message's first row, and each later one."""

from ..._messages.message import ChatMessage
from ..rows.marks import Mark, Place
from ..rows.row import Row
from .situation import Situation
from .steps import NewRow


def first_version(
    situation: Situation, message: ChatMessage, place: Place | None, owned: bool
) -> NewRow:
    if retirement := situation.thread.retired.get(message.id):
        life, time = retirement.life, retirement.by.time.isoformat()
        return NewRow(message, ["revives", message.id, life, time], Mark(life + 1, place=place))
    return NewRow(message, message.id, Mark(place=place), owned=owned)


def next_version(
    situation: Situation,
    row: Row,
    message: ChatMessage,
    place: Place | None = None,
    *,
    is_copy: bool = False,
) -> NewRow:
    retires = {
        name: retirement
        for name, retirement in row.mark.retires.items()
        if name in situation.thread.retired
    }
    mark = Mark(row.mark.life, row.mark.version + 1, place or row.place, row.index, retires)
    old = row.message
    is_unedited = old is not None and (old.role, old.content) == (message.role, message.content)
    mark = mark._replace(unedited=row.mark.unedited + is_unedited)
    return NewRow(message, name_over(row), mark, row, is_copy=is_copy)


def name_over(row: Row) -> list[object]:
    """Those who race to supersede one row derive the same id, so the server takes one at a time."""
    return ["over", row.id, row.time.isoformat()]
