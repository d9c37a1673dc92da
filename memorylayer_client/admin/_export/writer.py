"""Writing records as lines, and keeping count of them."""

import contextlib
import json
from collections.abc import Callable, Iterator

import attrs

from ..._errors import PermissionDeniedError
from .._records import MAX_LINE, Omission, Record, Resource, is_counted
from .._report import Tally


@attrs.frozen
class Writer:
    """Writes an export's lines, and collects the users whose data it has seen in `owners`."""

    write_text: Callable[[str], object]
    tally: Tally
    owners: set[str] = attrs.Factory(set)

    def write(self, record: Record) -> None:
        # Pure ASCII holds no escape for a terminal, and is the same in every encoding.
        fields = {"kind": record.kind, **attrs.asdict(record, recurse=False)}
        line = json.dumps(fields, separators=(",", ":")) + "\n"
        if len(line) > MAX_LINE:
            what = record.label if isinstance(record, Resource) else f"a {record.kind}"
            self.omit(fields.get("user_id"), f"{what} is left out: it is too large for a line")
            return
        self.write_text(line)
        if is_counted(record):
            self.tally.counts[record.kind] += 1
            self.tally.progress(record.kind)
            self.owners.update(filter(None, [fields.get("user_id")]))

    def omit(self, owner: str | None, reason: str) -> None:
        """Name something that is left out, both to the caller and in the file."""
        self.tally.leave_out(owner, reason)
        self.write(Omission(reason=self.tally.left_out[-1]))

    @contextlib.contextmanager
    def if_allowed(self, what: str, owner: str | None = None) -> Iterator[None]:
        """Note what the caller may not read as left out, and go on with the rest."""
        try:
            yield
        except PermissionDeniedError as error:
            self.omit(owner, f"any {what} are left out: {error}")
