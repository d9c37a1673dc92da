"""The records of an export, each of which is one line of JSON. A stored format."""

from typing import Any, ClassVar, Literal, get_args

import attrs

FORMAT, VERSION = "memorylayer-export", 2
# The largest message that a Store takes, with every character escaped, fits.
MAX_LINE = 128 * 1024 * 1024

# Where a thread is kept: in the workspace, among its user's own, or with the checkpoints.
ThreadPlace = Literal["workspace", "own", "checkpoints"]
PLACES: tuple[ThreadPlace, ...] = get_args(ThreadPlace)
ThreadKey = tuple[ThreadPlace, str | None, str]

FILE_FIELDS = "path", "mime_type", "base64"
OBSERVATION_FIELDS = (
    *("observer_id", "generation", "sequence", "tool_host_id", "execution_site", "root_ref"),
    *("capabilities", "vcs", "observed_at", "expires_at", "metadata", "schema_version"),
)


@attrs.frozen(kw_only=True)
class Header:
    kind: ClassVar[str] = "header"
    format: str
    version: int
    workspace: str
    user_id: str | None
    exported_at: str


@attrs.frozen(kw_only=True)
class ThreadRecord:
    """A thread. It comes after its parent, and its messages come right after it."""

    kind: ClassVar[str] = "thread"
    id: str
    place: ThreadPlace
    user_id: str | None
    parent_id: str | None
    title: str | None
    metadata: dict[str, Any]
    archived: bool
    expires_at: str | None
    idle_action: str | None
    kept_from_llm: bool
    created_at: str
    updated_at: str

    @property
    def key(self) -> ThreadKey:
        return self.place, self.user_id, self.id

    @property
    def parent_key(self) -> ThreadKey | None:
        return None if self.parent_id is None else (self.place, self.user_id, self.parent_id)

    @property
    def is_named_by_server(self) -> bool:
        """Whether it needs a new id: the request that sets a parent or an expiry takes none."""
        return self.parent_id is not None or self.expires_at is not None


@attrs.frozen(kw_only=True)
class MessageRecord:
    """A message. It names its thread and owner, so that moving its line gives it to no other."""

    kind: ClassVar[str] = "message"
    thread_id: str
    place: ThreadPlace
    user_id: str | None
    message: dict[str, Any]

    @property
    def thread_key(self) -> ThreadKey:
        return self.place, self.user_id, self.thread_id


@attrs.frozen(kw_only=True)
class MemoryRecord:
    kind: ClassVar[str] = "memory"
    id: str
    user_id: str | None
    content: str
    type: str
    subtype: str | None
    tags: list[str]
    importance: int | float
    pinned: bool
    archived: bool
    metadata: dict[str, Any]
    created_at: str


@attrs.frozen(kw_only=True)
class NamedValue:
    kind: ClassVar[str] = "named_value"
    name: str
    session_id: str | None
    key: str
    value: object


@attrs.frozen(kw_only=True)
class Resource:
    """Something that its author names by a key. `content` has the server's own `FIELDS`."""

    kind: ClassVar[str]
    FIELDS: ClassVar[tuple[str, ...]]
    id: str
    etag: str | None
    user_id: str | None
    key: str
    content: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.kind.replace('_', ' ')} {self.key!r}"


@attrs.frozen(kw_only=True)
class KeyedMemory(Resource):
    kind = "keyed_memory"
    FIELDS = (
        *("content", "type", "subtype", "tags", "pinned", "refinement_metadata"),
        *("importance", "metadata"),
    )


@attrs.frozen(kw_only=True)
class SkillRecord(Resource):
    kind = "skill"
    FIELDS = (
        *("description", "version", "license", "compatibility", "allowed_tools", "body"),
        *("source_mode", "enabled", "metadata"),
    )
    files: list[dict[str, Any]]


@attrs.frozen(kw_only=True)
class NoteRecord(Resource):
    kind = "prompt_note"
    FIELDS = "title", "content", "enabled", "schema_version", "metadata"


@attrs.frozen(kw_only=True)
class SpecificationRecord(Resource):
    kind = "agent_specification"
    FIELDS = (
        *("name", "description", "instructions", "invocation_guidance", "model", "max_turns"),
        *("allowed_tools", "denied_tools", "skills", "mcp_servers", "permission_mode"),
        *("exec_policy_hint", "background", "enabled", "schema_version", "metadata"),
    )


@attrs.frozen(kw_only=True)
class RefinementStep(Resource):
    kind = "refinement_record"
    FIELDS = (
        *("refinement_id", "phase", "trigger", "scope", "summary", "rationale", "expected_outcome"),
        *("evidence", "edits", "outcome", "parent_record_id", "rollback_of_record_id"),
        *("task_ref", "approval_ref", "schema_version", "metadata"),
    )


@attrs.frozen(kw_only=True)
class ViewRecord(Resource):
    kind = "view"
    FIELDS = (
        *("kind", "display_name", "memory_context_id", "capabilities"),
        *("schema_version", "metadata"),
    )
    observations: list[dict[str, Any]]


@attrs.frozen(kw_only=True, repr=False)
class McpServerRecord(Resource):
    """An MCP server. Its repr shows no field, since any of them may hold a secret."""

    kind = "mcp_server"
    FIELDS = (
        *("description", "transport", "command", "args", "env", "url", "headers"),
        *("source_mode", "enabled", "metadata"),
    )

    def __repr__(self) -> str:
        return self.label


@attrs.frozen(kw_only=True)
class Omission:
    """Something that the export left out."""

    kind: ClassVar[str] = "omission"
    reason: str


@attrs.frozen(kw_only=True)
class End:
    """The last record, which counts the others by kind so that a missing line is noticed."""

    kind: ClassVar[str] = "end"
    counts: dict[str, int]


Record = (
    Header | ThreadRecord | MessageRecord | MemoryRecord | NamedValue | Resource | Omission | End
)
KINDS: dict[str, type[Record]] = {
    one.kind: one
    for one in (
        *(Header, ThreadRecord, MessageRecord, MemoryRecord, NamedValue, KeyedMemory, SkillRecord),
        *(NoteRecord, SpecificationRecord, RefinementStep, ViewRecord, McpServerRecord),
        *(Omission, End),
    )
}


def is_counted(record: Record) -> bool:
    return not isinstance(record, Header | Omission | End)
