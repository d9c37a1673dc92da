"""Further clients that an adapter needs, on the connection of the one that it was given."""

from ..._core.api import Client as Client
from ..._core.identity import has_user
from ..._core.workspaces import companion
from ..._store import Store, home_of, with_options
from ...keyvalue import RemoteMemory
from ...keyvalue._base import MAX_VALUE_BYTES as MAX_VALUE_BYTES


async def acts_for_a_user(client: Client) -> bool:
    """Whether the server sees a user behind the client, whom perhaps only a proxy knows."""
    return await has_user(client._api)


def undistilled(store: Store) -> Store:
    """Return a copy whose text is not distilled, unless the Store was told that it may be.

    A framework with users of its own keeps them all in threads that have no owner.
    """
    return with_options(store, extract_memories=bool(home_of(store).extract_memories))


def checkpoint_store(store: Store) -> Store:
    """Return a copy for `<workspace>.checkpoints`, whose threads are in no list of conversations.

    Erasure and backups include that workspace.
    """
    workspace = companion(home_of(store).given_api.workspace, "checkpoints")
    hidden = with_options(store, ownership="workspace", extract_memories=False)
    return hidden.using(workspace=workspace)


def named_memory(store: Store, name: str) -> RemoteMemory:
    """Return values that all of the workspace's users share."""
    api = home_of(store).given_api
    return RemoteMemory(
        api.transport, workspace=api.workspace, name=name, authority=api.authority, retry=api.retry
    )
