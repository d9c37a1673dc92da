"""Restoring refinement records, views, named values and MCP servers."""

import contextlib
from collections.abc import Mapping
from typing import Any

import attrs

from ..._core.api import Api
from ..._core.ids import digest
from ..._core.replies import ignore
from ..._core.retry import is_transient
from ..._core.revisions import Collection, Json
from ..._core.rollbacks import RolledBackError, until_kept
from ..._errors import NotFoundError
from ..._resources.views import routes
from .. import _collections
from .._access import WorkspaceAccess
from .._records import McpServerRecord, NamedValue, RefinementStep, ViewRecord
from .._report import Tally
from .owners import Owners

# The fields of a refinement record, of its edits and of their snapshots that hold an id or ETag.
_REFERENCES = {
    *("parent_record_id", "rollback_of_record_id", "resource_id"),
    *("etag", "expected_etag", "before_etag", "after_etag"),
}
_NESTED = {"edits", "before", "after"}
_CHANGED = "has been changed since, and stays so"


@attrs.define
class RefinementRestorer:
    """Restores records with the ids and ETags in `new_ids`, and adds their own new ids to it."""

    api: Api
    tally: Tally
    new_ids: dict[str, str]
    _existing: dict[str, Json] | None = None

    async def restore(self, record: RefinementStep) -> None:
        records = _collections.refinement_records(self.api)
        if self._existing is None:
            self._existing = {raw["key"]: raw for raw in await _collections.all_heads(records)}
        if (head := self._existing.get(record.key)) is None:
            body = _with_new_ids(record.content, self.new_ids) | {"key": record.key}
            head = (await records.create(body, key=f"import-{digest(body)}")).resource
            self.tally.counts[record.kind] += 1
        elif any(
            head[name] != record.content[name] for name in ("refinement_id", "phase", "summary")
        ):
            self.tally.leave_out(record.user_id, f"another record has the key of {record.label}")
            return
        self.new_ids[record.id] = head["id"]


def _with_new_ids(value: Any, new_ids: Mapping[str, str]) -> Any:
    if isinstance(value, list):
        return [_with_new_ids(item, new_ids) for item in value]
    if not isinstance(value, dict):
        return value
    nested = {name: _with_new_ids(value[name], new_ids) for name in _NESTED & value.keys()}
    named = {
        name: new_ids.get(str(value[name]), value[name]) for name in _REFERENCES & value.keys()
    }
    return value | nested | named


async def restore_view(api: Api, tally: Tally, record: ViewRecord) -> None:
    views, name, content = routes.views(api), record.key, record.content
    head = await views.find(name)
    if head is None:
        await views.create(content | {"view_id": name}, key=f"import-{digest(name, content)}")
    elif head["deleted_at"]:
        await _revive(views, name, head, content)
    elif any(head[field] != value for field, value in content.items()):
        tally.leave_out(None, f"{record.label} {_CHANGED}")
    tally.counts[record.kind] += head is None or head["deleted_at"] is not None
    for observation in record.observations:
        await _restore_observation(routes.observations(api, name), observation)


async def _revive(views: Collection, name: str, head: Json, content: Json) -> None:
    head = (await views.change("POST", name, "/restore", etag=head["etag"])).resource
    if any(head[field] != value for field, value in content.items()):
        await views.change("PUT", name, etag=head["etag"], body=content)


async def _restore_observation(observations: Collection, observation: Json) -> None:
    """Restore a missing observation. An existing one may differ, since observers renew them."""
    body = dict(observation)
    name = body.pop("observer_id")
    history: tuple[Json, ...] = ()
    with contextlib.suppress(NotFoundError):
        # Unlike a GET, the history also shows a deleted one.
        history = (await observations.revisions(name, page_size=1).page()).items
    if not history:
        await observations.change("PUT", name, etag=None, body=body)
    elif history[0]["deleted_at"]:
        await observations.change("POST", name, "/restore", etag=history[0]["etag"])


async def restore_named_value(access: WorkspaceAccess, tally: Tally, record: NamedValue) -> None:
    memory = access.named_memory(record.name, record.session_id)
    if await memory.create(record.key, record.value):
        tally.counts[record.kind] += 1
    elif await memory.get(record.key) != record.value:
        session = f" in session {record.session_id!r}" * (record.session_id is not None)
        tally.leave_out(None, f"value {record.key!r} of memory {record.name!r}{session} {_CHANGED}")


async def restore_mcp_server(owners: Owners, tally: Tally, record: McpServerRecord) -> None:
    api = owners.accesses[record.user_id].api
    body = record.content | {"name": record.key, "user_id": record.user_id}
    request = api.request("POST", _collections.MCP_SERVERS, body=body)

    async def find() -> Json | None:
        listed = await _collections.list_mcp_servers(api, secrets=True, name=record.key)
        theirs = record.user_id, record.user_id or owners.caller
        return next((raw for raw in listed if raw["user_id"] in theirs), None)

    async def attempt() -> None:
        # The route has no idempotency key, so each attempt looks first.
        if await find() is None:
            await api.without_retries(request, ignore)
            if await find() is None:
                raise RolledBackError(request)

    if (head := await find()) is None:
        await until_kept(api, f"POST {request.path}", attempt, is_transient)
        tally.counts[record.kind] += 1
    elif any(head[field] != value for field, value in record.content.items()):
        tally.leave_out(record.user_id, f"{record.label} {_CHANGED}")
