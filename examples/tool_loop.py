"""A tool-using agent on the OpenAI client, whose workers may die, repeat a job or race.

A worker keeps nothing between steps: it reads the thread, does the one thing that is due, and
saves that. The model here is a script, so the example needs no key.
"""

import contextlib
import itertools
import json
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import anyio
from openai import AsyncOpenAI

from memorylayer_client import (
    ChatMessage,
    HttpTransport,
    StaleHistoryError,
    Store,
    ToolCallPart,
    ToolResultPart,
)
from memorylayer_client.formats import from_openai, to_openai
from memorylayer_client.local import LocalServer

NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}}
TOOLS: Any = [{"type": "function", "function": {"name": "find_order", "parameters": NUMBER}}]


def find_order(number: int) -> dict[str, Any]:
    """A tool may run again after a kill, so one with effects needs an idempotency key."""
    return {"number": number, "status": "shipped"}


async def answer(
    store: Store,
    client: AsyncOpenAI,
    thread_id: str,
    question: ChatMessage,
    tool: Callable[..., Any] = find_order,
) -> str:
    """Return the reply to a question, whose id must be the same on every delivery of the job."""
    is_stored = False
    while True:
        context = await store.load_context(thread_id)
        since = itertools.dropwhile(lambda message: message.id != question.id, context)
        if final := next(filter(is_final, since), None):
            return final.text
        if call := open_call(context):
            new = [ChatMessage.tool(call.id, tool(**call.args))]
        elif not context or context[-1].role in ("system", "assistant"):
            if is_stored:
                raise LookupError(f"{question.id} was answered, and a summary has since covered it")
            new = [question]  # Only now, since an earlier job's turn is finished first.
        else:
            reply = await client.chat.completions.create(
                model="scripted", messages=to_openai(context), tools=TOOLS
            )
            new = from_openai(reply)
        # If another worker has moved the thread on, this step is dropped and the next starts there.
        with contextlib.suppress(StaleHistoryError):
            await store.save_history(thread_id, context + new, exclusive=True)
            is_stored = is_stored or question in new


def is_final(message: ChatMessage) -> bool:
    return message.role == "assistant" and not open_call([message])


def open_call(context: list[ChatMessage]) -> ToolCallPart | None:
    waiting = {}
    for part in (part for message in context for part in message.content):
        if isinstance(part, ToolCallPart):
            waiting[part.id] = part
        elif isinstance(part, ToolResultPart):
            waiting.pop(part.call_id, None)
    return next(iter(waiting.values()), None)


class ScriptedModel(BaseHTTPRequestHandler):
    """Looks up the number in a question, and then reports what the tool said."""

    def do_POST(self) -> None:
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        message: dict[str, Any] = {"role": "assistant"}
        if last["role"] == "tool":
            message["content"] = "Order {number} has {status}.".format(
                **json.loads(last["content"])
            )
        else:
            number = int(last["content"].split()[-1].rstrip("?"))
            function = {"name": "find_order", "arguments": json.dumps({"number": number})}
            message["tool_calls"] = [{"id": "call_0", "type": "function", "function": function}]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextlib.contextmanager
def scripted_endpoint() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as endpoint:
        threading.Thread(target=endpoint.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{endpoint.server_port}"
        finally:
            endpoint.shutdown()


async def main() -> None:
    question = ChatMessage.user("Where is order 1042?", id="job-1")
    with LocalServer() as server, scripted_endpoint() as url:
        async with (
            HttpTransport(server.url) as transport,
            AsyncOpenAI(base_url=url, api_key="unused") as client,
        ):
            store = Store(transport, workspace="helpdesk")
            print("Answer:", await answer(store, client, "ticket-42", question))
            print("Redelivered:", await answer(store, client, "ticket-42", question))
            print("Stored:", *[message.role for message in await store.load_history("ticket-42")])


if __name__ == "__main__":
    anyio.run(main)
