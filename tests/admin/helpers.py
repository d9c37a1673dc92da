import json
from pathlib import Path

import attrs
import pytest

from memorylayer_client import Authority
from memorylayer_client.admin import IncompleteBackupError
from memorylayer_client.admin._import.thread_details import IMPORTED_ID
from tests.support import Via

HERE = Path(__file__).parent


def authority(user):
    return user and Authority(grant_id="grant", subject_id=user)


def known_as(user, transport, *, passes_grants=True):
    """A front door that knows its caller as a user."""

    async def send(request):
        own = request.authority if passes_grants else None
        return await transport.send(attrs.evolve(request, authority=own or authority(user)))

    return Via(send)


def records_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def left_out_by(call):
    """All that a call, which must be incomplete, has left out."""
    with pytest.raises(IncompleteBackupError) as caught:
        await call
    return "\n".join(caught.value.report.left_out)


async def threads_of(store, parent=None):
    """All that an import carries of the threads, in the order of their list."""
    return [
        (
            thread.id if parent is None else None,
            thread.title,
            {name: value for name, value in thread.metadata.items() if name != IMPORTED_ID},
            thread.archived,
            await store.load_history(thread.id, window=None),
            await threads_of(store, thread.id),
        )
        async for thread in store.list_threads(parent_id=parent, include_archived=True)
    ]


async def memories_of(recaller):
    return [
        (hit.content, hit.type, hit.tags, hit.user_id, hit.pinned, hit.metadata.get("source"))
        async for hit in recaller.memories(all_users=True)
    ]
