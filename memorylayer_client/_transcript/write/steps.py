"""The words of the save plan: what a call wants, what it has done, and what it can do next."""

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

# A taken row id fails like any passing fault. This many in a row are worth looking into.
SUSPICIOUS_REFUSALS = 2


class Wanted(NamedTuple):
    """The state that a call must bring the thread to. `home` is its workspace and id."""

    home: tuple[str, str]
    messages: list[ChatMessage]
    is_a_list: bool = False  # A caller's transcript, which may be stale.
    basis_of: Callable[[ChatMessage], Basis | None] = lambda _message: None
    repeated: int = 0  # How many of them are the list that was saved last.
    only_appends: bool = False  # They are taken to be new, so they are not searched for.
    update: bool | None = False
    must_exist: bool = False
    exclusive: bool = False
    seen_last: Collection[RowKey] = ()  # The newest rows when the Store last looked.
    replaces: list[str] | None = None
    removes: Collection[str] = ()
    clears: bool = False
    expects: ChatMessage | None = None  # It changes this stored message only if that is as given.
    behind: Collection[str] = ()  # Its message goes after these, to replace them in a later call.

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


class Draft(NamedTuple):
    """A row to append. Its id is derived from `name`. `over` is the row that it supersedes."""

    message: ChatMessage
    name: str | list[object]
    mark: Mark = UNMARKED
    over: Row | None = None
    owned: bool = False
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
    """What one call has done and seen so far."""

    confirms: bool  # Read each write back, and rely on no row that a rollback could still take.
    owed: CatchUp | None = None  # Nothing is decided until this is done.
    is_current: bool = False  # All of the copy has been checked during this call.
    has_start: bool = False  # The copy of the thread's start is as new as that of its end.
    answered: bool = False
    standings: dict[Row, Standing] = attrs.Factory(dict)
    acknowledged: dict[str, Row] = attrs.Factory(dict)
    unanswered: dict[str, Mark] = attrs.Factory(dict)  # Sent, with an unknown outcome.
    dead_on_arrival: set[RowKey] = attrs.Factory(set)
    preceding: list[Row] = attrs.Factory(list)  # The newest rows before its first append.
    # A read also shows rows that are not committed. One is durable if it is seen on both sides of
    # a commit.
    seen_before_commit: set[RowKey] = attrs.Factory(set)
    durable: set[RowKey] = attrs.Factory(set)
    appended: set[str] = attrs.Factory(set)  # Message ids that it stored, or may have.
    updated: set[str] = attrs.Factory(set)
    row_ids: set[str] = attrs.Factory(set)
    copied: dict[str, ChatMessage] = attrs.Factory(dict)  # What it wrote again, by row id.
    moving: set[RowKey] = attrs.Factory(set)  # Rows that a repair of the order is to rewrite.
    # By the first message of the refused batch.
    refusals: defaultdict[str, int] = attrs.Factory(lambda: defaultdict(int))
    mends: bool = False  # All that it set out to add is the torn-off start of an earlier batch.
    described: bool = False
    trial: Draft | None = None  # Sent under an owned id, to learn whether the plain one is taken.
    first_change: Place | None = None
    cleared: Seen | None = None  # What the first attempt of its clear had seen.
    # For each message that it tried to take out, the first row that was seen to do so.
    first_marks: dict[str, Row | None] = attrs.Factory(dict)
    waited_for: set[RowKey] = attrs.Factory(set)
    may_drop_the_thread: bool = True
    error: Exception | None = None  # Once it has begun to take its rows back, it goes no further.
    deleted: dict[RowKey, Row] = attrs.Factory(dict)

    def owe(self, read: CatchUp) -> None:
        self.owed = max(self.owed or read, read)


class Extend(NamedTuple):
    """Read about `size` rows before those of the copy."""

    size: int


class ReadStart(NamedTuple):
    """Read the thread's opening."""


class Commit(NamedTuple):
    """Make what a read showed permanent. `describe` also asks for the thread's record."""

    describe: bool = False


class Append(NamedTuple):
    """Send these rows, but for the last `held_back`, which a later step has to plan again."""

    drafts: list[Draft]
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
    error: Exception


class Done(NamedTuple):
    """`stuck` are rows that should go, but that no request can name."""

    result: SaveResult
    held: list[tuple[ChatMessage, Row]]
    stuck: list[Row]


Step = CatchUp | Extend | ReadStart | Commit | Append | Delete | DropThread | Pause | Refuse | Done
