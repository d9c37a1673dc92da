"""The words of the save plan: what a call wants, what it has done, and what it can do next."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import attrs

from .._messages.message import ChatMessage
from .result import SaveResult
from .rows.marks import UNMARKED, Mark
from .rows.row import Row, RowKey


class Wanted(NamedTuple):
    """The state that a call must bring the thread to."""

    messages: list[ChatMessage]
    settled: int = 0  # How many of them open the transcript that was saved last.
    unread: bool = False  # Append them without a look at the thread, while all goes well.
    update: bool = False
    must_exist: bool = False
    exclusive: bool = False
    were_held: Collection[str] = ()  # For an exclusive save: seen in the thread earlier.
    as_loaded: Collection[str] = ()  # Of those, the ones that the caller has not changed.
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


@attrs.define(eq=False, repr=False)
class Progress:
    """What one call has done and seen so far."""

    verify: bool  # Also make sure that deletes have held.
    careful: bool  # Rely on no row that a rollback could still take.
    reads: bool  # False while an append goes without looking.
    answered: bool = False
    read_ranges: list[tuple[int, int | None]] = attrs.Factory(list)
    acknowledged: dict[str, Row] = attrs.Factory(dict)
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

    def has_read(self, index: int) -> bool:
        return any(
            low <= index and (high is None or index < high) for low, high in self.read_ranges
        )

    @property
    def has_read_the_end(self) -> bool:
        return any(high is None for _, high in self.read_ranges)


class Read(NamedTuple):
    """Read from index `floor` up: to the end, or only about `limit` rows."""

    floor: int
    limit: int | None = None


class ReadEarlier(NamedTuple):
    """Read about `limit` rows below those known, or at the end if none are."""

    limit: int


class Commit(NamedTuple):
    """Make what a read showed permanent. `describe` also asks for the thread's record."""

    describe: bool = False


class Append(NamedTuple):
    drafts: list[Draft]


class Delete(NamedTuple):
    """Delete rows in this order."""

    rows: list[Row]


class Stale(NamedTuple):
    reason: str


class Done(NamedTuple):
    """`stuck` are rows that should go, but that no request can name."""

    result: SaveResult
    stuck: list[Row]


Step = Read | ReadEarlier | Commit | Append | Delete | Stale | Done
