"""Deleting what a list shows until it shows nothing, and naming what stays."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence

from .._core.api import Api
from .._core.replies import ignore
from .._core.revisions import Json
from .._errors import ConflictError, MemoryLayerError, NotFoundError, PermissionDeniedError

PAGE = 100
MAX_NAMED = 5

_PASSES = 5
# Whatever refuses to go, or has an id that no URL can hold, shows in the next listing.
_REFUSALS = NotFoundError, PermissionDeniedError, ConflictError, ValueError


async def drain(
    listing: Callable[[], Awaitable[list[Json]]], delete: Callable[[Json], Awaitable[object]]
) -> list[Json]:
    """Delete what is listed until that changes nothing, and return the last listing."""
    rows = await listing()
    for _ in range(_PASSES):
        if not rows:
            break
        for raw in rows:
            with contextlib.suppress(*_REFUSALS):
                await delete(raw)
        before, rows = rows, await listing()
        if [*map(_identity, rows)] == [*map(_identity, before)]:
            break
    return rows


def _identity(raw: Json) -> tuple[object, ...]:
    return raw.get("user_id"), raw["id"], raw.get("etag")


def describe(label: str, names: Sequence[object]) -> list[str]:
    """Return a list of one phrase that names the first few things, or else an empty list."""
    shown = [repr(name) for name in names[:MAX_NAMED]]
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return [f"{label} {', '.join(shown)}{more}"] if names else []


async def list_by_offset(api: Api, route: str, field: str, query: Json) -> list[Json]:
    """Return a route's whole list. If paging skips a row, the next pass of `drain` finds it."""
    rows: dict[object, Json] = {}
    while True:
        offset = len(rows)
        request = api.request("GET", route, query={"offset": offset, "limit": PAGE} | query)
        page = await api.call(request, lambda reply: {_identity(raw): raw for raw in reply[field]})
        rows.update(page.items())
        if len(page) < PAGE or len(rows) == offset:
            return list(rows.values())


async def delete_item(api: Api, route: str, raw: Json) -> None:
    await api.call(api.request("DELETE", route + "/{id}", raw["id"]), ignore)


def raise_if_left(left: Mapping[str, Sequence[str]]) -> None:
    """Raise an error that names what is left in each workspace, if anything is."""
    places = [f"in {name!r}: {'; '.join(things)}" for name, things in left.items() if things]
    if places:
        raise MemoryLayerError(f"erasure is incomplete. Left {'. Left '.join(places)}")
