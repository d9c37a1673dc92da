"""What the newest rows of a log say, and whether older rows could say otherwise. No I/O."""

from collections.abc import Iterator

from ._chunks import Chunks, join, name_of
from ._rows import Address, LogRow, SavedRecord


class WindowTooShortError(Exception):
    """The answer may depend on rows before the window."""


class LogWindow:
    """Rows by message id, oldest first. `whole` says that the log has no others."""

    def __init__(self, rows: dict[str, LogRow], whole: bool) -> None:
        self.rows = rows
        self.damaged: set[Address] = set()
        self._whole = whole
        self._chunks = {name_of(chunk): chunk for row in rows.values() for chunk in row.chunks}
        marks = [row.mark for row in rows.values() if row.mark and row.mark.through in rows]
        if not (whole or marks):
            raise WindowTooShortError
        self.mark = marks[-1] if marks else None
        self._highest_unread = {} if whole else marks[0].highest
        records: dict[bytes, SavedRecord] = {}
        self._by_address: dict[Address, list[SavedRecord]] = {}
        for record in sorted(filter(None, (row.record for row in rows.values())), key=_is_original):
            if records.setdefault(record.id, record) is record:
                self._by_address.setdefault(record.address, []).append(record)

    def all_records(self) -> list[SavedRecord]:
        self._require(None, "")
        return [record for records in self._by_address.values() for record in records]

    def highest(self) -> dict[str, str]:
        """Return the highest checkpoint id that the log mentions in each namespace."""
        return dict(sorted([*self._highest_unread.items(), *self._by_address]))

    def checkpoint(self, address: Address) -> SavedRecord | None:
        self._require(*address)
        puts = (r for r in reversed(self._by_address.get(address, [])) if r.task_id is None)
        return next(filter(self.is_intact, puts), None)

    def checkpoints(
        self, namespace: str | None, before: str | None = None
    ) -> Iterator[SavedRecord]:
        """Yield the checkpoints of one namespace, or of all, from the highest id down."""
        for address in sorted(self._by_address, key=lambda address: address[1], reverse=True):
            if namespace in (None, address[0]) and not (before and address[1] >= before):
                self._require(namespace, address[1])
                if record := self.checkpoint(address):
                    yield record
        self._require(namespace, "")

    def writes(self, address: Address) -> list[SavedRecord]:
        """Return the writes to a checkpoint that `checkpoint` has given, oldest first."""
        return [r for r in self._by_address[address] if r.task_id is not None and self.is_intact(r)]

    def values(self, record: SavedRecord) -> list[tuple[str, tuple[str, bytes]]]:
        return [(name, join(tree, self._chunks, {})) for name, tree in record.values]

    def chunks_of(self, records: list[SavedRecord]) -> Chunks:
        used: Chunks = {}
        for record in records:
            for _, tree in record.values:
                join(tree, self._chunks, used)
        return used

    def is_intact(self, record: SavedRecord) -> bool:
        try:
            self.chunks_of([record])
        except KeyError:
            if not self._whole:
                raise WindowTooShortError from None
            self.damaged.add(record.address)
            return False
        return True

    def _require(self, namespace: str | None, checkpoint_id: str) -> None:
        """Make sure that no unread row is about this checkpoint or a later one."""
        unread = self._highest_unread
        for name in unread if namespace is None else unread.keys() & {namespace}:
            if checkpoint_id <= unread[name]:
                raise WindowTooShortError


def _is_original(record: SavedRecord) -> bool:
    return not record.is_copy
