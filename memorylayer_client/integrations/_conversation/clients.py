"""What an adapter may need beside the client that it is given, on that client's connection."""

from ..._core.api import Client as Client
from ..._core.identity import has_user
from ..._core.workspaces import companion
from ..._store import Store
from ...keyvalue import RemoteMemory
from ...keyvalue._base import MAX_VALUE_BYTES as MAX_VALUE_BYTES


async def acts_for_a_user(client: Client) -> bool:
    """Whether the server sees a user behind the client, whom perhaps only a proxy knows."""
    return await has_user(client._api)


def kept_from_the_llm(store: Store) -> Store:
    """Return a copy whose text is not distilled, unless the Store was told that it may be.

    A framework with users of its own keeps them all in threads that have no owner.
    """
    clone = store.using()
    clone._extract_memories = bool(store._extract_memories)
    return clone


def checkpoint_store(store: Store) -> Store:
    """Return a copy for threads that no list of conversations shows. Erasure and backups do."""
    clone = store.using()
    clone._ownership, clone._extract_memories = "workspace", False
    return clone.using(workspace=companion(store._api.workspace, "checkpoints"))


def named_memory(store: Store, name: str) -> RemoteMemory:
    """Return values that all of the workspace's users share."""
    api = store._api
    return RemoteMemory(
        api.transport, workspace=api.workspace, name=name, authority=api.authority, retry=api.retry
    )
