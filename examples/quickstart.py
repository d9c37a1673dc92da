"""A worker saves a conversation turn by turn, and a second one picks it up.

Uses the server at MEMORYLAYER_URL if that is set, and otherwise starts one.
"""

import contextlib
import os
import uuid

import anyio

from memorylayer_client import (
    ChatMessage,
    HttpTransport,
    Request,
    Response,
    Store,
    ToolCallPart,
    ToolResultPart,
    Transport,
)
from memorylayer_client.local import LocalServer


class Meter:
    """A transport that counts what passes through it."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.requests = self.bytes = 0

    async def send(self, request: Request) -> Response:
        self.requests += 1
        self.bytes += len(request.body)
        return await self.transport.send(request)


async def save(store: Store, meter: Meter, thread_id: str, history: list[ChatMessage]) -> None:
    meter.requests = meter.bytes = 0
    result = await store.save_history(thread_id, history)
    print(
        f"  given {len(history)} messages, sent {len(result.appended)}:"
        f" {meter.requests} request(s), {meter.bytes} bytes"
    )


def show(message: ChatMessage) -> str:
    shown = [message.text]
    for part in message.content:
        if isinstance(part, ToolCallPart):
            shown.append(f"[calls {part.name} with {part.args}]")
        elif isinstance(part, ToolResultPart):
            shown.append(str(part.output))
    return f"  {message.role:>9}: {' '.join(shown).strip()}"


async def converse(transport: Transport) -> None:
    meter = Meter(transport)
    thread_id = f"order-{uuid.uuid4().hex[:8]}"
    lookup = ToolCallPart(id="call-1", name="find_order", args={"number": 1042})
    turns = [
        [ChatMessage.user("Where is order 1042?"), ChatMessage.assistant("Let me look.", lookup)],
        [
            ChatMessage.tool("call-1", {"status": "shipped", "arrives": "Friday"}),
            ChatMessage.assistant("It has shipped, and arrives on Friday."),
        ],
        [ChatMessage.user("Can it come sooner?"), ChatMessage.assistant("Not this one, sorry.")],
    ]

    print("A worker hands over its whole transcript after every turn:")
    worker = Store(meter, workspace="quickstart")
    history = await worker.load_history(thread_id)
    for turn in turns:
        history += turn
        await save(worker, meter, thread_id, history)

    print("\nA fresh Store resumes the thread:")
    successor = Store(meter, workspace="quickstart")
    history = await successor.load_history(thread_id)
    print("\n".join(map(show, history)))

    print("\nIt adds a turn, and then saves the same transcript again:")
    history += [ChatMessage.user("Thanks anyway."), ChatMessage.assistant("You're welcome!")]
    await save(successor, meter, thread_id, history)
    await save(successor, meter, thread_id, history)


async def main() -> None:
    async with contextlib.AsyncExitStack() as stack:
        if os.environ.get("MEMORYLAYER_URL"):
            transport = HttpTransport.from_env()
        else:
            print("Starting a local MemoryLayer server...\n", flush=True)
            server = await stack.enter_async_context(LocalServer())
            transport = HttpTransport(server.url, trust_env=False)
        await converse(await stack.enter_async_context(transport))


if __name__ == "__main__":
    anyio.run(main)
