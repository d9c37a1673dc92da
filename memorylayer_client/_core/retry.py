"""When to try again, and how long to wait."""

import functools
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import attrs
import tenacity

from .._errors import APIError, MemoryLayerError, ServerError, TransportError
from .quirks import is_garbled_record

T = TypeVar("T")

logger = logging.getLogger("memorylayer_client")

# The server rounds its delay down to whole seconds, and coming back early costs another minute.
ROUNDED_OFF = 1.0

_not_negative = attrs.validators.ge(0.0)


@attrs.frozen(kw_only=True)
class Retry:
    """How hard a client tries before it raises the last error. Times are in seconds.

    Transport failures, 408, 429 and any 5xx but 501 are retried. A certificate that does not verify
    and a proxy that refuses the connection are not. With the defaults, the waits add up to about
    8 s. A delay in `Retry-After` or in a 429's body is kept to, with one second added.

    The policy applies to each request, or to a save as a whole, whose budget starts afresh whenever
    it makes progress. A conditional write that loses a race is repeated until `total_time`.
    """

    attempts: int = attrs.field(default=8, validator=attrs.validators.ge(1))
    """The number of tries in all, so 1 turns retries off."""
    total_time: float = attrs.field(default=300.0, validator=_not_negative)
    """No attempt starts later than this after the first."""
    initial_delay: float = attrs.field(default=0.1, validator=_not_negative)
    """The first wait. Each is twice the one before, less up to half as jitter."""
    max_delay: float = attrs.field(default=5.0, validator=_not_negative)
    """The longest wait, unless the server asks for a longer one."""
    max_retry_after: float = attrs.field(default=120.0, validator=_not_negative)
    """A delay that the server asks for is kept to, but one above this ends the call at once."""


DEFAULT_RETRY = Retry()


def with_short_waits(policy: Retry) -> Retry:
    """Return the policy with short waits, for failures that do not mean the server is unwell."""
    return attrs.evolve(
        policy, initial_delay=min(policy.initial_delay, 0.01), max_delay=min(policy.max_delay, 0.3)
    )


def is_transient(error: BaseException) -> bool:
    """Whether the same request might succeed later."""
    if isinstance(error, APIError):
        if is_garbled_record(error):
            return True
        return error.status in (408, 429) or (
            isinstance(error, ServerError) and error.status != 501
        )
    return isinstance(error, TransportError) and not error.permanent


def never_ran(error: BaseException) -> bool:
    """Whether a transient failure certainly had no effect."""
    if isinstance(error, TransportError):
        return not error.maybe_delivered and not error.permanent
    return isinstance(error, APIError) and error.status == 429


def summary(error: BaseException) -> str:
    """The cause, for the log, free of anything that the server echoed."""
    if isinstance(error, APIError) and error.status is not None:
        return f"{error.method} {error.path} answered {error.status}"
    return str(error) if isinstance(error, TransportError) else type(error).__name__


async def retrying(
    policy: Retry,
    label: str,
    attempt: Callable[[], Awaitable[T]],
    when: Callable[[BaseException], bool] = is_transient,
    level: int = logging.WARNING,
) -> T:
    """Return the result of the first `attempt` that succeeds, repeating errors that pass `when`."""
    deadline = anyio.current_time() + policy.total_time

    def should_stop(state: tenacity.RetryCallState) -> bool:
        return (
            state.attempt_number >= policy.attempts
            or _delay_asked_for(state) > policy.max_retry_after
            # Unlike tenacity's own stops on time, this follows the event loop's clock.
            or anyio.current_time() + state.upcoming_sleep > deadline
        )

    def log(state: tenacity.RetryCallState) -> None:
        cause, number, delay = summary(_failure(state)), state.attempt_number, state.upcoming_sleep
        logger.log(
            level, "%s: attempt %d failed (%s); retrying in %.2f s", label, number, cause, delay
        )

    # Concurrent calls that shared one of these would mix up their outcomes.
    attempts = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, MemoryLayerError) and when(error)
        ),
        wait=functools.partial(_wait, policy),
        stop=should_stop,
        before_sleep=log,
        sleep=anyio.sleep,
        reraise=True,
    )
    async for one in attempts:
        with one:
            return await attempt()
    raise AssertionError("tenacity raises the last error")


def _failure(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


def _delay_asked_for(state: tenacity.RetryCallState) -> float:
    return getattr(_failure(state), "retry_after", None) or 0.0


def _wait(policy: Retry, state: tenacity.RetryCallState) -> float:
    half = policy.initial_delay / 2, policy.max_delay / 2
    backoff = tenacity.wait_exponential(*half) + tenacity.wait_random_exponential(*half)
    asked = _delay_asked_for(state)
    return max(backoff(state), asked + ROUNDED_OFF if asked else 0.0)
