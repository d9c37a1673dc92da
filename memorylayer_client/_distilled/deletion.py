"""Erasing the memories that the server has distilled from rows that a call is about to delete.

The call first opens a notice, which hides what the LLM may still be distilling from those rows. It
then erases the memories that exist already, deletes the rows, and closes the notice. The memories
go before the rows, so that repeating an interrupted call finishes both.

The server cannot list memories by thread, so the erasure lists the whole workspace. It skips that
if the server has not yet been through the rows.
"""

import contextlib
from collections.abc import Iterable

import attrs

from .._core.api import Api
from .._core.retry import logger, summary
from .._errors import MemoryLayerError, NotFoundError, PermissionDeniedError
from .._memory.erasing import erase
from .._memory.listing import list_all
from .._memory.requests import list_active
from .notices import Notice, Span, close_notice, open_notice, overlaps, provenance_of, restored_tag


@attrs.define
class Deletion:
    """The work on distilled memories that one call does for one thread."""

    api: Api
    thread_id: str
    _spans: set[Span] = attrs.Factory(set)
    _notices: list[Notice] = attrs.Factory(list)

    async def prepare(self, spans: Iterable[Span]) -> None:
        """Erase what was distilled from the rows in `spans`, and hide what is still to come."""
        if not (new := set(spans) - self._spans):
            return
        joined = _joined(new)
        for step in (self._open_notice, self._erase_distilled, self._erase_restored):
            try:
                await step(joined)
            except (PermissionDeniedError, NotFoundError) as error:
                # A caller who may delete the text is not kept from doing so.
                self._warn(summary(error))
        self._spans |= new

    async def finish(self, count: int) -> None:
        """Close the notices once the rows have gone. `count` is the thread's next index."""
        with contextlib.suppress(MemoryLayerError):  # An open notice only rules out too much.
            for notice in self._notices:
                await close_notice(self.api, notice, count)

    async def _open_notice(self, spans: list[Span]) -> None:
        self._notices.append(await open_notice(self.api, self.thread_id, spans))

    async def _erase_distilled(self, spans: list[Span]) -> None:
        if not await self._has_distilled_past(spans[0][0]):
            return
        sources, pieces = [], []
        async for memory in list_all(self.api, [None]):
            provenance = provenance_of(memory)
            if (
                provenance
                and provenance.thread_id == self.thread_id
                and overlaps(provenance.span, spans)
            ):
                sources.append(memory["id"])
            elif memory["source_memory_id"]:
                pieces.append((memory["id"], memory["source_memory_id"]))
        for memory_id in [piece for piece, source in pieces if source in sources] + sources:
            if refusal := await erase(self.api, memory_id):
                self._warn(refusal)

    async def _erase_restored(self, _spans: list[Span]) -> None:
        """Erase all the thread's imported memories, whose indexes no longer match its rows."""
        tag = restored_tag(self.thread_id)
        for memory in await list_active(self.api, tag=tag).collect():
            if memory["user_id"] is None and (refusal := await erase(self.api, memory["id"])):
                self._warn(refusal)

    async def _has_distilled_past(self, index: int) -> bool:
        request = self.api.request("GET", "/v1/threads/{thread_id}", self.thread_id)
        try:
            return await self.api.call(
                request, lambda reply: int(reply["thread"]["last_decomposed_index"]) > index
            )
        except NotFoundError:
            return True  # It has expired, and the server no longer says.

    def _warn(self, cause: str) -> None:
        logger.warning(
            "thread %r: memories distilled from it may remain: %s", self.thread_id, cause
        )


def _joined(spans: set[Span]) -> list[Span]:
    found: list[Span] = []
    for first, last in sorted(spans):
        if found and first <= found[-1][1] + 1:
            first, earlier_last = found.pop()
            last = max(last, earlier_last)
        found.append((first, last))
    return found
