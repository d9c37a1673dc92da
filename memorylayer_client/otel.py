"""OpenTelemetry tracing for any transport. Needs the `[otel]` extra."""

import re
from contextvars import ContextVar
from urllib.parse import urlsplit

import attrs

from ._core.replies import refusal
from ._errors import NotFoundError
from ._extras import needs_extra
from ._transport.protocol import Request, Response, Transport

with needs_extra("otel"):
    from opentelemetry import propagate, trace

__all__ = ["TracingTransport"]

# The request that this task failed to send last, and how many times in a row.
_failed: ContextVar[tuple[Request | None, int]] = ContextVar("failed", default=(None, 0))


class TracingTransport:
    """Wraps a transport in one client span per request, and passes the trace context on.

    Spans follow OpenTelemetry's conventions for HTTP clients. They hold no id, content or key, and
    are named like `POST /v1/threads/{thread_id}/messages`. Each retry is a span of its own.

    | Attribute | When it is set |
    |---|---|
    | `http.request.method`, `url.template` | Always |
    | `http.response.status_code` | If a reply came |
    | `server.address`, `server.port`, `url.full` | If the wrapped transport has a `base_url` |
    | `http.request.resend_count` | If the request repeats one that has just failed |
    | `error.type` | On an exception, or a status from 400 up other than a resource's 404 |
    """

    def __init__(
        self, transport: Transport, *, tracer_provider: trace.TracerProvider | None = None
    ) -> None:
        self._transport = transport
        self._tracer = trace.get_tracer("memorylayer_client", tracer_provider=tracer_provider)
        self._base_url = str(getattr(transport, "base_url", ""))

    async def send(self, request: Request) -> Response:
        """Return the wrapped transport's reply."""
        previous, failures = _failed.get()
        resends = failures if previous == request else 0
        _failed.set((None, 0))
        with self._tracer.start_as_current_span(
            f"{request.method} {request.route or ''}".strip(),
            kind=trace.SpanKind.CLIENT,
            attributes=self._attributes(request, resends),
            # An exception's text may name a thread.
            record_exception=False,
            set_status_on_exception=False,
        ) as span:

            def mark_failed(kind: str) -> None:
                span.set_attribute("error.type", kind)
                span.set_status(trace.StatusCode.ERROR)
                _failed.set((request, resends + 1))

            headers = dict(request.headers)
            propagate.inject(headers)
            try:
                response = await self._transport.send(attrs.evolve(request, headers=headers))
            except Exception as error:
                mark_failed(type(error).__name__)
                raise
            span.set_attribute("http.response.status_code", response.status)
            # That a thread or key does not exist yet is an answer, and the clients expect it.
            if response.status >= 400 and not isinstance(refusal(request, response), NotFoundError):
                mark_failed(str(response.status))
            return response

    def _attributes(self, request: Request, resends: int) -> dict[str, str | int]:
        attributes: dict[str, str | int] = {"http.request.method": request.method}
        if resends:
            attributes["http.request.resend_count"] = resends
        if request.route:
            attributes["url.template"] = request.route
        if (url := urlsplit(self._base_url)).hostname:
            port = url.port or (443 if url.scheme == "https" else 80)
            path = re.sub(r"\{\w+\}", "REDACTED", request.route or "/REDACTED")
            origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
            attributes["server.address"], attributes["server.port"] = url.hostname, port
            attributes["url.full"] = origin + url.path.rstrip("/") + path
        return attributes
