"""When to try again, and how long to wait."""

import logging
import random
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import attrs

from .._errors import APIError, MemoryLayerError, TransportError

T = TypeVar("T")

logger = logging.getLogger("memorylayer_client")

# Another client's rollback can garble a record as the server reads it, which it blames on us.
_GARBLED = re.compile(r"\d+ validation errors? for (Workspace|ChatThread)\n")
_not_negative = attrs.validators.ge(0.0)


@attrs.frozen(kw_only=True)
class Retry:
    """How hard a client tries before it raises the last error. Times are in seconds.

    The wait doubles from `initial_delay` up to `max_delay`, less up to half as jitter. A delay
    that the server asks for is kept to, but one above `max_retry_after` ends the call at once. No
    attempt starts more than `total_time` after the first.
    """

    attempts: int = attrs.field(default=8, validator=attrs.validators.ge(1))
    total_time: float = attrs.field(default=90.0, validator=_not_negative)
    initial_delay: float = attrs.field(default=0.1, validator=_not_negative)
    max_delay: float = attrs.field(default=5.0, validator=_not_negative)
    max_retry_after: float = attrs.field(default=30.0, validator=_not_negative)


DEFAULT_RETRY = Retry()


def is_transient(error: BaseException) -> bool:
    """Whether the same request might succeed later."""
    if isinstance(error, APIError):
        if _GARBLED.match(error.detail):
            return True
        return error.status in (408, 429) or (error.status >= 500 and error.status != 501)
    return isinstance(error, TransportError) and not error.permanent


def never_ran(error: BaseException) -> bool:
    """Whether a transient failure certainly had no effect."""
    if isinstance(error, TransportError):
        return not error.maybe_delivered and not error.permanent
    return isinstance(error, APIError) and error.status == 429


def summary(error: BaseException) -> str:
    """A description for the log, free of anything that the server echoed."""
    if isinstance(error, APIError):
        return f"{error.method} {error.path} answered {error.status}"
    return type(error).__name__


async def retrying(
    policy: Retry,
    label: str,
    attempt: Callable[[], Awaitable[T]],
    when: Callable[[BaseException], bool] = is_transient,
    level: int = logging.WARNING,
) -> T:
    """Return the result of the first `attempt` that succeeds, repeating errors that pass `when`."""
    started = anyio.current_time()
    try:
        return await attempt()
    except MemoryLayerError as error:
        if not when(error):
            raise
        first_failure = [error]

    # Nearly every call succeeds at once, so tenacity is neither imported nor set up until now.
    import tenacity

    async def replay_then_attempt() -> T:
        if first_failure:
            raise first_failure.pop()
        return await attempt()

    def failure(state: tenacity.RetryCallState) -> BaseException:
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        return error

    def asked_for(state: tenacity.RetryCallState) -> float:
        return getattr(failure(state), "retry_after", None) or 0.0

    def wait(state: tenacity.RetryCallState) -> float:
        doubled = policy.initial_delay * 2.0 ** min(state.attempt_number - 1, 60)
        return max(min(doubled, policy.max_delay) * random.uniform(0.5, 1), asked_for(state))

    def stop(state: tenacity.RetryCallState) -> bool:
        return (
            state.attempt_number >= policy.attempts
            or asked_for(state) > policy.max_retry_after
            or anyio.current_time() + state.upcoming_sleep - started > policy.total_time
        )

    def log(state: tenacity.RetryCallState) -> None:
        cause, number, delay = summary(failure(state)), state.attempt_number, state.upcoming_sleep
        logger.log(
            level, "%s: attempt %d failed (%s); retrying in %.2f s", label, number, cause, delay
        )

    result: T = await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(when),
        wait=wait,
        stop=stop,
        before_sleep=log,
        sleep=anyio.sleep,
        reraise=True,
    )(replay_then_attempt)
    return result
