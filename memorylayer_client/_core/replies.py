"""What a reply means: a value, or one of the typed errors."""

import json
import math
import time
from collections.abc import Callable
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from .. import _errors as errors
from .._transport.protocol import ADVICE_HEADER, Request, Response
from .quirks import is_unknown_route

T = TypeVar("T")

_BY_STATUS: dict[int, type[errors.APIError]] = {
    400: errors.InvalidRequestError,
    401: errors.AuthenticationError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    412: errors.PreconditionFailedError,
    413: errors.PayloadTooLargeError,
    422: errors.InvalidRequestError,
    428: errors.InvalidRequestError,
    429: errors.RateLimitError,
}
_WRONG_PLACE = "check that the base URL is the root of a MemoryLayer server, 0.2 or later"


def interpret(request: Request, response: Response, parse: Callable[[Any], T]) -> T:
    """Return `parse` of a successful reply's JSON, or raise what the reply stands for."""
    if not 200 <= response.status < 300:
        raise refusal(request, response)
    try:
        data = None if response.status == 204 else json.loads(response.body)
    except (ValueError, RecursionError):
        problem = f"a body that is not JSON: {_excerpt(response.body)!r}"
    else:
        try:
            return parse(data)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            # Keys only: the values may be users' content or secrets.
            shape = f"keys {list(data)!r:.120}" if isinstance(data, dict) else type(data).__name__
            problem = f"unexpected JSON ({shape}; {type(error).__name__}: {error!s:.200})"
    raise errors.DecodeError(
        f"{request.method} {request.path} answered {response.status} with {problem}; "
        + _WRONG_PLACE,
        status=response.status,
    )


def refusal(request: Request, response: Response) -> errors.APIError:
    """The error that a reply outside 2xx stands for."""
    status = response.status
    try:
        body = json.loads(response.body)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        body = {}
    kind = _BY_STATUS.get(status, errors.ServerError if status >= 500 else errors.APIError)
    detail = _describe(body["detail"]) if "detail" in body else _excerpt(response.body)
    if is_unknown_route(status, detail if "detail" in body else None):
        kind, detail = errors.UnknownRouteError, f"{detail} ({_WRONG_PLACE})"
    elif 300 <= status < 400:
        detail = f"redirects are not followed; {_WRONG_PLACE}"
    if advice := response.headers.get(ADVICE_HEADER):
        detail = f"{detail} ({advice})"
    delay = _delay(response.headers.get("retry-after", body.get("retry_after")))
    return kind(status, detail, request.method, request.path, retry_after=delay)


def _describe(detail: Any) -> str:
    if isinstance(detail, list) and all(isinstance(item, dict) for item in detail):
        # A validation error also echoes the input, which is left out here.
        detail = "; ".join(f"{item.get('loc')}: {item.get('msg')}" for item in detail)
    return (detail if isinstance(detail, str) else json.dumps(detail))[:500]


def _excerpt(body: bytes) -> str:
    return " ".join(body[:1000].decode(errors="replace").split())[:200]


def _delay(value: Any) -> float | None:
    """Seconds from a number or an HTTP date, or None for anything else."""
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        try:
            date = parsedate_to_datetime(str(value))
        except (ValueError, OverflowError):
            return None
        # HTTP dates are in GMT, even in the form that names no zone.
        seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    return max(seconds, 0.0) if math.isfinite(seconds) else None


def ignore(_reply: object) -> None:
    """The parser for a reply whose body does not matter."""
