"""The append-only log of refinements.

The server shows every record to every caller. One that quotes a user's own memory or skill is
marked with that user, and this client shows it to them alone.
"""

import contextlib
from collections.abc import Callable, Iterable

import attrs

from ..._core.api import Api, Client
from ..._core.converter import decode
from ..._core.identity import calling_user
from ..._core.ids import text_list
from ..._core.paging import DEFAULT_MAX_ITEMS, Page, Pager
from ..._core.revisions import Collection, Json, idempotency_key
from ..._errors import ConflictError
from ..._memory.requests import stored_user
from ..readers import reading_user
from .kinds import KINDS
from .models import AppendResult, Outcome, Phase, Refinement, RefinementRecord, ResourceKind, Scope
from .rules import check_choice, portable_content, record_body

_MAX_FILTER_TEXT = 200
_OWNER = "memorylayer_client_user"


def _records(api: Api) -> Collection:
    return Collection(api, "/v1/refinement-records", "record", shows_deleted=False)


def _record(raw: Json) -> RefinementRecord:
    record = decode(raw, RefinementRecord, f"refinement record {raw.get('id')}")
    metadata = {name: value for name, value in record.metadata.items() if name != _OWNER}
    return attrs.evolve(record, metadata=metadata)


def _owner(raw: Json) -> object:
    return (raw.get("metadata") or {}).get(_OWNER)


async def _is_visible(api: Api, raw: Json) -> bool:
    return _owner(raw) is None or _owner(raw) == await reading_user(api)


async def _with_owner(api: Api, body: Json) -> Json:
    """Return a record's body, marked with the calling user if it is about what is theirs."""
    owned = [edit for edit in body["edits"] if KINDS[edit["resource_kind"]].has_owner]
    if body["scope"] != "user" and not owned:
        return body
    if (user_id := stored_user(await calling_user(api))) is None:
        return body
    if body["scope"] != "user" and all([await _is_shared(api, edit) for edit in owned]):
        return body
    return body | {"metadata": body["metadata"] | {_OWNER: user_id}}


async def _is_shared(api: Api, edit: Json) -> bool:
    kind, resource_id = KINDS[edit["resource_kind"]], edit["resource_id"]
    head = (
        await Collection(api, kind.route, kind.envelope).find(resource_id) if resource_id else None
    )
    return head is not None and head["user_id"] is None


async def private_records(api: Api, user_id: str) -> list[str]:
    """Return the ids of the records that are marked as this user's."""
    records = _records(api).listing(dict, lambda raw: raw["id"], {})
    return [raw["id"] async for raw in records if _owner(raw) == user_id]


def _any_of(name: str, values: Iterable[str], choices: object) -> str | None:
    chosen = {check_choice(name, value, choices) for value in text_list(name, values)}
    return ",".join(sorted(chosen)) or None


def _text(name: str, value: str | None) -> str | None:
    if value is not None and len(value.strip()) > _MAX_FILTER_TEXT:
        raise ValueError(f"{name} is longer than {_MAX_FILTER_TEXT} characters")
    return (value or "").strip() or None


def _each_edit(body: Json, change: Callable[[Json], Json]) -> Json:
    return body | {"edits": [edit | change(edit) for edit in body["edits"]]}


def _portable(edit: Json) -> Json:
    content = edit["content"]
    return {"content": content and portable_content(edit["resource_kind"], edit["action"], content)}


def _old_snapshots(edit: Json) -> Json:
    """Version 0.1 left these fields out of a snapshot's content."""
    left_out = ("metadata", "refinement_metadata", "schema_version")
    return {
        side: snapshot | {"content": {k: v for k, v in content.items() if k not in left_out}}
        for side in ("before", "after")
        if (snapshot := edit[side]) and (content := snapshot["content"])
    }


def _old_reversal(edit: Json) -> Json:
    """Version 0.1 worded the content from `Mutation.reverse` this way."""
    content = {
        "metadata" if field == "refinement_metadata" else field: value
        for field, value in (edit["content"] or {}).items()
        if (field, value) != ("schema_version", 1)
    }
    return {"content": content or edit["content"]}


def _earlier_forms(body: Json, sent: Json) -> list[Json]:
    forms = [sent]
    old = _each_edit(body, _old_snapshots)
    for form in (_each_edit(body, _portable), body, old, _each_edit(old, _old_reversal)):
        if form not in forms:
            forms.append(form)
    return forms[1:]


class RefinementRecordStore(Client):
    """Records what was proposed, decided, applied and rolled back. It applies nothing itself."""

    async def append(self, operation_id: str, refinement: Refinement) -> AppendResult:
        """Store a record once, however often it is given with this `operation_id`.

        A taken key, or an operation id that was used for another record, raises `ConflictError`.
        """
        records, key = _records(self._api), idempotency_key(operation_id)
        body = record_body(refinement)
        sent = await _with_owner(self._api, _each_edit(body, _portable))
        try:
            written = await records.create(sent, key=key)
        except ConflictError as conflict:
            # Only the very same request is replayed, and 0.1, 0.2 or Go may have sent it otherwise.
            for earlier in _earlier_forms(body, sent):
                with contextlib.suppress(ConflictError):
                    written = await records.create(earlier, key=key)
                    break
            else:
                raise conflict
        return AppendResult(_record(written.resource), written.replayed)

    async def get(self, record_id: str) -> RefinementRecord | None:
        """Return a record, or None if this workspace has none with that id for the caller."""
        raw = await _records(self._api).find(record_id)
        return _record(raw) if raw and await _is_visible(self._api, raw) else None

    def query(
        self,
        *,
        phases: Iterable[Phase] = (),
        outcomes: Iterable[Outcome] = (),
        scopes: Iterable[Scope] = (),
        resource_kinds: Iterable[ResourceKind] = (),
        refinement_id: str | None = None,
        search: str | None = None,
        page_size: int = 100,
        max_items: int | None = DEFAULT_MAX_ITEMS,
    ) -> Pager[RefinementRecord]:
        """Return a pager of the records that pass every filter, newest first.

        The values of one filter are alternatives. `search` looks for a substring of the ids and
        the descriptive text, ignoring case.
        """
        query = {
            "phase": _any_of("phases", phases, Phase),
            "outcome": _any_of("outcomes", outcomes, Outcome),
            "scope": _any_of("scopes", scopes, Scope),
            "resource_kind": _any_of("resource_kinds", resource_kinds, ResourceKind),
            "refinement_id": _text("refinement_id", refinement_id),
            "search": _text("search", search),
        }
        api = self._api
        everyones = _records(api).listing(dict, lambda raw: raw["id"], query, page_size=page_size)

        async def fetch(token: str | None) -> Page[RefinementRecord]:
            page = await everyones.page(token)
            visible = [_record(raw) for raw in page.items if await _is_visible(api, raw)]
            return Page(tuple(visible), page.next_token)

        label = f"records of workspace {api.workspace}"
        return Pager(fetch, key=lambda record: record.id, label=label, max_items=max_items)
