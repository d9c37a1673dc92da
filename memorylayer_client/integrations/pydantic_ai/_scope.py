"""A conversation's scope, copied to its thread's metadata to outlast a clear. A stored format."""

import contextlib
import json

from pydantic_ai.conversation_store import ConversationRecord

from ..._errors import NotFoundError
from ..._store import Store
from ..._threads.records import Thread

# Its value is JSON text, which no database alters.
_KEY = "pydantic_ai_scope"


def record_when_cleared(thread: Thread | None) -> ConversationRecord | None:
    """Return the empty conversation that a clear leaves, if the thread has a scope."""
    if thread is None or _KEY not in thread.metadata:
        return None
    return ConversationRecord(
        conversation_id=thread.id,
        head_id=None,
        scope=json.loads(thread.metadata[_KEY]),
        revision=f"cleared-{thread.created_at.isoformat()}",
        updated_at=thread.updated_at,
    )


async def keep_scope(store: Store, thread_id: str, scope: str) -> None:
    """Put the scope in the thread's metadata, also if someone has replaced that since."""
    thread, text = await store.get_thread(thread_id), json.dumps(scope)
    if thread and thread.metadata.get(_KEY) != text:
        with contextlib.suppress(NotFoundError):
            await store.update_thread(thread_id, metadata={**thread.metadata, _KEY: text})
