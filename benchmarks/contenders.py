"""The same work done on our two transports, by the official SDK with the spec's codec, and bare."""

import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any, Protocol

import httpx
import scitrera_messaging_spec as spec
from memorylayer import MemoryLayerClient
from scitrera_messaging_spec.memorylayer import from_memorylayer_message, to_memorylayer_payloads

from memorylayer_client import ChatMessage, HttpTransport, Store, Transport
from memorylayer_client.aiohttp import AiohttpTransport

WORKSPACE = "bench"
WINDOW = 200  # What a Store loads by default.

_WORDS = "The parcel left the depot on Tuesday and should reach the customer by Friday. "


def sample(number: int) -> dict[str, Any]:
    """A message in the spec's JSON: by turns text, text with a tool call, and a tool result."""
    call = {"type": "tool_call", "id": f"call-{number}", "name": "track_parcel"}
    call_args = {"args": {"order": number, "fields": ["status", "eta"]}, "status": "completed"}
    output = {"status": "shipped", "stops": [{"city": "Oslo", "day": 2}], "note": _WORDS * 6}
    role, content = [
        ("user", [{"type": "text", "text": _WORDS * 8}]),
        ("assistant", [{"type": "text", "text": _WORDS * 6}, call | call_args]),
        ("tool", [{"type": "tool_result", "call_id": f"call-{number - 1}", "output": output}]),
    ][number % 3]
    time = "2026-01-02T03:04:05Z"
    return {"id": f"message-{number}", "role": role, "created_at": time, "content": content}


def plain_sample(number: int) -> dict[str, Any]:
    """A message of 650 characters, from the user and the assistant by turns."""
    content = [{"type": "text", "text": (_WORDS * 9)[:650]}]
    return sample(number) | {"role": ["user", "assistant"][number % 2], "content": content}


class Contender(Protocol):
    def message(self, data: dict[str, Any]) -> Any:
        """Return the message in the form that this client's users hold it."""

    async def load(self, thread_id: str, count: int) -> list[Any]:
        """Return the newest `count` messages, with nothing of the thread in a cache."""

    async def save(self, thread_id: str, transcript: list[Any], new: int) -> None:
        """Store the last `new` messages. Only our client has to work out which those are."""

    async def turn(self, thread_id: str, new: list[Any]) -> None:
        """Load the newest 200 messages, and store two more."""
        history = await self.load(thread_id, WINDOW)
        assert len(history) == WINDOW
        await self.save(thread_id, history + new, len(new))

    async def exclusive_turn(self, thread_id: str, new: list[Any]) -> None:
        """Only our client can fit a context or save exclusively. The others take a plain turn."""
        await self.turn(thread_id, new)


class Ours(Contender):
    def __init__(self, transport: Transport) -> None:
        self.transport, self.store = transport, Store(transport, workspace=WORKSPACE)

    def message(self, data: dict[str, Any]) -> Any:
        return ChatMessage.from_dict(data)

    async def load(self, thread_id: str, count: int) -> list[Any]:
        return await Store(self.transport, workspace=WORKSPACE).load_history(
            thread_id, window=count
        )

    async def save(self, thread_id: str, transcript: list[Any], new: int) -> None:
        await self.store.save_history(thread_id, transcript)

    async def turn(self, thread_id: str, new: list[Any]) -> None:
        history = await self.store.load_history(thread_id)
        assert len(history) == WINDOW
        await self.store.save_history(thread_id, history + new)

    async def exclusive_turn(self, thread_id: str, new: list[Any]) -> None:
        context = await self.store.load_context(thread_id, max_tokens=8000)
        await self.store.save_history(thread_id, context + new, exclusive=True)


class Official(Contender):
    def __init__(self, client: MemoryLayerClient) -> None:
        self.client = client

    def message(self, data: dict[str, Any]) -> Any:
        return spec.ChatMessage.model_validate(data)

    async def load(self, thread_id: str, count: int) -> list[Any]:
        rows = await self.client.get_messages(thread_id, limit=count, order="desc")
        return [from_memorylayer_message(row.model_dump()) for row in reversed(rows)]

    async def save(self, thread_id: str, transcript: list[Any], new: int) -> None:
        rows = to_memorylayer_payloads(transcript[-new:])
        await self.client.append_messages(thread_id, rows, ownership="workspace")


class Floor(Contender):
    """A default httpx client and `json`, with no types, checks or guarantees."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self.client = client

    def message(self, data: dict[str, Any]) -> Any:
        return to_memorylayer_payloads([spec.ChatMessage.model_validate(data)])[0]

    async def load(self, thread_id: str, count: int) -> list[Any]:
        page = {"limit": count, "order": "desc"}
        reply = await self.client.get(f"/{thread_id}/messages", params=page)
        return json.loads(reply.content)["messages"][::-1]

    async def save(self, thread_id: str, transcript: list[Any], new: int) -> None:
        reply = await self.client.post(
            f"/{thread_id}/messages", json={"messages": transcript[-new:]}
        )
        json.loads(reply.raise_for_status().content)


@contextlib.asynccontextmanager
async def contenders(url: str) -> AsyncIterator[dict[str, Contender]]:
    params = {"workspace_id": WORKSPACE}
    async with (
        HttpTransport(url) as on_httpx,
        AiohttpTransport(url) as on_aiohttp,
        MemoryLayerClient(url, workspace_id=WORKSPACE, timeout=120) as official,
        httpx.AsyncClient(base_url=f"{url}/v1/threads", params=params, timeout=120) as bare,
    ):
        yield {
            "httpx": Ours(on_httpx),
            "aiohttp": Ours(on_aiohttp),
            "official": Official(official),
            "floor": Floor(bare),
        }
