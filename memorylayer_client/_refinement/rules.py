"""The server's rules for a record, checked before it is sent. Reading applies none of them."""

from typing import Any, get_args

import attrs

from .._core.converter import structure, unstructure
from .._core.jsonable import jsonable
from .._core.revisions import RESOURCE_KEY, Json
from .models import Action, EvidenceKind, Phase, Refinement, ResourceKind, Scope

_OUTCOMES = {
    "proposal": ("proposed", "no_op"),
    "decision": ("approved", "rejected"),
    "application": ("applied", "partially_applied", "failed", "no_op"),
    "rollback": ("rolled_back", "partially_applied", "failed", "no_op"),
}
_MAX_ENTRIES = 256


def check_choice(name: str, value: str, choices: Any) -> str:
    allowed = choices if isinstance(choices, tuple) else get_args(choices)
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, not {value!r:.60}")
    return value


def check_key(name: str, key: str) -> None:
    if not isinstance(key, str) or not RESOURCE_KEY.fullmatch(key):
        raise ValueError(
            f"{name} {key!r:.80} must be 1 to 200 ASCII letters, digits, '.', '_', '/' or '-', "
            "and start with a letter or digit"
        )


def _check_texts(place: str, fields: Json, **limits: int) -> None:
    for name, limit in limits.items():
        if not fields[name].strip() or len(fields[name]) > limit:
            raise ValueError(f"{place}{name} must be 1 to {limit} characters, and not blank")


def record_body(refinement: Refinement) -> Json:
    """Return the request body for a refinement, or raise `ValueError` naming the field."""
    if not isinstance(refinement, Refinement):
        raise ValueError(f"expected a Refinement, got {type(refinement).__name__}")
    given = jsonable(attrs.asdict(refinement), "refinement")
    body = unstructure(structure(given, Refinement))
    check_key("key", body["key"])
    check_choice("scope", body["scope"], Scope)
    phase = check_choice("phase", body["phase"], Phase)
    check_choice(f"the outcome of a {phase}", body["outcome"], _OUTCOMES[phase])
    _check_texts(
        "",
        body,
        refinement_id=200,
        trigger=200,
        summary=4096,
        rationale=16384,
        expected_outcome=4096,
    )
    if not 1 <= len(body["evidence"]) <= _MAX_ENTRIES:
        raise ValueError(f"a record needs 1 to {_MAX_ENTRIES} pieces of evidence")
    if not (body["outcome"] != "no_op") <= len(body["edits"]) <= _MAX_ENTRIES:
        raise ValueError(f"a record needs 1 to {_MAX_ENTRIES} edits, or none if it is a no_op")
    if phase == "rollback" and not body["rollback_of_record_id"]:
        raise ValueError("a rollback needs rollback_of_record_id")
    for at, evidence in enumerate(body["evidence"]):
        check_choice(f"evidence[{at}].kind", evidence["kind"], EvidenceKind)
        _check_texts(f"evidence[{at}].", evidence, reference=2048, description=4096)
    for at, edit in enumerate(body["edits"]):
        check_choice(f"edits[{at}].action", edit["action"], Action)
        check_choice(f"edits[{at}].resource_kind", edit["resource_kind"], ResourceKind)
        _check_texts(f"edits[{at}].", edit, resource_key=200, reason=4096)
    restores = any(edit["action"] == "restore" for edit in body["edits"])
    return body | {"schema_version": 2 if restores else 1}
