"""A user's code, which mypy and pyright check and nothing runs.

Both report an ignore comment that is not needed, so each one below asserts an error.
"""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=true

from contextlib import aclosing
from typing import assert_type

import httpx

from memorylayer_client import (
    Authority,
    ChatMessage,
    FollowReset,
    HttpTransport,
    MessageAdded,
    MessageRemoved,
    ProxyRequest,
    ProxyTransport,
    Recaller,
    Response,
    Retry,
    Store,
    ThreadRemoved,
    ThreadUpdated,
    Transport,
)
from memorylayer_client.aiohttp import AiohttpTransport
from memorylayer_client.keyvalue import FileMemory, KeyValueMemory, RemoteMemory
from memorylayer_client.local import LocalServer
from memorylayer_client.otel import TracingTransport
from memorylayer_client.testing import Fault, FaultyTransport


async def token() -> str:
    return "token"


async def call(request: ProxyRequest) -> Response:
    return Response(200, {}, request.body)


def from_env_takes_the_constructors_options() -> None:
    assert_type(HttpTransport.from_env(), HttpTransport)
    assert_type(HttpTransport.from_env(api_key=token, timeout=httpx.Timeout(5)), HttpTransport)
    assert_type(AiohttpTransport.from_env(timeout=None, max_connections=8), AiohttpTransport)
    HttpTransport.from_env(timout=5)  # type: ignore[call-arg]
    HttpTransport.from_env(max_connections="8")  # type: ignore[arg-type]
    AiohttpTransport.from_env(client=httpx.AsyncClient())  # type: ignore[call-arg]


def every_transport_is_one(script: list[Fault | None]) -> list[Transport]:
    proxy = ProxyTransport(call, api_key=token)
    wrapped = TracingTransport(FaultyTransport(proxy, script=script))
    return [HttpTransport("url"), AiohttpTransport("url"), proxy, wrapped]


def every_memory_is_one(transport: Transport) -> list[KeyValueMemory]:
    return [FileMemory("folder").for_session("s"), RemoteMemory(transport, workspace="w")]


async def blocks_and_copies_keep_their_types() -> None:
    with LocalServer(users=True) as server:
        async with AiohttpTransport(server.url) as transport:
            assert_type(transport, AiohttpTransport)
            store = Store(transport, workspace="w", retry=Retry(attempts=1))
            alice = store.using(authority=Authority(grant_id="g", subject_id="alice"))
            assert_type(await alice.load_history("t"), list[ChatMessage])
            Store(transport, workspace="w", retry=None)  # type: ignore[arg-type]


async def followers_can_be_closed_and_only_a_cursor_brings_a_reset(
    store: Store, cursor: str | None
) -> None:
    async with aclosing(store.follow("t")) as events:
        assert_type(await anext(events), MessageAdded | MessageRemoved)
    async with aclosing(store.follow("t", cursor=cursor)) as resumed:
        assert_type(await anext(resumed), MessageAdded | MessageRemoved | FollowReset)
        assert_type((await anext(resumed)).cursor, str)
    async with aclosing(store.follow_threads()) as threads:
        assert_type(await anext(threads), ThreadUpdated | ThreadRemoved)


async def a_context_is_text_and_tools_answer_in_text(recaller: Recaller) -> None:
    assert_type(await recaller.context("question", max_tokens=500), str)
    await recaller.context("question")  # type: ignore[call-arg]
    remember, _recall, _forget = recaller.tools()
    assert_type(await remember("fact"), str)
