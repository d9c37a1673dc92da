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


class Contender(Protocol):
    def message(self, data: dict[str, Any]) -> Any:
        """Return the message in the form that this client's users hold it."""

    async def load(self, thread_id: str, count: int) -> list[Any]: ...

    async def save(self, thread_id: str, transcript: list[Any], new: int) -> None:
        """Store the last `new` messages. Only our client has to work out which those are."""


class Ours:
    def __init__(self, transport: Transport) -> None:
        self.store = Store(transport, workspace=WORKSPACE)

    def message(self, data: dict[str, Any]) -> Any:
        return ChatMessage.from_dict(data)

    async def load(self, thread_id: str, count: int) -> list[Any]:
        return await self.store.load_history(thread_id, window=count)

    async def save(self, thread_id: str, transcript: list[Any], new: int) -> None:
        await self.store.save_history(thread_id, transcript)


class Official:
    def __init__(self, client: MemoryLayerClient) -> None:
        self.client = client

    def message(self, data: dict[str, Any]) -> Any:
        return spec.ChatMessage.model_validate(data)

    async def load(self, thread_id: str, count: int) -> list[Any]:
        rows = await self.client.get_messages(thread_id, limit=count)
        return [from_memorylayer_message(row.model_dump()) for row in rows]

    async def save(self, thread_id: str, transcript: list[Any], new: int) -> None:
        rows = to_memorylayer_payloads(transcript[-new:])
        await self.client.append_messages(thread_id, rows, ownership="workspace")


class Floor:
    """A default httpx client and `json`, with no types, checks or guarantees."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self.client = client

    def message(self, data: dict[str, Any]) -> Any:
        return to_memorylayer_payloads([spec.ChatMessage.model_validate(data)])[0]

    async def load(self, thread_id: str, count: int) -> list[Any]:
        reply = await self.client.get(f"/{thread_id}/messages", params={"limit": count})
        return json.loads(reply.content)["messages"]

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
