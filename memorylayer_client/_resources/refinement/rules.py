"""The rules that a record is checked against before it is sent. Reading applies none of them.

They are the server's rules and the Go package's stricter ones. One record that Go refuses fails
every page of Go's that holds it, and a record can never be deleted.
"""

import json
import sys
from typing import Any, get_args

import attrs

from ..._core.converter import structure, unstructure
from ..._core.jsonable import MAX_INT64, dump, jsonable
from ..._core.revisions import RESOURCE_KEY, Json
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


def check_schema_version(name: str, version: int | None) -> None:
    # The server puts it in an integer column, and rolls back when it does not fit.
    if version is not None and not 1 <= version <= MAX_INT64:
        raise ValueError(f"{name} must be from 1 to {MAX_INT64}")


def check_numbers(name: str, body: Json) -> None:
    """Refuse a number that Go cannot read. Go decodes the numbers of free-form JSON as floats."""

    def check(digits: str) -> None:
        if abs(int(digits)) > sys.float_info.max:
            raise ValueError(f"{name} has a number too large for a float; give it as text")

    json.loads(dump(body), parse_int=check)


def portable_content(kind: str, action: str, content: Json) -> Json:
    """Return an edit's content in a form that means the same to Go as it does here."""
    content = dict(content)
    if kind == "memory" and "metadata" in content:
        # Only a create can set the memory's own `metadata`, by giving both fields.
        if action != "create" or "refinement_metadata" not in content:
            content["refinement_metadata"] = content.pop("metadata")
    elif kind == "skill" and action == "replace" and content.get("enabled") is None:
        content["enabled"] = True  # Go would disable the skill.
    return content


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
    fewest_edits = 0 if body["outcome"] == "no_op" else 1
    if not fewest_edits <= len(body["edits"]) <= _MAX_ENTRIES:
        raise ValueError(f"a record needs 1 to {_MAX_ENTRIES} edits, or none if it is a no_op")
    if phase == "rollback" and not (body["rollback_of_record_id"] or "").strip():
        raise ValueError("a rollback needs rollback_of_record_id")
    for index, evidence in enumerate(body["evidence"]):
        check_choice(f"evidence[{index}].kind", evidence["kind"], EvidenceKind)
        _check_texts(f"evidence[{index}].", evidence, reference=2048, description=4096)
    for index, edit in enumerate(body["edits"]):
        check_choice(f"edits[{index}].action", edit["action"], Action)
        check_choice(f"edits[{index}].resource_kind", edit["resource_kind"], ResourceKind)
        check_key(f"edits[{index}].resource_key", edit["resource_key"])
        _check_texts(f"edits[{index}].", edit, reason=4096)
        for side in ("before", "after"):
            version = (edit[side] or {}).get("schema_version")
            check_schema_version(f"edits[{index}].{side}.schema_version", version)
    for name in ("task_ref", "approval_ref"):
        if body[name] is not None:
            _check_texts(f"{name}.", body[name], system=100, id=500)
    check_numbers("the refinement", body)
    restores = any(edit["action"] == "restore" for edit in body["edits"])
    return body | {"schema_version": 2 if restores else 1}
