"""The data of a write: what a call wants, what it has done, and the steps that it can take."""

import enum
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import attrs

from ..._messages.message import ChatMessage
from ..rows.marks import UNMARKED, Mark, Place, Seen
from ..rows.row import Row, RowKey
from .result import SaveResult
from .standing import Basis, Standing

# The server answers a taken row id as it does a passing fault. After this many refusals, a call
# looks for the cause.
SUSPICIOUS_REFUSALS = 2


class Wanted(NamedTuple):
    """The state that a call must bring the thread to. It does not change during the call."""

    address: tuple[str, str]  # The thread's workspace and id.
    messages: list[ChatMessage]  # The thread must hold these, in this order.
    is_a_list: bool = False  # They are the list of a `save_history`, which may be stale.
    # What a message was when the caller last loaded or saved it, if that is known.
    basis_of: Callable[[ChatMessage], Basis | None] = lambda _message: None
    repeated: int = 0  # How many of the first messages equal the Store's `LastList`.
    only_appends: bool = False  # The messages are taken to be new, so they are not searched for.
    update: bool | None = False  # Whether the caller's changes are stored. None raises for one.
    must_exist: bool = False  # The call raises if the thread lacks the message.
    exclusive: bool = False  # The call raises if the thread has moved on from the list.
    seen_last: Collection[RowKey] = ()  # The newest rows in the cache when the call began.
    replaces: list[str] | None = None  # The ids of the messages whose place the new ones take.
    removes: Collection[str] = ()  # The ids of the messages to take out.
    clears: bool = False  # Every message is to be taken out.
    expects: ChatMessage | None = None  # The call raises unless this message is stored as given.
    behind: Collection[str] = ()  # The message goes after these, to replace them in a later call.

    @property
    def races(self) -> bool:
        """Whether only one of several such calls may succeed."""
        return self.exclusive or bool(self.replaces or self.behind)

    @property
    def named(self) -> list[str]:
        """The stored messages that the call is about."""
        updated = self.messages[0] if self.must_exist else self.expects
        names = [*(self.replaces or ()), *self.removes, *self.behind]
        return names if updated is None or updated.id in names else [updated.id, *names]


class NewRow(NamedTuple):
    """A row to append. Its id is derived from `name`. `over` is the row that it supersedes."""

    message: ChatMessage
    name: str | list[object]
    mark: Mark = UNMARKED
    over: Row | None = None
    owned: bool = False  # Its id is also derived from the thread's owner: see `row_id`.
    is_trial: bool = False  # It has an owned id only because the plain one keeps being refused.
    is_moved: bool = False  # It repeats what is stored, behind a message that was missing.
    is_copy: bool = False  # It repeats what is stored, for that or any other reason.


class CatchUp(enum.IntEnum):
    """Bring the copy up to date. A higher one does all that a lower one does."""

    THE_END = enum.auto()  # See what has come, and take the older rows on trust.
    IF_CHANGED = enum.auto()  # Ask first whether anything has changed.
    IN_FULL = enum.auto()


@attrs.define(eq=False, repr=False)
class Progress:
    """What one call has done and seen so far. Only the loop changes it, apart from `standings`."""

    # Reads.
    verifies: bool  # Read each write back, and rely on no row that a rollback could still take.
    pending_read: CatchUp | None = None  # Nothing is decided until this read is done.
    is_current: bool = False  # All of the copy has been checked during this call.
    has_start: bool = False  # The copy of the thread's start is as new as that of its end.
    has_had_a_reply: bool = False
    has_read_the_record: bool = False  # It has asked for the thread's owner and expiry.
    standings: dict[Row, Standing] = attrs.Factory(dict)  # A cache of `Situation.differing`.

    # Appends. A key or a member that is text is a message's id, unless it says otherwise.
    acknowledged: dict[str, Row] = attrs.Factory(dict)  # The rows that the server has echoed.
    unanswered: dict[str, Mark] = attrs.Factory(dict)  # Sent, with an unknown outcome.
    appended: set[str] = attrs.Factory(set)  # The messages that it has added, or may have.
    updated: set[str] = attrs.Factory(set)  # The messages that it has changed, or may have.
    row_ids: set[str] = attrs.Factory(set)  # The ids of all rows that it has stored, or may have.
    dead_on_arrival: set[RowKey] = attrs.Factory(set)  # Its rows that a clear or a delete killed.
    # How often the server has refused a batch that began with this message.
    refusals: defaultdict[str, int] = attrs.Factory(lambda: defaultdict(int))
    trial: NewRow | None = None  # Sent under an owned id, to learn whether the plain one is taken.

    # Rollbacks. A read also shows rows that are not committed, so a row is durable only if it is
    # seen on both sides of a commit.
    seen_before_commit: set[RowKey] = attrs.Factory(set)
    durable: set[RowKey] = attrs.Factory(set)

    # Repairs of the order.
    preceding: list[Row] = attrs.Factory(list)  # The newest rows before its first append.
    copied: dict[str, ChatMessage] = attrs.Factory(dict)  # What it wrote again, by row id.
    moving: set[RowKey] = attrs.Factory(set)  # The rows that it is to write again further on.
    repairs_a_torn_batch: bool = False  # It adds only what a rollback took from an earlier batch.

    # Removals.
    first_change: Place | None = None  # The earliest message that it has edited or taken out.
    cleared: Seen | None = None  # What the first attempt of its clear had seen.
    # For each message that it tried to take out, the first row that was seen to do so.
    first_marks: dict[str, Row | None] = attrs.Factory(dict)
    deleted_rows: dict[RowKey, Row] = attrs.Factory(dict)
    waited_for: set[RowKey] = attrs.Factory(set)  # Other writers' rows for which it has paused.
    may_drop_the_thread: bool = True  # False while its DELETE of the thread may be on its way.
    error: Exception | None = None  # What it raises once it has deleted its own rows again.

    def require_read(self, read: CatchUp) -> None:
        self.pending_read = max(self.pending_read or read, read)


class Extend(NamedTuple):
    """Read about `size` rows before those of the copy."""

    size: int


class ReadStart(NamedTuple):
    """Read the thread's opening."""


class Commit(NamedTuple):
    """Make what a read showed permanent. `reads_the_record` also asks for owner and expiry."""

    reads_the_record: bool = False


class Append(NamedTuple):
    """Send these rows, but for the last `held_back`, which a later step has to plan again."""

    new_rows: list[NewRow]
    held_back: int = 0


class Delete(NamedTuple):
    """Delete rows in this order. With `error` they are the call's own, and it then raises that."""

    rows: list[Row]
    error: Exception | None = None


class DropThread(NamedTuple):
    """Delete the thread, if it was this orphan that made it."""

    orphan: Row


class Pause(NamedTuple):
    """Give the writer of these rows time to finish, and read again."""

    rows: list[Row]


class Refuse(NamedTuple):
    """End the call with this error."""

    error: Exception


class Done(NamedTuple):
    """End the call. `stuck` are rows that should be deleted, but that no request can name."""

    result: SaveResult
    present: list[tuple[ChatMessage, Row]]
    stuck: list[Row]


Step = CatchUp | Extend | ReadStart | Commit | Append | Delete | DropThread | Pause | Refuse | Done
