"""A file's outline, which is small enough to keep in memory."""

from datetime import datetime

import attrs

from .._records import ThreadKey, ThreadRecord


@attrs.define
class Outline:
    """The threads and owners of a file, which an import needs before it reaches their lines."""

    exported_at: datetime | None = None
    threads: dict[ThreadKey, ThreadRecord] = attrs.Factory(dict)
    owners: set[str | None] = attrs.Factory(set)
