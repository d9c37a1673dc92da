"""The content parts of the messaging spec, version 1.

They are plain classes with their defaults on the class, so that the codec can make a parsed JSON
object into a part without copying it.
"""

import functools
from typing import Any, ClassVar, Literal, get_args

import attrs

from .._core.converter import as_tuple

_Progress = Literal["pending", "running", "completed", "failed", "cancelled"]


@attrs.frozen(slots=False, repr=False)
class OpenModel:
    """A spec object. `extra` holds the keys that this version does not know."""

    extra: dict[str, Any] = attrs.field(factory=dict, kw_only=True)

    def __repr__(self) -> str:
        # Most fields are usually unset, and would drown the rest.
        values = attrs.asdict(self, recurse=False)
        texts = {name: repr(value) for name, value in values.items()}
        shown = [f"{name}={text}" for name, text in texts.items() if text not in ("None", "{}")]
        return f"{type(self).__name__}({', '.join(shown)})"


def put_defaults_on_class(*kinds: Any) -> None:
    """Let instances do without the fields that have a default. attrs takes those off the class."""
    for kind in kinds:
        for field in attrs.fields(kind):
            default = field.default
            if make := getattr(default, "factory", None):
                default = functools.cached_property(lambda _, make=make: make())  # type: ignore[misc]
                default.__set_name__(kind, field.name)
            if default is not attrs.NOTHING:
                setattr(kind, field.name, default)


@attrs.frozen(slots=False, repr=False)
class TextPart(OpenModel):
    """Text for people to read."""

    type: ClassVar[Literal["text"]] = "text"
    text: str = ""
    annotations: tuple[dict[str, Any], ...] | None = attrs.field(
        default=None, kw_only=True, converter=attrs.converters.optional(as_tuple)
    )


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ImagePart(OpenModel):
    """An image, by reference or as a data URI."""

    type: ClassVar[Literal["image"]] = "image"
    mime: str | None = None
    vfs_ref: str | None = None
    uri: str | None = None
    data_uri: str | None = None
    alt_text: str | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class FilePart(OpenModel):
    """Any other attachment, by reference."""

    type: ClassVar[Literal["file"]] = "file"
    vfs_ref: str | None = None
    uri: str | None = None
    mime: str | None = None
    file_name: str | None = None
    size_bytes: int | None = None
    purpose: Literal["attachment", "document", "generated"] | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ToolCallPart(OpenModel):
    """A request to run a tool."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    id: str
    name: str
    args: dict[str, Any] = attrs.field(factory=dict)
    status: _Progress = "pending"
    started_at: str | None = None
    finished_at: str | None = None
    meta: dict[str, Any] | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ToolFailure(OpenModel):
    """Why a tool failed."""

    type: str | None = None
    message: str = ""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ToolResultPart(OpenModel):
    """The answer to the tool call whose id is `call_id`."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str
    name: str | None = None
    output: Any = None
    output_text: str | None = None
    is_error: bool = False
    error: ToolFailure | None = None
    meta: dict[str, Any] | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class CitationPart(OpenModel):
    """A source for some of the text."""

    type: ClassVar[Literal["citation"]] = "citation"
    id: str | None = None
    source: str | None = None
    title: str | None = None
    snippet: str | None = None
    span: tuple[int, int] | None = None
    meta: dict[str, Any] | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class DynamicPart(OpenModel):
    """A widget that frontends who know its `kind` can draw."""

    type: ClassVar[Literal["dynamic"]] = "dynamic"
    kind: str
    payload: Any = None
    interactive: bool = False


@attrs.frozen(slots=False, repr=False)
class ReasoningPart(OpenModel):
    """A model's thinking."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str = ""
    redacted: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen(slots=False, repr=False, kw_only=True)
class SubagentPart(OpenModel):
    """A pointer to the thread in which a subagent did its work."""

    type: ClassVar[Literal["subagent"]] = "subagent"
    id: str
    name: str
    thread_id: str
    input: Any = None
    status: _Progress = "pending"
    summary: str | None = None
    started_at: str | None = None
    finished_at: str | None = None
    meta: dict[str, Any] | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ControlPart(OpenModel):
    """A signal between processes, such as `cancel` or `approve`."""

    type: ClassVar[Literal["control"]] = "control"
    kind: str
    task_id: str | None = None
    request_id: str | None = None
    scope: str | None = None
    payload: Any = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class FeedbackPart(OpenModel):
    """A user's rating of another message."""

    type: ClassVar[Literal["feedback"]] = "feedback"
    sentiment: int
    text: str | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class TodoItem(OpenModel):
    """One line of a checklist."""

    id: str | None = None
    content: str = ""
    status: Literal["pending", "in_progress", "completed", "cancelled"] = "pending"
    active_form: str | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class TodoPart(OpenModel):
    """An agent's checklist."""

    type: ClassVar[Literal["todo"]] = "todo"
    id: str | None = None
    title: str | None = None
    items: tuple[TodoItem, ...] = attrs.field(default=(), converter=as_tuple)
    meta: dict[str, Any] | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ApprovalRequestPart(OpenModel):
    """A request for a person's permission to run a tool."""

    type: ClassVar[Literal["approval_request"]] = "approval_request"
    id: str
    tool: str
    summary: str | None = None
    args: Any = None
    options: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    status: Literal["pending", "approved", "denied", "expired"] = "pending"
    reason: str | None = None
    meta: dict[str, Any] | None = None


@attrs.frozen(slots=False, repr=False)
class UnknownPart(OpenModel):
    """A part of any other type, with all its keys in `extra`."""

    type: str


Part = (
    TextPart
    | ImagePart
    | FilePart
    | ToolCallPart
    | ToolResultPart
    | CitationPart
    | DynamicPart
    | ReasoningPart
    | SubagentPart
    | ControlPart
    | FeedbackPart
    | TodoPart
    | ApprovalRequestPart
    | UnknownPart
)

put_defaults_on_class(*get_args(Part), ToolFailure, TodoItem)
