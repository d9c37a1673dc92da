"""`export_workspace`, which decides whose data is wanted and writes each kind of it in turn."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import get_args

import attrs

from ..._core.api import Api
from ..._core.identity import USER_HOME, calling_user, has_user
from ..._core.retry import retrying
from ..._core.workspaces import CompanionKind, companion, workspace_exists
from ..._errors import AuthenticationError, NotFoundError, PermissionDeniedError
from ..._store import Store, home_of
from ..._transport.protocol import Authority
from .._access import WorkspaceAccess
from .._files import File, writing
from .._records import FORMAT, VERSION, End, Header, Omission, Record, ThreadPlace
from .._report import BackupReport, Tally, names
from . import memories, resources
from .scope import ExportScope
from .threads import write_threads
from .unsupported import name_unsupported
from .writer import Writer

_Exporter = Callable[[ExportScope], AsyncIterator[Record]]


async def export_workspace(
    store: Store,
    file: File,
    *,
    grants: Mapping[str, Authority] | None = None,
    grant_id: str | None = None,
    shared: bool | None = None,
    secrets: bool = False,
    progress: Callable[[str], object] | None = None,
) -> BackupReport:
    """Write the Store's workspace to a path or an open file, as JSON Lines.

    The file has threads with their messages, checkpoints, memories, named memory, skills, prompt
    notes, specifications, refinement records and views. If the Store has a user, the file has only
    that user's data and that of the users in `grants`. It never has revisions, links between
    memories, or the workspace's own settings. What is written during the export may or may not be
    in it.

    If the workspace holds anything else, such as documents or what the caller may not read, the
    call finishes the file and raises `IncompleteBackupError`. After any other error a path keeps
    its old content. Only its owner can read a new file. A missing workspace raises `NotFoundError`.

    Args:
        store: The workspace to export, and the user if only one is wanted.
        file: A path, or an open file of text or bytes.
        grants: An authority for each user, since only its owner can read a thread. Threads kept
            with `ownership="user"` are exported for these users and for any with data here.
        grant_id: One grant that covers every user, in place of `grants`.
        shared: Whether one user's export also has what belongs to no user, apart from threads.
        secrets: Whether to write the MCP servers, whose keys are then in plain text.
        progress: A function that is called with the kind of each record.
    """
    caller = WorkspaceAccess(store, grants or {}, grant_id)
    await store.ping()
    await require_workspace(store)
    user = await calling_user(caller.api)
    scope = await _scope(caller, user, shared)
    tally, workspace = Tally(progress or (lambda _kind: None)), caller.api.workspace
    with writing(file) as write_text:
        writer, now = Writer(write_text, tally), datetime.now(UTC).isoformat()
        writer.write(
            Header(
                format=FORMAT, version=VERSION, workspace=workspace, user_id=user, exported_at=now
            )
        )
        await _write_contents(writer, scope, secrets)
        if user is not None and shared is None and caller.api.authority is None:
            await _name_what_is_shared(writer, scope, user)
        if not tally.counts and not tally.left_out:
            whose = f" of user {user!r}" * (user is not None)
            writer.omit(
                None, f"found nothing{whose} in workspace {workspace!r}; check the spelling"
            )
        writer.write(End(counts=dict(tally.counts)))
    if user is not None and shared:
        tally.notes.append(
            f"the server lists no one else's threads to a user. The export has the threads of "
            f"{names(list(scope.users))}, and none that have no owner"
        )
    return tally.conclude("the export is written, but it is incomplete")


async def require_workspace(store: Store) -> None:
    """Raise `NotFoundError` for a misspelt workspace, which the server would list as empty."""
    api = home_of(store).given_api
    companions = [companion(api.workspace, kind) for kind in get_args(CompanionKind)]
    for name in dict.fromkeys([api.workspace, *companions, home_of(store).api.workspace]):
        if await _may_exist(attrs.evolve(api, workspace=name)):
            return
    detail = f"workspace {api.workspace!r} does not exist; check the spelling"
    raise NotFoundError(None, detail, "GET", f"/v1/workspaces/{api.workspace}")


async def _may_exist(api: Api) -> bool:
    try:
        return await retrying(api.retry, "looking for a workspace", lambda: workspace_exists(api))
    except PermissionDeniedError:
        return True


async def _scope(caller: WorkspaceAccess, user: str | None, shared: bool | None) -> ExportScope:
    if user is None:
        if shared is False:
            raise ValueError("shared=False is for one user's export, and this caller is no user")
        return ExportScope(caller, {None: caller}, shared=True)
    others: dict[str | None, WorkspaceAccess] = {
        name: caller.acting_for(name) for name in caller.grants
    }
    return ExportScope(caller, others | {user: caller}, bool(shared))


def _exporters(secrets: bool) -> dict[str, _Exporter]:
    """Return the exporters in order. A kind follows the kinds whose ids it may refer to."""
    return {
        "skills": resources.skills,
        "prompt notes and agent specifications": resources.notes_and_specifications,
        "memories": memories.memories,
        "refinement records": resources.refinement_records,
        "views": resources.views,
        "named values": memories.named_values,
        "MCP servers": partial(resources.mcp_servers, secrets=secrets),
    }


async def _write_contents(writer: Writer, scope: ExportScope, secrets: bool) -> None:
    is_home = scope.caller.api.workspace == USER_HOME
    places: dict[ThreadPlace, str] = {"workspace": "threads", "checkpoints": "checkpoints"}
    for user, access in scope.users.items():
        for place, label in {} if is_home else places.items():
            with writer.if_allowed(label, user):
                await write_threads(writer, access, place, user)
    for label, source in (_exporters(secrets) | {"other things": name_unsupported}).items():
        with writer.if_allowed(label):
            async for record in source(scope):
                if isinstance(record, Omission):
                    writer.omit(None, record.reason)
                else:
                    writer.write(record)
    for user, access in (await _with_own_threads(scope, writer.owners)).items():
        with writer.if_allowed("own threads", user):
            if await _server_sees_user(access):
                await write_threads(writer, access, "own", user)


async def _with_own_threads(
    scope: ExportScope, owners: set[str]
) -> Mapping[str | None, WorkspaceAccess]:
    """Return the users whose `ownership="user"` threads are wanted. No route lists who has any."""
    if not scope.is_everyone:
        return scope.users
    caller = scope.caller
    known = filter(caller.has_grant_for, sorted(owners | caller.grants.keys()))
    return {user: caller.acting_for(user) for user in known}


async def _server_sees_user(access: WorkspaceAccess) -> bool:
    """Return False on a server without users, where a memory may still name one."""
    try:
        return await has_user(access.api)
    except AuthenticationError:
        await access.store.using(authority=None).ping()  # It raises if the key is what is wrong.
        return False


async def _name_what_is_shared(writer: Writer, scope: ExportScope, user: str) -> None:
    """Report the shared data that a caller misses because a proxy takes it for a user."""
    only_shared = attrs.evolve(scope, users={user: scope.caller}, shared=True)
    found = set()
    for label, source in _exporters(secrets=True).items():
        with contextlib.suppress(PermissionDeniedError):
            async for record in source(only_shared):
                if getattr(record, "user_id", None) is None:
                    found.add(label)
    if found:
        writer.omit(
            None,
            f"the server takes this caller for the user {user!r}, so what has no owner is left "
            f"out: {', '.join(sorted(found))}. Pass shared=True or --shared to write it too, or "
            "shared=False or --no-shared to say that it is not wanted",
        )
