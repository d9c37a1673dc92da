"""Making sure that a write stays, on a server that can undo one and still acknowledge it.

On SQLite all requests share one connection. Any request's commit keeps what all have written so
far, any request's rollback undoes it, and a read sees it either way. Two rules follow:

- A request commits before it answers. So a read after a write's own answer is final.
- A write that is only seen, as a replay or as a state that needs no change, may yet be undone. It
  is final if it is seen again after `commit`.

There is one loop for this, `until_kept`. Each kind of write gives it an attempt, which sends the
write, checks the result by those rules, and raises `RolledBackError` if it was undone. The attempts
differ because the proofs do: `revisions.py` has the one for resources that are written in a single
statement, and `torn_writes.py` the one for memories and skills, which can be left half written.
"""

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import anyio
import attrs

from .._errors import (
    AuthenticationError,
    MemoryLayerError,
    NotFoundError,
    PermissionDeniedError,
    ServerError,
    UnknownRouteError,
)
from .._transport.protocol import Request
from .replies import ignore
from .retry import retrying, with_short_waits

if TYPE_CHECKING:
    from .api import Api

T = TypeVar("T")

# Beside a client that does nothing but conflict, about half of all writes to a memory are undone.
_RESENDS_PER_RETRY = 4
_MISSING_THREAD = "memorylayer-client-no-such-thread"


class RolledBackError(ServerError):
    """One attempt was undone. Callers get a plain `ServerError`, once all attempts are."""

    def __init__(
        self,
        request: Request,
        advice: str = "It is safe to make the same call again",
        *,
        status: int | None = None,
    ) -> None:
        detail = (
            "the server rolled the write back, as SQLite does while another client keeps "
            f"creating a memory or a skill whose key is taken. {advice}"
        )
        super().__init__(status, detail, request.method, request.path)


async def until_kept(
    api: "Api",
    label: str,
    attempt: Callable[[], Awaitable[T]],
    also: Callable[[BaseException], bool] = lambda _error: False,
) -> T:
    """Return the result of the first `attempt` that does not raise `RolledBackError`.

    Other errors that pass `also` are repeated as well, at the retry policy's own pace.
    """

    def is_other_failure(error: BaseException) -> bool:
        return also(error) and not _was_rolled_back(error)

    attempt_with_retries = partial(retrying, api.retry, label, attempt, is_other_failure)
    policy = attrs.evolve(
        with_short_waits(api.retry), attempts=1 + (api.retry.attempts - 1) * _RESENDS_PER_RETRY
    )
    try:
        return await retrying(policy, label, attempt_with_retries, _was_rolled_back)
    except RolledBackError as error:
        # Of another class, so that a loop around this one does not start it afresh.
        raise ServerError(error.status, error.detail, error.method, error.path) from None


def _was_rolled_back(error: BaseException) -> bool:
    return isinstance(error, RolledBackError)


def _commit_request(api: "Api") -> Request:
    """Return a request that changes nothing, commits, and is answered 404."""
    return api.request("POST", "/v1/threads/{thread_id}/restore", _MISSING_THREAD)


async def commit(api: "Api") -> None:
    """Have the server commit what others have written, if the caller may write threads."""
    refusals = NotFoundError, PermissionDeniedError, AuthenticationError, UnknownRouteError
    with contextlib.suppress(*refusals):
        await api.call(_commit_request(api), ignore)


async def amid_commits(api: "Api", request: Request, committers: int = 4) -> None:
    """Send a request once, while `committers` tasks send commits, so that little can be undone."""
    is_answered = False

    async def failure_of(request: Request) -> MemoryLayerError | None:
        try:
            await api.without_retries(request, ignore)
        except MemoryLayerError as error:
            return error
        return None

    async def keep_committing() -> None:
        while not is_answered and isinstance(await failure_of(_commit_request(api)), NotFoundError):
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as tasks:
        for _ in range(committers):
            tasks.start_soon(keep_committing)
        # Waiting for one commit gives the tasks the time to start theirs.
        await failure_of(_commit_request(api))
        failure = await failure_of(request)
        is_answered = True
    if failure:
        raise failure
