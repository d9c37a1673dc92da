import contextlib
from urllib.parse import quote

import anyio
import attrs
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import memorylayer_client as ml
from memorylayer_client import ProxyTransport, Request, Response, TransportError
from memorylayer_client.keyvalue import RemoteMemory
from memorylayer_client.otel import TracingTransport
from memorylayer_client.testing import FaultyTransport, TransportCheckError, check_transport
from tests.support import Scripted, Via, is_append, numbered

pytestmark = pytest.mark.anyio

CLIENTS = [
    ml.Store,
    ml.Recaller,
    ml.CatalogProvider,
    ml.PromptNoteProvider,
    ml.AgentSpecificationProvider,
    ml.RefinementRecordStore,
    ml.RefinementResourceEditor,
    ml.WorkspaceViewPublisher,
    ml.WorkspaceBindingValidator,
    RemoteMemory,
]


@pytest.mark.parametrize("kind", CLIENTS)
def test_building_and_copying_a_client_sends_nothing(kind):
    transport, authority = Scripted(), ml.Authority(grant_id="g", subject_id="alice")
    client = kind(transport, workspace="w")
    copy = client.using(authority=authority).using(workspace="other")
    assert (type(copy), copy._api.workspace, copy._api.authority) == (kind, "other", authority)
    assert copy.using(authority=None)._api.authority is client._api.authority is None
    assert transport.requests == []


async def test_a_proxy_gets_authority_as_fields_and_the_query_in_the_path():
    async def call(envelope):
        envelopes.append(envelope)
        return Response(404, {}, b'{"detail": "Thread t not found"}')

    envelopes, authority = [], ml.Authority(grant_id="g-secret", subject_id="alice")
    transport = ProxyTransport(call, target="queue", timeout=5, api_key="k-secret")
    assert await ml.Store(transport, workspace="w", authority=authority).get_thread("t") is None
    [sent] = envelopes
    assert (sent.target, sent.timeout, sent.authority) == ("queue", 5, authority)
    assert sent.path == "/v1/threads/t?workspace_id=w"
    assert sent.headers == {"accept": "application/json", "authorization": "Bearer k-secret"}
    assert "secret" not in repr([sent, transport])


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize(
    ("outcome", "maybe_delivered"),
    [
        (OSError("secret"), True),
        (TransportError("down", maybe_delivered=False), False),
        (None, True),
    ],
)
async def test_a_failed_call_is_perhaps_delivered_unless_it_says_otherwise(
    outcome, maybe_delivered
):
    async def call(envelope):
        await anyio.sleep(0 if outcome else 60)
        raise outcome

    with pytest.raises(TransportError) as caught:
        await ProxyTransport(call, timeout=0.1).send(Request("GET", "/v1/workspaces"))
    assert caught.value.maybe_delivered == maybe_delivered
    assert "secret" not in str(caught.value)


def broken(transport, flaw):
    async def send(request):
        if flaw == "query encoding":
            request = attrs.evolve(request, query=tuple((k, quote(v)) for k, v in request.query))
        elif flaw == "path encoding":
            request = attrs.evolve(request, path=quote(request.path))
        elif flaw == "conditional headers":
            headers = {k: v.strip('"') for k, v in request.headers.items()}
            request = attrs.evolve(request, headers=headers)
        elif flaw == "basic requests" and is_append(request):
            await transport.send(request)
        elif flaw == "cancellation":
            with contextlib.suppress(anyio.get_cancelled_exc_class()):
                return await transport.send(request)
            with anyio.CancelScope(shield=True):
                return await transport.send(request)
        last[:] = [response := await transport.send(request)]
        if flaw == "large bodies":
            return attrs.evolve(response, body=response.body[: 2**20])
        if flaw == "error statuses" and response.status >= 500:
            raise RuntimeError("upstream failed")
        if flaw == "concurrency":
            await anyio.sleep(0.02)
        return last[0] if flaw == "concurrency" else response

    last = []
    return Via(send)


@pytest.mark.parametrize(
    "flaw",
    [
        "basic requests",
        "query encoding",
        "path encoding",
        "conditional headers",
        "large bodies",
        "error statuses",
        "concurrency",
        "cancellation",
    ],
)
async def test_the_check_names_what_a_broken_transport_gets_wrong(transport, workspace, flaw):
    with pytest.raises(TransportCheckError, match=flaw) as caught:
        await check_transport(broken(transport, flaw), workspace=workspace)
    assert flaw in caught.value.failures
    if flaw not in ("basic requests", "concurrency"):
        assert list(caught.value.failures) == [flaw]


async def test_each_request_is_one_client_span_with_no_content(transport, new_store):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    faulty = FaultyTransport(transport, script=["drop"], when=is_append)
    store = new_store(TracingTransport(faulty, tracer_provider=provider))
    with provider.get_tracer("test").start_as_current_span("turn") as parent:
        await store.append_messages("secret-thread", numbered(1, text="secret"))
    *spans, _ = exporter.get_finished_spans()
    route = "/v1/threads/{thread_id}/messages"
    assert [span.name for span in spans] == [f"POST {route}", f"GET {route}", f"POST {route}"]
    assert [span.status.status_code for span in spans[::2]] == [StatusCode.ERROR, StatusCode.UNSET]
    for span, request in zip(spans, faulty.requests, strict=True):
        assert (span.kind, span.parent) == (SpanKind.CLIENT, parent.get_span_context())
        assert f"{span.context.span_id:016x}" in request.headers["traceparent"]
        assert "secret" not in span.to_json()
