"""The append-only log of refinements."""

from collections.abc import Iterable

from .._core.api import Api, Client
from .._core.converter import decode
from .._core.ids import text_list
from .._core.paging import DEFAULT_MAX_ITEMS, Pager
from .._core.revisions import Collection, Json, idempotency_key
from .models import AppendResult, Outcome, Phase, Refinement, RefinementRecord, ResourceKind, Scope
from .rules import check_choice, record_body

_MAX_FILTER_TEXT = 200


def _records(api: Api) -> Collection:
    return Collection(api, "/v1/refinement-records", "record", shows_deleted=False)


def _record(raw: Json) -> RefinementRecord:
    return decode(raw, RefinementRecord, f"refinement record {raw.get('id')}")


def _any_of(name: str, values: Iterable[str], choices: object) -> str | None:
    chosen = {check_choice(name, value, choices) for value in text_list(name, values)}
    return ",".join(sorted(chosen)) or None


def _text(name: str, value: str | None) -> str | None:
    if value is not None and len(value.strip()) > _MAX_FILTER_TEXT:
        raise ValueError(f"{name} is longer than {_MAX_FILTER_TEXT} characters")
    return (value or "").strip() or None


class RefinementRecordStore(Client):
    """Records what was proposed, decided, applied and rolled back. It applies nothing itself."""

    async def append(self, operation_id: str, refinement: Refinement) -> AppendResult:
        """Store a record once, however often it is given with this `operation_id`.

        A taken key, or an operation id that was used for another record, raises `ConflictError`.
        """
        records = _records(self._api)
        written = await records.create(record_body(refinement), key=idempotency_key(operation_id))
        return AppendResult(_record(written.resource), written.replayed)

    async def get(self, record_id: str) -> RefinementRecord | None:
        """Return a record, or None if this workspace has none with that id."""
        raw = await _records(self._api).find(record_id)
        return None if raw is None else _record(raw)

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
        return _records(self._api).listing(
            _record, lambda record: record.id, query, page_size=page_size, max_items=max_items
        )
