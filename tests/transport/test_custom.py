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
from tests.support import Scripted, Via, is_about_the_caller, is_append, numbered, reply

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
        if is_about_the_caller(envelope):
            return Response(200, {}, b'{"threads": []}')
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


async def test_the_check_passes_on_postgresql_in_a_new_workspace(postgresql, transport, workspace):
    assert len(await check_transport(transport, workspace=f"{workspace}-new")) == 8


@pytest.fixture
def tracing():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return exporter, provider


async def test_each_request_is_one_client_span_with_no_content(transport, new_store, tracing):
    exporter, provider = tracing
    faulty = FaultyTransport(transport, script=["drop"], when=is_append)
    store = new_store(TracingTransport(faulty, tracer_provider=provider), extract_memories=True)
    with provider.get_tracer("test").start_as_current_span("turn") as parent:
        await store.append_messages("secret-thread", numbered(1, text="secret"))
    *spans, _ = exporter.get_finished_spans()
    failed = [span.name for span in spans if span.status.status_code == StatusCode.ERROR]
    # The first is the 401 that says that the server sees no user.
    assert failed == ["GET /v1/threads/user/{user_id}", "POST /v1/threads/{thread_id}/messages"]
    for span, request in zip(spans, faulty.requests, strict=True):
        assert (span.kind, span.parent) == (SpanKind.CLIENT, parent.get_span_context())
        assert f"{span.context.span_id:016x}" in request.headers["traceparent"]
        assert "secret" not in span.to_json()


async def test_a_span_has_the_conventional_attributes_and_a_new_thread_is_no_error(
    server, transport, new_store, tracing
):
    exporter, provider = tracing
    await new_store(TracingTransport(transport, tracer_provider=provider)).get_thread("new")
    span = exporter.get_finished_spans()[0]
    assert span.status.status_code == StatusCode.UNSET
    assert dict(span.attributes) == {
        "http.request.method": "GET",
        "http.response.status_code": 404,
        "server.address": "127.0.0.1",
        "server.port": int(server.url.rpartition(":")[2]),
        "url.full": f"{server.url}/v1/threads/REDACTED",
        "url.template": "/v1/threads/{thread_id}",
    }


async def test_retries_are_counted_and_a_wrong_route_is_an_error(new_store, tracing):
    exporter, provider = tracing
    replies = Scripted(TransportError("lost"), reply(503, b""), reply(404, b"<html>"))
    with pytest.raises(ml.UnknownRouteError):
        await new_store(TracingTransport(replies, tracer_provider=provider)).get_thread("t")
    assert [
        (span.attributes["error.type"], span.attributes.get("http.request.resend_count"))
        for span in exporter.get_finished_spans()
    ] == [("TransportError", None), ("503", 1), ("404", 2)]


async def test_a_proxys_key_function_is_asked_again_after_a_401_and_has_a_deadline():
    async def call(envelope):
        return Response(200 if envelope.headers["authorization"] == "Bearer new" else 401)

    async def next_key():
        return keys.pop(0) if keys else await anyio.sleep_forever()

    keys = ["old", "new"]
    transport = ProxyTransport(call, api_key=next_key, timeout=0.2)
    assert (await transport.send(Request("GET", "/"))).status == 200
    with pytest.raises(TransportError, match="api_key function gave no key"):
        await transport.send(Request("GET", "/"))


async def test_an_api_key_function_that_is_not_async_is_named():
    async def call(_request):
        return Response(200)

    with pytest.raises(ValueError, match="must be async"):
        await ProxyTransport(call, api_key=lambda: "key").send(Request("GET", "/v1/threads"))


async def test_a_key_function_is_asked_even_if_it_is_falsy():
    class EmptyCache(dict):
        async def __call__(self):
            return "fresh"

    async def call(request):
        sent.append(request.headers.get("authorization"))
        return ml.Response(200, body=b"{}")

    sent = []
    transport = ml.ProxyTransport(call, target="memorylayer", api_key=EmptyCache())
    await transport.send(ml.Request("GET", "/v1/threads"))
    assert sent == ["Bearer fresh"]
