"""The same agent code on local files and on the server. Only the configuration differs."""

import tempfile

import anyio

from memorylayer_client.keyvalue import KeyValueMemory, SessionNote, open_memories
from memorylayer_client.local import LocalServer


async def work(memory: KeyValueMemory) -> None:
    await memory.set("user/editor", {"name": "vim", "tabs": False})
    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(memory.update, "runs", lambda runs: runs + 1, 0)

    note = SessionNote(memory, "session-1")
    await note.open("# Progress\n")
    await note.update(lambda text: text + "- Found the bug\n")

    print(f"{(await memory.describe()).type}: {await memory.get('runs')} runs")
    print("  search:", await memory.search("vim"))
    print("  note:  ", repr(await note.read()))


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with LocalServer() as server:
            laptop = {"type": "file", "config": {"folder": folder}}
            production = {"type": "memorylayer", "config": {"url": server.url, "workspace": "demo"}}
            for definition in (laptop, production):
                async with open_memories({"state": definition}) as memories:
                    await work(memories["state"])


if __name__ == "__main__":
    anyio.run(main)
