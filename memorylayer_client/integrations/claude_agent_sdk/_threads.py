"""Which thread holds which transcript. A stored format.

A session's thread is named after its key. A subagent's is a sub-thread of that, so it stays out of
thread lists and is deleted with its session. The server names those, so metadata has the subpath.
A clear spares sub-threads, so they count only while the session's thread has an anchor message.
"""

import re
from urllib.parse import unquote

from ..._store import Store
from ..._threads.records import Thread

_SUBPATH = "claude_agent_sdk_subpath"


def session_thread_id(project_key: str, session_id: str) -> str:
    return f"claude.{_escaped('project_key', project_key)}.{_escaped('session_id', session_id)}"


async def session_threads(store: Store, project_key: str) -> dict[str, Thread]:
    """Return the project's threads by session id."""
    prefix, found = session_thread_id(project_key, ""), {}
    async for thread in store.list_threads(include_archived=True, max_items=None):
        if thread.id.startswith(prefix):
            session_id = _unescaped(thread.id.removeprefix(prefix))
            if session_thread_id(project_key, session_id) == thread.id:
                found[session_id] = thread
    return found


async def sub_threads(store: Store, parent_id: str) -> dict[str, list[str]]:
    """Return their ids by subpath, oldest first. Only racing first appends make a second one."""
    pager = store.list_threads(parent_id=parent_id, include_archived=True, max_items=None)
    found: dict[str, list[str]] = {}
    for thread in sorted(await pager.collect(), key=lambda one: (one.created_at, one.id)):
        if isinstance(subpath := thread.metadata.get(_SUBPATH), str):
            found.setdefault(_unescaped(subpath), []).append(thread.id)
    return found


async def create_sub_thread(store: Store, parent_id: str, subpath: str) -> str:
    """Return the id of the thread that all writers of this subpath are to use."""
    metadata = {_SUBPATH: _escaped("subpath", subpath)}
    created = await store.create_thread("Subagent", parent_id=parent_id, metadata=metadata)
    return (await sub_threads(store, parent_id)).get(subpath, [created.id])[0]


def _escaped(name: str, text: str) -> str:
    """Spell any text in the characters that name the same thread over every transport."""
    if not isinstance(text, str):
        raise ValueError(f"{name} must be text, not {type(text).__name__}")
    data = text.encode(errors="surrogatepass")
    return re.sub(rb"[^A-Za-z0-9-]", lambda match: b"_%02x" % ord(match[0]), data).decode()


def _unescaped(text: str) -> str:
    try:
        return unquote(text.replace("_", "%"), errors="surrogatepass")
    except UnicodeDecodeError:
        return text  # Another program has chosen the name.
