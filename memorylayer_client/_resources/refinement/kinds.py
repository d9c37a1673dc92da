"""How the four kinds of editable resource differ."""

from collections.abc import Mapping
from typing import Any

import attrs

from ..._core.api import Api
from ..._core.converter import decode
from ..._core.create_mark import without_create_mark
from ..._core.jsonable import jsonable
from ..._core.revisions import Collection, Json
from ..._core.torn_writes import RepairingCollection
from ..specifications import why_unloadable
from .models import Edit, ResourceSnapshot
from .rules import check_numbers, check_schema_version, portable_content


@attrs.frozen(kw_only=True)
class KindRules:
    """The routes of one kind of resource, and the fields of its content with their types.

    `envelope` is the field of a reply that holds the resource. `delete` is a method and what
    follows the resource's path. `has_owner` says that a resource can be one user's.
    """

    route: str
    envelope: str
    required: Mapping[str, type]
    optional: Mapping[str, type]
    key_field: str = "key"
    metadata_field: str = "metadata"
    replace_suffix: str = ""
    delete: tuple[str, str] = ("DELETE", "")
    has_owner: bool = False

    def collection(self, api: Api) -> Collection:
        """Return a workspace's resources of this kind."""
        collection_type = RepairingCollection if self.has_owner else Collection
        return collection_type(api, self.route, self.envelope)

    def body(self, edit: Edit) -> Json:
        """Return an edit's content as a request body, or raise `ValueError`."""
        name = f"the content of {edit.resource_kind} {edit.resource_key!r}"
        content = jsonable(edit.content, "content")
        if not isinstance(content, dict):
            raise ValueError(f"{name} must be a dict for a {edit.action}")
        allowed: dict[str, Any] = {**self.required, **self.optional, "metadata": dict}
        for field, value in content.items():
            if field not in allowed:  # The server would ignore a misspelt field.
                raise ValueError(f"{name} has the unknown field {field!r}; known: {list(allowed)}")
            if value is not None and type(value) is not allowed[field]:
                raise ValueError(f"{name}: {field} must be a {allowed[field].__name__}")
        body = {field: value for field, value in content.items() if value is not None}
        if missing := [field for field in self.required if field not in body]:
            raise ValueError(f"{name} lacks {missing}")
        check_schema_version(f"{name}: schema_version", body.get("schema_version"))
        check_numbers(name, body)
        if edit.resource_kind == "agent_specification" and (reason := why_unloadable(body)):
            raise ValueError(f"{name} would make every load fail: {reason}")
        return portable_content(edit.resource_kind, edit.action, body)

    def snapshot(self, raw: Json) -> ResourceSnapshot:
        metadata = without_create_mark(raw.get(self.metadata_field) or {})
        content = {field: raw.get(field) for field in (*self.required, *self.optional)}
        fields = {
            "resource_id": raw["id"],
            "resource_key": raw.get(self.key_field),
            "etag": raw["etag"],
            "schema_version": raw.get("schema_version", 1),
            # Go undoes a replace by sending the content alone.
            "content": content | {self.metadata_field: metadata},
            "metadata": metadata,
            "deleted": raw.get("deleted_at") is not None,
        }
        return decode(fields, ResourceSnapshot, f"{self.envelope} {raw['id']}")


KINDS = {
    "prompt_note": KindRules(
        route="/v1/prompt-notes",
        envelope="note",
        required={"title": str, "content": str},
        optional={"enabled": bool, "schema_version": int},
    ),
    "agent_specification": KindRules(
        route="/v1/agent-specifications",
        envelope="specification",
        required={"name": str, "description": str, "instructions": str},
        optional={
            "invocation_guidance": str,
            "model": str,
            "max_turns": int,
            "allowed_tools": list,
            "denied_tools": list,
            "skills": list,
            "mcp_servers": list,
            "permission_mode": str,
            "exec_policy_hint": str,
            "background": bool,
            "enabled": bool,
            "schema_version": int,
        },
    ),
    "memory": KindRules(
        route="/v1/memories",
        envelope="memory",
        required={"content": str, "type": str},
        optional={"subtype": str, "tags": list, "pinned": bool, "refinement_metadata": dict},
        key_field="logical_key",
        metadata_field="refinement_metadata",
        replace_suffix="/semantic",
        has_owner=True,
        delete=("POST", "/delete"),
    ),
    "skill": KindRules(
        route="/v1/skills",
        envelope="skill",
        required={"description": str},
        optional={
            "version": str,
            "license": str,
            "compatibility": str,
            "allowed_tools": str,
            "body": str,
            "source_mode": str,
            "enabled": bool,
        },
        key_field="name",
        replace_suffix="/manifest",
        has_owner=True,
        delete=("POST", "/delete"),
    ),
}
