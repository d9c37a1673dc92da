"""What an export or an import tells its caller."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import attrs

from .._errors import MemoryLayerError

_NAMED = 10


@attrs.frozen(kw_only=True)
class BackupReport:
    """What an export wrote, or what an import added."""

    counts: Mapping[str, int]
    """How many records of each kind, such as "message". A kind with none is absent."""
    left_out: tuple[str, ...]
    """A sentence for each thing that is not in the file, or is not restored as the file has it."""
    notes: tuple[str, ...]
    """Remarks that need no action, such as that an expired thread was not restored."""
    new_thread_ids: Mapping[str, str]
    """After an import, the new id of each thread that could not keep its own, by its old id."""


class IncompleteBackupError(MemoryLayerError):
    """An export or an import has finished, but has left something out. The rest is usable."""

    def __init__(self, message: str, *, report: BackupReport) -> None:
        super().__init__(message)
        self.report = report
        """What was done, and all that was left out."""


@attrs.define
class Tally:
    """Collects a `BackupReport`. `progress` is called with the kind of each finished record."""

    progress: Callable[[str], object]
    counts: Counter[str] = attrs.Factory(Counter)
    left_out: list[str] = attrs.Factory(list)
    notes: list[str] = attrs.Factory(list)
    new_thread_ids: dict[str, str] = attrs.Factory(dict)

    def leave_out(self, owner: str | None, reason: str) -> None:
        self.left_out.append(reason if owner is None else f"user {owner!r}: {reason}")

    def conclude(self, if_incomplete: str) -> BackupReport:
        """Return the report, or raise `IncompleteBackupError` with it if anything is left out."""
        report = BackupReport(
            counts=dict(+self.counts),
            left_out=tuple(self.left_out),
            notes=tuple(self.notes),
            new_thread_ids=self.new_thread_ids,
        )
        if self.left_out:
            reasons = some_of(self.left_out, "; ")
            raise IncompleteBackupError(f"{if_incomplete}: {reasons}", report=report)
        return report


def some_of(texts: Sequence[str], separator: str = ", ") -> str:
    """Return the first few, and how many more there are."""
    more = len(texts) - _NAMED
    return separator.join(texts[:_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def names(values: Sequence[object]) -> str:
    return some_of(list(map(repr, values)))
