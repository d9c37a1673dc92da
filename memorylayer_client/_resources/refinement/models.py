"""Refinements: changes to notes, memories, skills and subagents, and their audit trail."""

from datetime import datetime
from typing import Any, Literal

import attrs

from ..._core.converter import as_tuple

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
    """What sort of thing it is."""
    reference: str
    """Where to find it, such as a message's id."""
    description: str
    """What it shows."""
    content_hash: str | None = None
    """A digest of it, to tell later whether it has changed."""


@attrs.frozen(kw_only=True)
class ExternalReference:
    """A task or an approval in another system."""

    system: str
    """The other system's name."""
    id: str
    """The task's or the approval's id there."""
    attempt_id: str | None = None
    """Which run of it is meant."""


@attrs.frozen(kw_only=True)
class ResourceSnapshot:
    """A resource at one revision. `content` holds the fields that a replace sets."""

    resource_key: str
    """The key, or a skill's name."""
    resource_id: str | None = None
    """The server's id."""
    etag: str | None = None
    """Names this revision."""
    schema_version: int | None = None
    """The version of the resource's form."""
    content: dict[str, Any] | None = None
    """All that a replace needs to bring this revision back, metadata included."""
    metadata: dict[str, Any] | None = None
    """The metadata on its own."""
    deleted: bool = False
    """Whether the resource was deleted at this revision."""


@attrs.frozen(kw_only=True)
class Edit:
    """One change to one resource.

    A create and a replace need `content`. All but a create need `resource_id` and `expected_etag`.
    The fields from `applied` on say how it went, for a record of the application.

    A replace sets the whole resource, so a field that `content` leaves out returns to its default.
    A deleted resource keeps its key, and comes back by a restore. Every kind takes `metadata`.

    | Kind | `content` needs | It may also have |
    |---|---|---|
    | `prompt_note` | `title`, `content` | `enabled`, `schema_version` |
    | `memory` | `content`, `type` | `subtype`, `tags`, `pinned` |
    | `agent_specification` | `name`, `description`, `instructions` | See below |
    | `skill` | `description` | See below |

    A specification may have the fields of `AgentSpecification` from `invocation_guidance` to
    `background`, and `enabled` and `schema_version`. A skill may have `body`, `version`, `license`,
    `compatibility`, `allowed_tools` as one string, `source_mode`, and in a replace `enabled`.

    A memory's `metadata` is stored as its `refinement_metadata`, which is also accepted as the
    field's name. If a create has both, `metadata` is the memory's own, which a recall shows.
    """

    action: Action
    """What to do."""
    resource_kind: ResourceKind
    """What to do it to."""
    resource_key: str
    """The key, or a skill's name: ASCII letters, digits, '.', '_', '/' and '-'."""
    reason: str
    """Why, for the audit trail."""
    content: dict[str, Any] | None = None
    """The resource's whole content."""
    resource_id: str | None = None
    """The server's id for the resource."""
    expected_etag: str | None = None
    """The revision that the edit was made for."""
    applied: bool | None = None
    """Whether it was carried out, or None before any attempt."""
    error: str | None = None
    """Why it was not."""
    before: ResourceSnapshot | None = None
    """The resource as the edit found it."""
    after: ResourceSnapshot | None = None
    """The resource as the edit left it."""
    before_etag: str | None = None
    """The ETag of `before`."""
    after_etag: str | None = None
    """The ETag of `after`."""


@attrs.frozen(kw_only=True)
class Mutation:
    """What applying an edit did. `edit` is that edit with its result filled in.

    `replayed` means that the operation had been carried out already, perhaps by an attempt whose
    reply was lost. The snapshots are still those of that time.
    """

    edit: Edit
    """The edit with its result, ready for a record."""
    before: ResourceSnapshot | None
    """The resource as the edit found it, or None for a create."""
    after: ResourceSnapshot
    """The resource as the edit left it."""
    replayed: bool
    """Whether an earlier call did the work."""

    def reverse(self, reason: str) -> Edit:
        """Return the edit that undoes this one, unless the resource has changed again.

        For an edit from a record, first make a `Mutation` of it and its `before` and `after`.
        """
        action: Action = "restore" if self.after.deleted else "delete"
        content = None
        if self.edit.action == "replace" and self.before is not None:
            action = "replace"
            content = dict(self.before.content or {})
            # Release 0.1 recorded the metadata and the schema version beside the content.
            if content.keys().isdisjoint(("metadata", "refinement_metadata")):
                content["metadata"] = self.before.metadata or {}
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

    | Phase | Outcomes |
    |---|---|
    | `proposal` | `proposed`, `no_op` |
    | `decision` | `approved`, `rejected` |
    | `application` | `applied`, `partially_applied`, `failed`, `no_op` |
    | `rollback` | `rolled_back`, `partially_applied`, `failed`, `no_op` |
    """

    key: str
    """Unique in the workspace, with the same characters as a resource's key."""
    refinement_id: str
    """Ties the steps of one refinement together."""
    phase: Phase
    """Which step this is."""
    outcome: Outcome
    """How the step ended. Each phase has its own outcomes."""
    trigger: str
    """What set it off, in a few words."""
    summary: str
    """What changes."""
    rationale: str
    """Why."""
    expected_outcome: str
    """What should be better afterwards."""
    evidence: tuple[Evidence, ...] = attrs.field(converter=as_tuple)
    """What shows the need. At least one piece."""
    edits: tuple[Edit, ...] = attrs.field(default=(), converter=as_tuple)
    """The changes. At least one, unless the outcome is `no_op`."""
    scope: Scope = "workspace"
    """How far the change reaches."""
    parent_record_id: str | None = None
    """The record of the step before."""
    rollback_of_record_id: str | None = None
    """The record of the application that is being undone. A rollback needs it."""
    task_ref: ExternalReference | None = None
    """The task that did this step."""
    approval_ref: ExternalReference | None = None
    """The approval that allowed it."""
    metadata: dict[str, Any] = attrs.field(factory=dict)
    """Whatever the writer attaches."""


@attrs.frozen(kw_only=True)
class RefinementRecord(Refinement):
    """A step as the server stored it. It never changes."""

    id: str
    """The server's id, for `get` and for later steps to refer to."""
    workspace_id: str
    """Where it is kept."""
    etag: str
    """The server's digest of it."""
    schema_version: int
    """2 if it has a restore, and otherwise usually 1."""
    created_by: str | None
    """Who stored it, if the server knows."""
    created_at: datetime
    """When it was stored."""


@attrs.frozen
class AppendResult:
    """The stored record. `replayed` means that this operation had stored it already."""

    record: RefinementRecord
    """The step as the server holds it."""
    replayed: bool
    """Whether an earlier call stored it."""
