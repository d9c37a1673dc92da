import contextlib
from datetime import UTC, datetime, timedelta
from unittest import mock

import anyio

from memorylayer_client import ChatMessage, TransportError
from memorylayer_client._messages import unfinished


def expiring_by_the_loops_clock():
    start = datetime(2026, 1, 1, tzinfo=UTC)
    return mock.patch.object(
        unfinished, "now", lambda: start + timedelta(seconds=anyio.current_time())
    )


def question(name="q"):
    return ChatMessage.user(f"{name}?", id=name)


async def said(store):
    """Each message's text, with its status if it has one."""
    return [
        (m.text, m.meta["reply_status"]) if "reply_status" in m.meta else m.text
        for m in await store.load_history("t", window=None)
    ]


class Plug:
    """A transport that can be pulled out."""

    def __init__(self, transport):
        self.transport, self.is_out = transport, False

    async def send(self, request):
        if self.is_out:
            raise TransportError("no route to the server")
        return await self.transport.send(request)


async def killed_while_replying(new_store, transport, context, text, **options):
    plug = Plug(transport)
    with contextlib.suppress(TransportError):
        async with new_store(plug).reply("t", context, **options) as reply:
            await reply.write(text)
            await anyio.sleep(1.5)
            plug.is_out = True
    return reply.id
