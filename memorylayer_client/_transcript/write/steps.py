"""The words of the save plan: what a call wants, what it has done, and what it can do next."""

import enum
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import attrs

from ..._messages.message import ChatMessage
from ..rows.marks import UNMARKED, Mark
from ..rows.row import Row, RowKey
from .result import SaveResult


class Wanted(NamedTuple):
    """The state that a call must bring the thread to."""

    messages: list[ChatMessage]
    repeated: int = 0  # How many of them are the list that was saved last.
    only_appends: bool = False  # They are taken to be new, so they are not searched for.
    update: bool = False
    must_exist: bool = False
    exclusive: bool = False
    were_held: Collection[str] = ()  # For an exclusive save: seen in the thread earlier.
    as_loaded: Collection[str] = ()  # Of those, the ones that the caller has not changed.
    seen_last: Collection[RowKey] = ()  # The newest rows when the Store last looked.
    unfamiliar: bool = False  # The Store has never seen the thread.
    replaces: list[str] | None = None
    removes: Collection[str] = ()
    clears: bool = False

    @property
    def named(self) -> list[str]:
        """The stored messages that the call is about."""
        return [self.messages[0].id] if self.must_exist else self.replaces or [*self.removes]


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

    verify: bool  # Also make sure that deletes have held.
    confirms: bool  # Read each append back, and rely on no row that a rollback could still take.
    owed: CatchUp | None = None  # Nothing is decided until this is done.
    is_current: bool = False  # All of the copy has been checked during this call.
    has_start: bool = False  # The copy of the thread's start is as new as that of its end.
    answered: bool = False
    alike: set[Row] = attrs.Factory(set)  # Found to hold the caller's message as it is.
    acknowledged: dict[str, Row] = attrs.Factory(dict)
    preceding: list[Row] = attrs.Factory(list)  # The newest rows before its first append.
    # A read also shows rows that are not committed. One is durable if it is seen on both sides of
    # a commit.
    seen_before_commit: set[RowKey] = attrs.Factory(set)
    durable: set[RowKey] = attrs.Factory(set)
    appended: set[str] = attrs.Factory(set)  # Message ids that it stored, or may have.
    updated: set[str] = attrs.Factory(set)
    based_on: dict[str, RowKey] = attrs.Factory(dict)  # The version that an update is meant for.
    row_ids: set[str] = attrs.Factory(set)
    moving: set[RowKey] = attrs.Factory(set)  # Rows that a repair of the order is to rewrite.
    # By the first message of the refused batch.
    refusals: defaultdict[str, int] = attrs.Factory(lambda: defaultdict(int))
    described: bool = False
    trial: Draft | None = None  # Sent under an owned id, to learn whether the plain one is taken.
    deleting: set[str] = attrs.Factory(set)  # Message ids, as are the next.
    gone: set[str] = attrs.Factory(set)
    deleted: dict[RowKey, Row] = attrs.Factory(dict)
    removed: dict[str, None] = attrs.Factory(dict)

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
    """Delete rows in this order."""

    rows: list[Row]


class Stale(NamedTuple):
    reason: str


class Done(NamedTuple):
    """`stuck` are rows that should go, but that no request can name."""

    result: SaveResult
    stuck: list[Row]


Step = CatchUp | Extend | ReadStart | Commit | Append | Delete | Stale | Done
