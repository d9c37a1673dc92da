"""A stored row, and the ids that this package gives to its own."""

from datetime import datetime

import attrs

from ..._core.ids import digest
from ..._messages.message import ChatMessage
from .marks import UNMARKED, Mark, Place, Seen, parse_time

Owner = tuple[str, str | None]
RowKey = tuple[str, datetime]


def row_id(
    workspace: str,
    thread_id: str,
    name: object,
    owner: Owner | None = None,
    cleared: Seen | None = None,
) -> str:
    """Return the id under which every client of this package stores a row. A stored format.

    Row ids are unique across the whole server, so it refuses a second copy. `name` is the message's
    id for its first row, and a list for any other. `owner`, a tenant and a user, is for a thread
    whose ids another user's thread of the same name has taken. Ids change with each clear, whose
    deletes could otherwise hit a message that was stored again.
    """
    prefix = f"ml{'o' if owner else 'r'}{1 if isinstance(name, str) else 2}_"
    era = [[cleared.time.isoformat(), cleared.next_index]] if cleared else []
    return prefix + digest(workspace, thread_id, name, *(owner or ()), *era)


def is_older(message: ChatMessage | None, time: datetime) -> bool:
    try:
        return bool(message and message.created_at and parse_time(message.created_at) < time)
    except (ValueError, TypeError):
        return False


@attrs.define(eq=False, repr=False)
class Row:
    """A stored row. `message` is None if it cannot be decoded, and then `problem` says why.

    Of a row that the server itself cannot return, not even the ids are known: they are empty.
    """

    id: str
    index: int
    time: datetime
    message_id: str
    message: ChatMessage | None
    problem: str = ""
    mark: Mark = UNMARKED
    size: int = 0  # About how many bytes it takes in a reply.
    is_exposed: bool = False  # It has text where the server's LLM reads it.
    revision: str | None = None  # Its message's, once that has been worked out.
    # Its identity. A message that is removed and saved again has its id, but a new time.
    key: RowKey = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.key = self.id, self.time

    @property
    def place(self) -> Place:
        """Its message's place. A batch shares one time, so this keeps each batch together."""
        return self.mark.place or Place(self.time, self.index)

    @property
    def position(self) -> int:
        """The index of its message's first row."""
        return self.mark.place.position if self.mark.place else self.index

    @property
    def rank(self) -> tuple[int, int]:
        return self.mark.life, self.mark.version

    @property
    def continues(self) -> bool:
        """Whether it was written for a thread that had rows already."""
        return bool(self.mark.seen and self.mark.seen.next_index)

    def saw_only_before(self, time: datetime) -> bool:
        """Whether it continues a thread in which its writer saw no row from that time on."""
        seen = self.mark.seen
        return seen is not None and seen.next_index > 0 and seen.time < time

    @property
    def has_derived_id(self) -> bool:
        return self.id.startswith(("mlr1_", "mlo1_", "mlr2_", "mlo2_"))

    @property
    def is_plain(self) -> bool:
        """Whether it is its message's first row, under the id that the server takes only once."""
        return self.id.startswith("mlr1_") and self.mark.changes_nothing

    @property
    def has_owned_id(self) -> bool:
        return self.id.startswith(("mlo1_", "mlo2_"))
