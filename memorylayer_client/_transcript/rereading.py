"""Reading a whole thread again for the price of what is new in it."""

from .._core.jsonable import dump
from .rows.row import Row
from .table import MAX_PAGE, Listing, Table

KEPT_BYTES = 64 * 1024 * 1024
# What the objects of a row take beyond its JSON, roughly.
_OVERHEAD = 1000


class Copy:
    """Every row of a thread as it was last read, and about how many bytes they take."""

    def __init__(self) -> None:
        # One value, so that callers who race each store a matching pair.
        self.state: tuple[list[Row], int] = [], 0

    @property
    def weight(self) -> int:
        return self.state[1] + _OVERHEAD * (1 + len(self.state[0]))

    async def refresh(self, table: Table) -> Listing:
        """Return all of the thread's rows as they are now."""
        rows, size = self.state
        # Any change to an older message deletes a row, which moves the last one off its offset.
        page = await table.page(MAX_PAGE, offset=len(rows) - 1) if rows else None
        if page and 0 < len(page[0]) < MAX_PAGE and page[0][0].key == rows[-1].key:
            new = page[0][1:]
            found = Listing(rows + new, page[1], depth=len(rows) + len(new))
        else:
            found, size = await table.since(0), 0
            new = found.rows
        self.state = found.rows, size + sum(map(_size, new))
        return found


def _size(row: Row) -> int:
    return len(dump(row.message.to_dict())) if row.message else 0
