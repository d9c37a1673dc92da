"""Deciding whether the server's LLM may have distilled a memory from one user's thread.

A distilled memory has no user. It names a thread id, which other users can have too, and a range of
row indexes. So a memory counts as the thread's unless the thread's record or rows rule that out. If
two users' threads of one id were distilled in the same period, erasing one user can therefore take
memories of the other's thread as well. A *run* is one pass of the LLM over a thread's new rows.
"""

import contextlib
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import anyio
import attrs

from .._core.api import Api
from .._core.quirks import is_failed_page
from .._core.retry import is_transient
from .._core.revisions import Json
from .._errors import NotFoundError, ReplyTooLargeError, ServerError
from .attribution import LONGEST_RUN, explains_change, time_of

_ROUTE = "/v1/threads/{thread_id}"
_PAGE = 200
# By default the server distils a thread that has this many new rows, and then pauses.
_NEW_ROWS, _PAUSE = 10, timedelta(minutes=5)
POLL_INTERVAL = 0.5


class _RowText(NamedTuple):
    position: int
    time: datetime
    text: str  # Only the text that the distiller reads.


def _row(raw: Json) -> _RowText:
    content = raw["content"]
    blocks = [{"text": content}] if isinstance(content, str) else content
    text = "" if raw["role"] == "system" else " ".join(block.get("text") or "" for block in blocks)
    return _RowText(raw["message_index"], time_of(raw["created_at"]), text.strip())


@attrs.define
class SourceThread:
    """One of the user's threads, as a possible source of distilled memories."""

    api: Api
    record: Json
    _rows: list[_RowText] | None = None

    @property
    def was_distilled(self) -> bool:
        return self._last_run is not None

    @property
    def _last_run(self) -> datetime | None:
        ended = self.record["last_decomposed_at"]
        return time_of(ended) if ended else None

    async def may_be_source_of(self, first: int, last: int, written_at: datetime) -> bool:
        """Return whether this thread can have given a memory of these indexes at this time."""
        done = self.record["last_decomposed_index"]
        if written_at < time_of(self.record["created_at"]):
            return False
        if first < done and self._last_run and written_at > self._last_run:
            return False
        if last >= max(done, self.record["message_count"]):
            return False
        rows = [row for row in await self._read_rows() if first <= row.position <= last]
        if len({row.position for row in rows}) <= last - first:
            return True  # What the deleted rows said is not known.
        earlier = [row for row in rows if row.time <= written_at]
        return any(row.position == last for row in earlier) and any(r.text for r in earlier)

    async def may_have_merged(self, old: str, new: str, written_at: datetime) -> bool:
        """Return whether a merge came during a run of this thread, and added its words."""
        last_run = self._last_run
        if last_run is None or not time_of(self.record["created_at"]) <= written_at <= last_run:
            return False
        earlier = [row for row in await self._read_rows() if row.time <= written_at]
        # A run follows an append, unless it is the one that archiving starts.
        if all(abs(written_at - t) > LONGEST_RUN for t in [last_run, *(r.time for r in earlier)]):
            return False
        return explains_change((row.text for row in earlier), old, new)

    async def wait_for_distiller(self, deadline: float) -> bool:
        """Wait for a run that is under way, and return whether it has ended by the deadline.

        Deleting the thread would not stop the run, which would then store memories that nothing
        leads to.
        """
        request = self.api.request("GET", _ROUTE, self.record["id"])
        while await self._is_being_distilled():
            if anyio.current_time() >= deadline:
                return False
            await anyio.sleep(POLL_INTERVAL)
            try:
                self.record = await self.api.call(request, lambda reply: dict(reply["thread"]))
            except NotFoundError:
                break
        return True

    async def _is_being_distilled(self) -> bool:
        record, last_run = self.record, self._last_run
        done = record["last_decomposed_index"]
        changed = max(time_of(time) for time in (record["updated_at"], record["hidden_at"]) if time)
        if record["message_count"] <= done or datetime.now(UTC) - changed > LONGEST_RUN:
            return False
        new = [row for row in await self._read_rows() if row.position >= done]
        if not any(row.text for row in new):
            return False
        # Archiving starts a run, and so does each append that comes during the one before.
        if record["hidden_at"] or (last_run and min(row.time for row in new) < last_run):
            return True
        has_paused = last_run is None or max(row.time for row in new) - last_run >= _PAUSE
        return has_paused and record["message_count"] - done >= _NEW_ROWS

    async def _read_rows(self) -> list[_RowText]:
        """Return the rows that can be read. A row that is missed only makes the match wider."""
        if self._rows is None:
            self._rows = []
            with contextlib.suppress(NotFoundError, ServerError, ReplyTooLargeError):
                while page := await self._page(len(self._rows)):
                    self._rows += page
        return self._rows

    async def _page(self, offset: int) -> list[_RowText]:
        query = {"offset": offset, "limit": _PAGE}
        return await self.api.call(
            self.api.request("GET", _ROUTE + "/messages", self.record["id"], query=query),
            lambda reply: [_row(raw) for raw in reply["messages"]],
            lambda error: is_transient(error) and not is_failed_page(error),
        )
