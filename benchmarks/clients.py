"""This package and the official SDK behind one interface, each with its default settings."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import scitrera_messaging_spec as spec
from memorylayer import MemoryLayerClient
from scitrera_messaging_spec.memorylayer import from_memorylayer_message, to_memorylayer_payloads

from memorylayer_client import ChatMessage, HttpTransport, Store, Transport
from memorylayer_client.aiohttp import AiohttpTransport

from .samples import THREAD_LENGTH, Json, exchange
from .servers import WORKSPACE

WINDOW = 200  # A Store loads this many messages by default.

OFFICIAL, OURS, OURS_ON_AIOHTTP = "Official SDK", "This client", "This client on aiohttp"

_BULK_SIZE = 100


class Ours:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.forget()

    def forget(self) -> None:
        """Go on with a Store that has seen no thread. The connections stay open."""
        self.store = Store(self._transport, workspace=WORKSPACE)

    def message(self, data: Json) -> ChatMessage:
        return ChatMessage.from_dict(data)

    async def load(self, thread_id: str, count: int) -> list[ChatMessage]:
        return await self.store.load_history(thread_id, window=count)

    async def append(self, thread_id: str, new: list[ChatMessage]) -> None:
        await self.store.append_messages(thread_id, new)

    async def save(
        self, thread_id: str, history: list[ChatMessage], new: list[ChatMessage]
    ) -> None:
        await self.store.save_history(thread_id, history + new)


class Official:
    """The official SDK with the spec's codec, which gives it typed messages like ours."""

    def __init__(self, sdk: MemoryLayerClient) -> None:
        self.sdk = sdk

    def forget(self) -> None:
        """The SDK keeps nothing of a thread."""

    def message(self, data: Json) -> spec.ChatMessage:
        return spec.ChatMessage.model_validate(data)

    async def load(self, thread_id: str, count: int) -> list[spec.ChatMessage]:
        rows = await self.sdk.get_messages(thread_id, limit=count, order="desc")
        return [from_memorylayer_message(row.model_dump()) for row in reversed(rows)]

    async def append(self, thread_id: str, new: list[spec.ChatMessage]) -> None:
        # By default the SDK appends in the user's home, although it reads from the workspace.
        rows = to_memorylayer_payloads(new)
        await self.sdk.append_messages(thread_id, rows, ownership="workspace")

    async def save(
        self, thread_id: str, history: list[spec.ChatMessage], new: list[spec.ChatMessage]
    ) -> None:
        await self.append(thread_id, new)


Client = Ours | Official


@contextlib.asynccontextmanager
async def connected(name: str, url: str) -> AsyncIterator[Client]:
    """Open the client that has this name in the tables."""
    if name == OFFICIAL:
        async with MemoryLayerClient(url, workspace_id=WORKSPACE) as sdk:
            yield Official(sdk)
    else:
        async with {OURS: HttpTransport, OURS_ON_AIOHTTP: AiohttpTransport}[name](url) as transport:
            yield Ours(transport)


async def write_long_thread(
    client: Client,
    thread_id: str,
    *,
    in_bulk: range = range(20, 720),
    turn: Callable[[], list[Json]] = exchange,
) -> None:
    """Store a thread turn by turn, except for the messages `in_bulk`, which only saves time.

    Our client reads whole batches, so the default keeps large ones to where no turn reads.
    """
    stored = 0
    while stored < THREAD_LENGTH:
        batch = turn()
        while stored in in_bulk and len(batch) < _BULK_SIZE:
            batch += turn()
        await client.append(thread_id, [client.message(data) for data in batch])
        stored += len(batch)


async def history_turn(client: Client, thread_id: str, count: int = WINDOW) -> list[Any]:
    """Load the newest `count` messages, save a question and its answer, and return those two."""
    history = await client.load(thread_id, count)
    assert len(history) == count
    new = [client.message(data) for data in exchange()]
    await client.save(thread_id, history, new)
    return new
