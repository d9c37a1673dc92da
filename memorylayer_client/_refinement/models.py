"""Refinements: changes to notes, memories, skills and subagents, and their audit trail."""

from datetime import datetime
from typing import Any, Literal

import attrs

from .._core.converter import as_tuple

Action = Literal["create", "replace", "delete", "restore"]
ResourceKind = Literal["prompt_note", "memory", "agent_specification", "skill"]
Phase = Literal["proposal", "decision", "application", "rollback"]
Scope = Literal["session", "workspace", "user", "tenant", "global"]
Outcome = Literal[
    "proposed",
    "approved",
    "rejected",
    "applied",
    "partially_applied",
    "failed",
    "rolled_back",
    "no_op",
]
EvidenceKind = Literal[
    "message", "tool_result", "resource_revision", "evaluation", "user_instruction", "other"
]


@attrs.frozen(kw_only=True)
class Evidence:
    """Something that shows why a refinement is needed."""

    kind: EvidenceKind
    reference: str
    description: str
    content_hash: str | None = None


@attrs.frozen(kw_only=True)
class ExternalReference:
    """A task or an approval in another system."""

    system: str
    id: str
    attempt_id: str | None = None


@attrs.frozen(kw_only=True)
class ResourceSnapshot:
    """A resource at one revision. `content` holds the fields that a replace sets."""

    resource_key: str
    resource_id: str | None = None
    etag: str | None = None
    schema_version: int | None = None
    content: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    deleted: bool = False


@attrs.frozen(kw_only=True)
class Edit:
    """One change to one resource.

    A create and a replace need `content`. All but a create need `resource_id` and `expected_etag`.
    The fields from `applied` on say how it went, for a record of the application.
    """

    action: Action
    resource_kind: ResourceKind
    resource_key: str
    reason: str
    content: dict[str, Any] | None = None
    resource_id: str | None = None
    expected_etag: str | None = None
    applied: bool | None = None
    error: str | None = None
    before: ResourceSnapshot | None = None
    after: ResourceSnapshot | None = None
    before_etag: str | None = None
    after_etag: str | None = None


@attrs.frozen(kw_only=True)
class Mutation:
    """What applying an edit did. `edit` is that edit with its result filled in.

    `replayed` means that the operation had been carried out already, perhaps by an attempt whose
    reply was lost. The snapshots are still those of that time.
    """

    edit: Edit
    before: ResourceSnapshot | None
    after: ResourceSnapshot
    replayed: bool

    def reverse(self, reason: str) -> Edit:
        """Return the edit that undoes this one, unless the resource has changed again."""
        action: Action = "restore" if self.after.deleted else "delete"
        content = None
        if self.edit.action == "replace" and self.before is not None:
            action = "replace"
            content = {**(self.before.content or {}), "metadata": self.before.metadata or {}}
            if (self.before.schema_version or 1) != 1:
                content["schema_version"] = self.before.schema_version
        return Edit(
            action=action,
            resource_kind=self.edit.resource_kind,
            resource_key=self.after.resource_key,
            resource_id=self.after.resource_id,
            expected_etag=self.after.etag,
            content=content,
            reason=reason,
        )


@attrs.frozen(kw_only=True)
class Refinement:
    """One step in a refinement's life, to be recorded.

    `key` is unique to the step, and `refinement_id` is shared by all its steps.
    """

    key: str
    refinement_id: str
    phase: Phase
    outcome: Outcome
    trigger: str
    summary: str
    rationale: str
    expected_outcome: str
    evidence: tuple[Evidence, ...] = attrs.field(converter=as_tuple)
    edits: tuple[Edit, ...] = attrs.field(default=(), converter=as_tuple)
    scope: Scope = "workspace"
    parent_record_id: str | None = None
    rollback_of_record_id: str | None = None
    task_ref: ExternalReference | None = None
    approval_ref: ExternalReference | None = None
    metadata: dict[str, Any] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class RefinementRecord(Refinement):
    """A step as the server stored it. It never changes."""

    id: str
    workspace_id: str
    etag: str
    schema_version: int
    created_by: str | None
    created_at: datetime


@attrs.frozen
class AppendResult:
    """The stored record. `replayed` means that this operation had stored it already."""

    record: RefinementRecord
    replayed: bool
