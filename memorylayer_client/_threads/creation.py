"""Creating a thread exactly once, on a route that takes neither an id nor an idempotency key.

The request carries a random mark in its metadata. If its reply is lost, the mark finds the thread.
"""

import os
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import anyio

from .._core.api import Api
from .._core.create_mark import CREATE_MARK
from .._core.identity import USER_HOME
from .._core.retry import is_transient, never_ran
from .._core.rollbacks import RolledBackError, commit, until_kept
from .._errors import MemoryLayerError
from .listing import SAMPLE, Entry, Order, ThreadList
from .records import (
    Thread,
    delete_thread,
    get_even_if_expired,
    get_thread,
    require_thread,
    send_record,
)

# How far the clocks of a server's replicas may be apart.
_CLOCK_SLACK = 30.0


def _checked_expiry(time: datetime) -> datetime:
    if not isinstance(time, datetime) or time.utcoffset() is None:
        raise ValueError(
            "expires_at must be a datetime with a time zone, such as datetime.now(UTC)"
        )
    if time <= datetime.now(UTC):
        raise ValueError(f"expires_at must be in the future, not {time.isoformat()}")
    return time.astimezone(UTC)  # SQLite compares times as text.


async def create_thread(
    api: Api,
    *,
    title: str | None,
    parent_id: str | None,
    metadata: Mapping[str, Any] | None,
    expires_at: datetime | None = None,
) -> Thread:
    expires_at = None if expires_at is None else _checked_expiry(expires_at)
    if parent_id is not None:
        # The server answers an unknown parent with a 500. It lists nothing below an expired one.
        parent = await require_thread(api, parent_id)
        expires_at = min(filter(None, [expires_at, parent.expires_at]), default=None)
    mark = os.urandom(16).hex()
    body = {
        "title": title,
        "parent_thread": parent_id,
        "ownership": "user" if api.workspace == USER_HOME else "workspace",
        "expires_at": expires_at,
        "metadata": {**(metadata or {}), CREATE_MARK: mark},
    }
    request = api.request("POST", "/v1/threads", body=body)
    siblings = ThreadList(api, parent_id, include_archived=True)
    failures: list[BaseException] = []
    created: list[Thread] = []
    twins: list[Thread] = []
    started = anyio.current_time()

    def ours(entries: list[Entry]) -> list[Thread]:
        return [entry.thread for entry in entries if entry.create_mark == mark]

    def is_far_enough(entries: list[Entry]) -> bool:
        """By creation or by last update, ours are among those since this call began."""
        time = (siblings.order or Order.BY_CREATION).time
        times = [time(entry.thread) for entry in entries]
        elapsed = timedelta(seconds=anyio.current_time() - started + _CLOCK_SLACK)
        has_all = len(ours(entries)) == len(failures) + len(created)
        return has_all or (bool(times) and max(times) - min(times) > elapsed)

    async def made_so_far() -> list[Thread]:
        if all(map(never_ran, failures)):
            return []
        entries, _ = await siblings.scan(is_far_enough, page_size=SAMPLE)
        return ours(entries)

    async def attempt() -> Thread:
        if found := await made_so_far():
            twins[:], thread = found[:-1], found[-1]
            await commit(api)  # The request that made it may still be under way.
        else:
            try:
                thread, _ = await send_record(api, request)
            except MemoryLayerError as error:
                failures.append(error)
                raise
        is_missing = await get_thread(api, thread.id) is None
        if is_missing and not (expires_at and await get_even_if_expired(api, thread.id)):
            raise RolledBackError(request)
        if not found:
            created.append(thread)
        return thread

    def worth_repeating(error: BaseException) -> bool:
        return error in failures and is_transient(error)  # A listing has had its own retries.

    thread = await until_kept(api, "creating a thread", attempt, worth_repeating)
    # An attempt that was given up on may have landed since.
    for twin in await made_so_far() if created else twins:
        if twin.id != thread.id:
            await delete_thread(api, twin.id)
    return thread
