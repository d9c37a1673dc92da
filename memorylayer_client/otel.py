"""OpenTelemetry tracing for any transport. Needs the `[otel]` extra."""

import attrs

from ._extras import needs_extra
from ._transport.protocol import Request, Response, Transport

with needs_extra("otel"):
    from opentelemetry import propagate, trace

__all__ = ["TracingTransport"]


class TracingTransport:
    """Wraps a transport in one client span per request, and passes the trace context on.

    A span holds the method, the route's template and the status. It holds no id, content or key.
    """

    def __init__(
        self, transport: Transport, *, tracer_provider: trace.TracerProvider | None = None
    ) -> None:
        self._transport = transport
        self._tracer = trace.get_tracer("memorylayer_client", tracer_provider=tracer_provider)

    async def send(self, request: Request) -> Response:
        """Return the wrapped transport's reply."""
        with self._tracer.start_as_current_span(
            f"{request.method} {request.route or ''}".strip(),
            kind=trace.SpanKind.CLIENT,
            attributes={"http.request.method": request.method, "url.template": request.route or ""},
            # An exception's text may name a thread.
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            headers = dict(request.headers)
            propagate.inject(headers)
            try:
                response = await self._transport.send(attrs.evolve(request, headers=headers))
            except Exception as error:
                _mark_failed(span, type(error).__name__)
                raise
            span.set_attribute("http.response.status_code", response.status)
            if response.status >= 400:
                _mark_failed(span, str(response.status))
            return response


def _mark_failed(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)
