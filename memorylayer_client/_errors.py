"""Every error that the package raises, apart from `ValueError` for a bad argument.

MemoryLayerError
    TransportError
        ReplyTooLargeError
    DecodeError
        UnreadableMessageError
    PageLimitError
    StaleHistoryError
    BindingError
    APIError
        InvalidRequestError
            StaleObservationError
        AuthenticationError
        PermissionDeniedError
        NotFoundError
        UnknownRouteError
        ConflictError
            PreconditionFailedError
        PayloadTooLargeError
        RateLimitError
        ServerError
"""

from typing import Any


class MemoryLayerError(Exception):
    """The base class of the package's errors. Cancellation is never wrapped in one."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__ with `args`, which would fail on the way out of a process pool.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class TransportError(MemoryLayerError):
    """No reply arrived, or none that can be accepted, such as one with another user's thread."""

    def __init__(
        self, message: str, *, maybe_delivered: bool = True, permanent: bool = False
    ) -> None:
        super().__init__(message)
        self.maybe_delivered = maybe_delivered
        """False only when the server certainly did not run the request."""
        self.permanent = permanent
        """True when sending the request again cannot help."""


class ReplyTooLargeError(TransportError):
    """The reply was larger than the transport accepts."""

    def __init__(self, limit: int) -> None:
        super().__init__(
            f"the reply is larger than {limit} bytes; raise max_reply_bytes", permanent=True
        )


class DecodeError(MemoryLayerError):
    """A reply or a stored value does not have the expected form."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The reply's HTTP status, where one reply is at fault."""


class UnreadableMessageError(DecodeError):
    """One row of a thread cannot be decoded."""

    def __init__(self, message: str, *, thread_id: str, position: int) -> None:
        super().__init__(message)
        self.thread_id = thread_id
        """The thread that holds the row."""
        self.position = position
        """The row's place in the thread, counted from 0."""


class PageLimitError(MemoryLayerError):
    """A listing passed its bound with data left, or the server repeated a page token."""


class StaleHistoryError(MemoryLayerError):
    """The thread is not as the call expected, so nothing was stored. Load it again."""

    def __init__(self, thread_id: str, reason: str) -> None:
        super().__init__(f"thread {thread_id!r} is not as expected: {reason}; load it again")
        self.thread_id = thread_id
        """The thread to load again."""


class BindingError(MemoryLayerError):
    """An execution binding was refused."""

    def __init__(self, message: str, *, check: str) -> None:
        super().__init__(f"binding refused ({check}): {message}")
        self.check = check
        """The name of the test that it failed."""


class APIError(MemoryLayerError):
    """The request was refused, by the server unless `status` is None.

    A page from a proxy or from the wrong server gives its status and a short excerpt. Errors hold
    no API key, and leave out the input that the server echoes in a 422.
    """

    def __init__(
        self,
        status: int | None,
        detail: str,
        method: str,
        path: str,
        *,
        retry_after: float | None = None,
    ) -> None:
        outcome = "was refused" if status is None else f"answered {status}"
        super().__init__(f"{method} {path} {outcome}: {detail}")
        self.status = status
        """The reply's HTTP status. None if the client or a tunnel refused, and not the server."""
        self.detail = detail
        """The server's reason, or the start of a proxy's page."""
        self.method = method
        """The request's method."""
        self.path = path
        """The request's path, without its query."""
        self.retry_after = retry_after
        """The delay that the server asked for, in seconds, if any."""


class InvalidRequestError(APIError):
    """400, 422 or 428: the server does not accept the input."""


class StaleObservationError(InvalidRequestError):
    """This observer has already published the same sequence, or a later one."""


class AuthenticationError(APIError):
    """401: the credentials are missing or wrong, or the call needs a user."""


class PermissionDeniedError(APIError):
    """403: the caller may not do this."""


class NotFoundError(APIError):
    """404: the resource does not exist."""


class UnknownRouteError(APIError):
    """404 for the route itself: the base URL is wrong, or the server is older than 0.2."""


class ConflictError(APIError):
    """409: the key is taken, or the resource is not in the state that the write expects."""


class PreconditionFailedError(ConflictError):
    """412: the resource has changed since its ETag was read."""


class PayloadTooLargeError(APIError):
    """413, or no status: a proxy or the transport refuses a body of this size."""


class RateLimitError(APIError):
    """429: too many requests."""


class ServerError(APIError):
    """5xx: the server or a proxy failed, perhaps after doing the work.

    With no status, the server acknowledged a write and then undid it, on every attempt.
    """
