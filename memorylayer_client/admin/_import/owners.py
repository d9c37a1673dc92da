"""Making sure, before anything is restored, that each owner's data will be written as theirs."""

import attrs

from ..._core.identity import has_user
from ..._errors import MemoryLayerError, TransportError
from ..._messages.message import ChatMessage
from .._access import WorkspaceAccess
from .outline import Outline

_PROBE_THREAD = "memorylayer-client-import-probe"
_PROBE = ChatMessage(id=_PROBE_THREAD, role="system")


@attrs.frozen
class Owners:
    """The user that the server takes the caller for, and an access that writes as each owner."""

    caller: str | None
    accesses: dict[str | None, WorkspaceAccess]


async def find_owners(access: WorkspaceAccess, outline: Outline) -> Owners:
    caller = await _user_of(access) if await has_user(access.api) else None
    for place, owner, thread_id in outline.threads:
        if owner is None and caller is not None and (place, caller, thread_id) in outline.threads:
            raise ValueError(
                f"the file has two threads {thread_id!r}, of no user and of the caller, "
                f"{caller!r}, which would become one; import as another caller"
            )
    # A caller who is no user may write all but threads for anyone.
    others = {owner for _, owner, _ in outline.threads} if caller is None else outline.owners
    acting = {owner: access.acting_for(owner) for owner in sorted(filter(None, others - {caller}))}
    for owner, theirs in acting.items():
        await theirs.store.ping()  # It raises if the grant is refused, or the server has no users.
        try:
            acts_for = await _user_of(theirs)
        except TransportError:
            # If a proxy drops the grant, the probe is the caller's, and only it can delete that.
            await access.store_at("workspace").delete_thread(_PROBE_THREAD)
            raise
        if acts_for != owner:
            raise MemoryLayerError(
                f"the server does not act for {owner!r}: a proxy drops the "
                "grant. Their data would go to someone else, so nothing was imported"
            )
    return Owners(caller, {owner: acting.get(owner or "", access) for owner in outline.owners})


async def _user_of(access: WorkspaceAccess) -> str | None:
    """Return the user that the server writes as, which only a thread's record shows."""
    store = access.store_at("workspace")
    try:
        await store.append_messages(_PROBE_THREAD, [_PROBE])
        return (await store.touch_thread(_PROBE_THREAD)).user_id
    finally:
        await store.delete_thread(_PROBE_THREAD)
