"""A program for release 0.2, which prints what it left in a server's database and what it read.

That output is `written-by-0.2.json`. To make it again, run this file with 0.2 on `PYTHONPATH`.
"""

import contextlib
import json
import sqlite3
import tempfile
from pathlib import Path

import anyio
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, messages_to_dict
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessagesTypeAdapter

import memorylayer_client as ml
from memorylayer_client import formats
from memorylayer_client.integrations.langchain import MemoryLayerMiddleware
from memorylayer_client.integrations.openai_agents import MemoryLayerSession
from memorylayer_client.integrations.pydantic_ai import MemoryLayerConversationStore
from memorylayer_client.local import LocalServer

WORKSPACE = "written-by-0.2"
USERS = ["alice", "bob"]  # Alice takes the plain row ids, so Bob's rows get ids with an owner.
ARGUMENTS = '{"n":  1.50}'
PROVIDERS = {
    "openai": [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "name": "ann", "content": "Count"},
        {
            "role": "assistant",
            "content": "Wait",
            "tool_calls": [
                {"id": "c1", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}},
                {
                    "id": "c2",
                    "type": "function",
                    "function": {"name": "f", "arguments": '{"n": 2}'},
                },
            ],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "One"},
        {"role": "tool", "tool_call_id": "c2", "content": "Two"},
    ],
    "responses": [
        {"role": "user", "content": "Count"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
        {
            "type": "function_call",
            "id": "fc_1",
            "call_id": "c1",
            "name": "f",
            "arguments": ARGUMENTS,
        },
        {"type": "function_call_output", "call_id": "c1", "output": "One"},
        {
            "type": "message",
            "id": "msg_1",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": "One", "annotations": []}],
        },
    ],
    "anthropic": [
        {
            "role": "user",
            "content": [{"type": "text", "text": "Count", "cache_control": {"type": "ephemeral"}}],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm", "signature": "signed"},
                {"type": "redacted_thinking", "data": "sealed"},
                {"type": "tool_use", "id": "c1", "name": "f", "input": {"n": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "1"}]},
    ],
    "ui_messages": [
        {"id": "u1", "role": "user", "metadata": [1], "parts": [{"type": "text", "text": "Count"}]},
        {
            "id": "u2",
            "role": "assistant",
            "parts": [
                {"type": "step-start"},
                {"type": "reasoning", "text": "Hm", "providerMetadata": {"host": {"id": "r1"}}},
                {
                    "type": "tool-f",
                    "toolCallId": "c1",
                    "state": "output-available",
                    "input": {"n": 1},
                    "output": "One",
                },
                {"type": "step-start"},
                {"type": "text", "text": "One", "state": "done"},
            ],
        },
    ],
}
CONTENT = {
    "memory": {"content": "Ships on Fridays", "type": "semantic"},
    "skill": {"description": "Ships"},
}


def authority(user):
    return user and ml.Authority(grant_id="grant", subject_id=user)


def said(name, text=None):
    return ml.ChatMessage(id=name, role="user", content=text or name)


def creation(kind):
    return ml.Edit(
        action="create",
        resource_kind=kind,
        resource_key="ship",
        reason="Why",
        content=CONTENT[kind],
    )


def find(number: int) -> str:
    """Find an order."""
    return f"Order {number} has shipped"


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def langchain_agent(store, *replies):
    middleware = [MemoryLayerMiddleware(store, "langchain")]
    return create_agent(Scripted(messages=iter(replies)), tools=[find], middleware=middleware)


async def change(store, thread):
    """Leave a, B, d, f and g, by every kind of change."""
    await store.save_history(thread, [said("a"), said("b"), said("c"), said("d")], exclusive=True)
    await store.update_message(thread, said("b", "B?"))
    await store.update_message(thread, said("b", "B"))
    await store.replace_messages(thread, ["d"], [said("e")])
    await store.replace_messages(thread, ["e"], [said("d")])
    await store.replace_messages(thread, ["c"], [])
    history = await store.load_history(thread)
    await store.save_history(thread, [*history, said("f"), said("g")], exclusive=True)


async def write_threads(transport, user):
    class DeletesNothing:
        async def send(self, request):
            if request.method == "DELETE":
                return ml.Response(204, {}, b"")
            return await transport.send(request)

    store = ml.Store(transport, workspace=WORKSPACE, authority=authority(user))
    await change(store, "changed")
    # It leaves the old rows behind, as a process does that is killed after each append.
    await change(
        ml.Store(DeletesNothing(), workspace=WORKSPACE, authority=authority(user)), "untidy"
    )


async def write_providers(store):
    read = {}
    for name, items in PROVIDERS.items():
        await store.save_history(name, getattr(formats, f"from_{name}")(items))
        read[name] = getattr(formats, f"to_{name}")(await store.load_history(name))
    return read


async def write_frameworks(store):
    session = MemoryLayerSession(store, "openai_agents")
    await session.add_items(PROVIDERS["responses"])
    conversations = MemoryLayerConversationStore(store)
    run = await Agent("test", system_prompt="Be brief", tools=[find]).run(
        "Find", conversation_id="pydantic_ai"
    )
    await conversations.save(run)
    loaded = (await conversations.load("pydantic_ai")).messages
    call = AIMessage("", tool_calls=[{"id": "c1", "name": "find", "args": {"number": 7}}])
    state = await langchain_agent(store, call, "Shipped").ainvoke({"messages": "Find"})
    return {
        "openai_agents": await session.get_items(),
        "pydantic_ai": json.loads(ModelMessagesTypeAdapter.dump_json(loaded)),
        "langchain": messages_to_dict(state["messages"]),
    }


async def write_resources(transport, user):
    options = {"workspace": WORKSPACE, "authority": authority(user)}
    editor = ml.RefinementResourceEditor(transport, **options)
    for kind in ["memory"] if user else CONTENT:
        made = await editor.apply(f"create-{kind}-{user}", creation(kind))
        await editor.apply(f"delete-{kind}-{user}", made.reverse("Not needed"))
    recaller = ml.Recaller(transport, **options)
    await recaller.update((await recaller.remember(f"{user} likes tea")).id, f"{user} likes coffee")
    await recaller.forget((await recaller.remember(f"{user} likes milk")).id)


def tables(database):
    """Return the workspace's rows in each table that has any. Bytes are `{"hex": ...}`."""
    found = {}
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.row_factory = sqlite3.Row
        for [name] in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            column = "id" if name == "workspaces" else "workspace_id"
            with contextlib.suppress(sqlite3.OperationalError):  # The table has no such column.
                rows = connection.execute(f"SELECT * FROM {name} WHERE {column} = ?", [WORKSPACE])
                found[name] = [dict(row) for row in rows]
    return {name: rows for name, rows in found.items() if rows}


async def main():
    with tempfile.TemporaryDirectory() as folder:
        with LocalServer(folder, users=True, startup_timeout=300) as server:
            async with ml.HttpTransport(server.url) as transport:
                store = ml.Store(transport, workspace=WORKSPACE)
                for user in USERS:
                    await write_threads(transport, user)
                await store.save_history("summed-up", [said("a"), said("b"), said("c")])
                await store.compact("summed-up", "A and B", through="b")
                read = await write_providers(store) | await write_frameworks(store)
                for user in (None, "alice"):
                    await write_resources(transport, user)
        written = {"read": read, "tables": tables(Path(folder, "memorylayer.db"))}
    print(json.dumps(written, default=lambda data: {"hex": data.hex()}, separators=(",", ":")))


if __name__ == "__main__":
    anyio.run(main)
