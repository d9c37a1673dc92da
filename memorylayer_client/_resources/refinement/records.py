"""The append-only log of refinements.

The server shows every record to every caller. So a record about a user's own memory or skill names
that user in its metadata, and this client shows the record to that user alone.
"""

import contextlib
from collections.abc import Iterable

import attrs

from ..._core.api import Api, Client
from ..._core.converter import decode
from ..._core.ids import text_list
from ..._core.paging import DEFAULT_MAX_ITEMS, Page, Pager
from ..._core.revisions import Collection, Json, idempotency_key
from ..._errors import ConflictError
from ..ownership import reading_user, writing_user
from .kinds import KINDS
from .models import AppendResult, Outcome, Phase, Refinement, RefinementRecord, ResourceKind, Scope
from .rules import check_choice, record_body
from .wordings import current_wording, earlier_wordings

_MAX_FILTER_TEXT = 200
_OWNER_KEY = "memorylayer_client_user"


def _records(api: Api) -> Collection:
    return Collection(api, "/v1/refinement-records", "record", shows_deleted=False)


def _record(raw: Json) -> RefinementRecord:
    record = decode(raw, RefinementRecord, f"refinement record {raw.get('id')}")
    metadata = {name: value for name, value in record.metadata.items() if name != _OWNER_KEY}
    return attrs.evolve(record, metadata=metadata)


def owner_of(raw: Json) -> object:
    """Return the user who alone may see a record, or None if everyone may."""
    return (raw.get("metadata") or {}).get(_OWNER_KEY)


async def _is_visible(api: Api, raw: Json) -> bool:
    return owner_of(raw) is None or owner_of(raw) == await reading_user(api)


async def _with_owner(api: Api, body: Json) -> Json:
    """Return a record's body, with the calling user as its owner if it is about their own data."""
    owned = [edit for edit in body["edits"] if KINDS[edit["resource_kind"]].has_owner]
    if body["scope"] != "user" and not owned:
        return body
    if (user_id := await writing_user(api)) is None:
        return body
    if body["scope"] != "user" and all([await _is_shared(api, edit) for edit in owned]):
        return body
    return body | {"metadata": body["metadata"] | {_OWNER_KEY: user_id}}


async def _is_shared(api: Api, edit: Json) -> bool:
    kind, resource_id = KINDS[edit["resource_kind"]], edit["resource_id"]
    head = (
        await Collection(api, kind.route, kind.envelope).find(resource_id) if resource_id else None
    )
    return head is not None and head["user_id"] is None


async def private_records(api: Api, user_id: str) -> list[str]:
    """Return the ids of the records that this user owns."""
    records = _records(api).listing(dict, lambda raw: raw["id"], {})
    return [raw["id"] async for raw in records if owner_of(raw) == user_id]


def _choice_filter(name: str, values: Iterable[str], choices: object) -> str | None:
    chosen = {check_choice(name, value, choices) for value in text_list(name, values)}
    return ",".join(sorted(chosen)) or None


def _text_filter(name: str, value: str | None) -> str | None:
    if value is not None and len(value.strip()) > _MAX_FILTER_TEXT:
        raise ValueError(f"{name} is longer than {_MAX_FILTER_TEXT} characters")
    return (value or "").strip() or None


class RefinementRecordStore(Client):
    """Records what was proposed, decided, applied and rolled back. It applies nothing itself.

    A record that a user appends is shown to that user alone if its `scope` is "user", or if it has
    an edit of a memory or a skill that is not shared. Every other record belongs to the workspace.
    """

    async def append(self, operation_id: str, refinement: Refinement) -> AppendResult:
        """Store a record once, however often it is given with this `operation_id`.

        A taken key, or an operation id that was used for another record, raises `ConflictError`.
        A record that the server or the Go package would refuse raises `ValueError`.
        """
        records, key = _records(self._api), idempotency_key(operation_id)
        body = record_body(refinement)
        sent = await _with_owner(self._api, current_wording(body))
        try:
            written = await records.create(sent, key=key)
        except ConflictError as conflict:
            for earlier in earlier_wordings(body, sent):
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
        the descriptive text, ignoring case. The server examines 1,000 records for each request, so
        a page can be empty and still have a `next_token`.
        """
        query = {
            "phase": _choice_filter("phases", phases, Phase),
            "outcome": _choice_filter("outcomes", outcomes, Outcome),
            "scope": _choice_filter("scopes", scopes, Scope),
            "resource_kind": _choice_filter("resource_kinds", resource_kinds, ResourceKind),
            "refinement_id": _text_filter("refinement_id", refinement_id),
            "search": _text_filter("search", search),
        }
        api = self._api
        everyones = _records(api).listing(dict, lambda raw: raw["id"], query, page_size=page_size)

        async def fetch(token: str | None) -> Page[RefinementRecord]:
            page = await everyones.page(token)
            visible = [_record(raw) for raw in page.items if await _is_visible(api, raw)]
            return Page(tuple(visible), page.next_token)

        label = f"records of workspace {api.workspace}"
        return Pager(fetch, key=lambda record: record.id, label=label, max_items=max_items)
