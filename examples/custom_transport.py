"""A transport over a message bus, and the proof that it works. Here the bus is in memory."""

import anyio
import httpx
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from memorylayer_client import Authority, ChatMessage, ProxyRequest, ProxyTransport, Response, Store
from memorylayer_client.local import LocalServer
from memorylayer_client.testing import check_transport

Job = tuple[ProxyRequest, MemoryObjectSendStream[Response]]


def bus_transport(bus: MemoryObjectSendStream[Job]) -> ProxyTransport:
    """All that the client's side needs."""

    async def call(request: ProxyRequest) -> Response:
        reply_to, replies = anyio.create_memory_object_stream[Response](1)
        with replies:
            await bus.send((request, reply_to))
            return await replies.receive()

    return ProxyTransport(call, target="memorylayer", timeout=10)


async def gateway(bus: MemoryObjectReceiveStream[Job], url: str) -> None:
    """The far side, which alone can reach the server."""
    async with httpx.AsyncClient(base_url=url) as http:
        async for request, reply_to in bus:
            headers = dict(request.headers)
            if authority := request.authority:  # Dropping it would put all users in one thread.
                headers |= {
                    "X-Aether-Authority-Mode": "on_behalf_of",
                    "X-Aether-Grant-ID": authority.grant_id,
                    "X-Aether-Subject-Type": authority.subject_type,
                    "X-Aether-Subject-ID": authority.subject_id,
                }
            reply = await http.request(
                request.method, request.path, headers=headers, content=request.body
            )
            with reply_to:
                if reply_to.statistics().open_receive_streams:  # The caller may have given up.
                    reply_to.send_nowait(Response(reply.status_code, reply.headers, reply.content))


async def main() -> None:
    bus, far_end = anyio.create_memory_object_stream[Job]()
    async with LocalServer() as server, far_end, anyio.create_task_group() as tasks, bus:
        tasks.start_soon(gateway, far_end, server.url)
        transport = bus_transport(bus)
        alice = Authority(grant_id="grant-17", subject_id="alice")
        print("Passed:", ", ".join(await check_transport(transport, authority=alice)))

        store = Store(transport, workspace="support", authority=alice)
        await store.save_history("ticket-1", [ChatMessage.user("Sent over the bus")])
        print("Loaded:", (await store.load_history("ticket-1"))[0].text)


if __name__ == "__main__":
    anyio.run(main)
