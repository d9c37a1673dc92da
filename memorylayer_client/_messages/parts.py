"""The content parts of the messaging spec, version 1."""

from typing import Any, ClassVar, Literal, NoReturn, get_args

import attrs

from .._core.converter import as_tuple

_Progress = Literal["pending", "running", "completed", "failed", "cancelled"]


class _NoKeys(dict[str, Any]):
    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise TypeError("messages and parts are frozen; set `extra` with attrs.evolve")

    __setitem__ = __ior__ = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


# An empty dict that stays so. With it, a text or an empty address can be shared by its holders.
NO_KEYS = _NoKeys()


@attrs.frozen(slots=False, repr=False)
class OpenModel:
    """An object of the spec, which is open to keys that it does not list."""

    extra: dict[str, Any] = attrs.field(default=NO_KEYS, kw_only=True)
    """The keys that this version does not know, which are written back as they came.

    An empty one is read-only, so add a key with `attrs.evolve`.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from an earlier release can lack fields, which then take their defaults.
        given = {name: state[name] for name in attrs.fields_dict(type(self)) if name in state}
        vars(self).update(vars(type(self)(**given)) | state)

    def __repr__(self) -> str:
        # Most fields are usually unset, and would drown the rest.
        values = attrs.asdict(self, recurse=False, filter=lambda field, _: bool(field.repr))
        texts = {name: repr(value) for name, value in values.items()}
        shown = [f"{name}={text}" for name, text in texts.items() if text not in ("None", "{}")]
        return f"{type(self).__name__}({', '.join(shown)})"


@attrs.frozen(slots=False, repr=False)
class TextPart(OpenModel):
    """Text for people to read."""

    type: ClassVar[Literal["text"]] = "text"
    """The part's type as it is stored."""
    text: str = ""
    """The text itself."""
    annotations: tuple[dict[str, Any], ...] | None = attrs.field(
        default=None, kw_only=True, converter=attrs.converters.optional(as_tuple)
    )
    """Notes on spans of the text, such as a provider's citations."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ImagePart(OpenModel):
    """An image, by reference or as a data URI."""

    type: ClassVar[Literal["image"]] = "image"
    """The part's type as it is stored."""
    mime: str | None = None
    """Its media type, such as `image/png`."""
    vfs_ref: str | None = None
    """Its path in the platform's virtual file system."""
    uri: str | None = None
    """Where it can be fetched."""
    data_uri: str | None = None
    """The image itself, as a `data:` URI."""
    alt_text: str | None = None
    """What it shows, in words."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class FilePart(OpenModel):
    """Any other attachment, by reference."""

    type: ClassVar[Literal["file"]] = "file"
    """The part's type as it is stored."""
    vfs_ref: str | None = None
    """Its path in the platform's virtual file system."""
    uri: str | None = None
    """Where it can be fetched, or the file itself as a `data:` URI."""
    mime: str | None = None
    """Its media type, such as `application/pdf`."""
    file_name: str | None = None
    """The name to show and to save it under."""
    size_bytes: int | None = None
    """Its size."""
    purpose: Literal["attachment", "document", "generated"] | None = None
    """Why it is in the conversation."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ToolCallPart(OpenModel):
    """A request to run a tool."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    """The part's type as it is stored."""
    id: str
    """What its result names as `call_id`."""
    name: str
    """The tool to run."""
    args: dict[str, Any] = attrs.field(factory=dict)
    """The tool's arguments."""
    status: _Progress = "pending"
    """How far it had got when the message was written."""
    started_at: str | None = None
    """When it began, in ISO 8601."""
    finished_at: str | None = None
    """When it ended, in ISO 8601."""
    meta: dict[str, Any] | None = None
    """Anything else that its writer keeps about it."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ToolFailure(OpenModel):
    """Why a tool failed."""

    type: str | None = None
    """The kind of failure, such as an exception's name."""
    message: str = ""
    """What went wrong, in words."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ToolResultPart(OpenModel):
    """The answer to the tool call whose id is `call_id`."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    """The part's type as it is stored."""
    call_id: str
    """The `id` of the call that it answers."""
    name: str | None = None
    """The tool that ran."""
    output: Any = None
    """What the tool returned, as any JSON value."""
    output_text: str | None = None
    """The output as text. A model is given it if `output` is None."""
    is_error: bool = False
    """Whether the tool failed."""
    error: ToolFailure | None = None
    """Why it failed."""
    meta: dict[str, Any] | None = None
    """Anything else that its writer keeps about it."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class CitationPart(OpenModel):
    """A source for some of the text."""

    type: ClassVar[Literal["citation"]] = "citation"
    """The part's type as it is stored."""
    id: str | None = None
    """What the text calls this source."""
    source: str | None = None
    """Its URL or other address."""
    title: str | None = None
    """Its title."""
    snippet: str | None = None
    """The passage that is cited."""
    span: tuple[int, int] | None = None
    """The start and end of the text that it supports."""
    meta: dict[str, Any] | None = None
    """Anything else that its writer keeps about it."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class DynamicPart(OpenModel):
    """A widget that frontends who know its `kind` can draw."""

    type: ClassVar[Literal["dynamic"]] = "dynamic"
    """The part's type as it is stored."""
    kind: str
    """Which widget it is."""
    payload: Any = None
    """The widget's data, as any JSON value."""
    interactive: bool = False
    """Whether a person can act on it."""


@attrs.frozen(slots=False, repr=False)
class ReasoningPart(OpenModel):
    """A model's thinking."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    """The part's type as it is stored."""
    text: str = ""
    """The thinking, or the provider's summary of it."""
    redacted: bool = attrs.field(default=False, kw_only=True)
    """Whether the provider withheld the text."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class SubagentPart(OpenModel):
    """A pointer to the thread in which a subagent did its work."""

    type: ClassVar[Literal["subagent"]] = "subagent"
    """The part's type as it is stored."""
    id: str
    """Identifies this run of the subagent."""
    name: str
    """The subagent's name."""
    thread_id: str
    """The thread that holds its messages."""
    input: Any = None
    """What it was asked, as any JSON value."""
    status: _Progress = "pending"
    """How far it had got when the message was written."""
    summary: str | None = None
    """What it found, in short."""
    started_at: str | None = None
    """When it began, in ISO 8601."""
    finished_at: str | None = None
    """When it ended, in ISO 8601."""
    meta: dict[str, Any] | None = None
    """Anything else that its writer keeps about it."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ControlPart(OpenModel):
    """A signal between processes, such as `cancel` or `approve`."""

    type: ClassVar[Literal["control"]] = "control"
    """The part's type as it is stored."""
    kind: str
    """Which signal it is."""
    task_id: str | None = None
    """The task that a `cancel` stops."""
    request_id: str | None = None
    """The approval request that an `approve` or a `deny` answers."""
    scope: str | None = None
    """How long an approval holds: `once`, `session` or `always`."""
    payload: Any = None
    """Whatever else this kind of signal needs, as any JSON value."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class FeedbackPart(OpenModel):
    """A user's rating of another message."""

    type: ClassVar[Literal["feedback"]] = "feedback"
    """The part's type as it is stored."""
    sentiment: int
    """By convention 1 for good, -1 for bad, and 0 to withdraw a rating."""
    text: str | None = None
    """The user's reason."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class TodoItem(OpenModel):
    """One line of a checklist."""

    id: str | None = None
    """Identifies the line across versions of the list."""
    content: str = ""
    """What is to be done."""
    status: Literal["pending", "in_progress", "completed", "cancelled"] = "pending"
    """How far it has got."""
    active_form: str | None = None
    """What to show while it is in progress."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class TodoPart(OpenModel):
    """An agent's checklist."""

    type: ClassVar[Literal["todo"]] = "todo"
    """The part's type as it is stored."""
    id: str | None = None
    """Identifies the list. The latest part with this id is its current state."""
    title: str | None = None
    """Its heading."""
    items: tuple[TodoItem, ...] = attrs.field(default=(), converter=as_tuple)
    """All of its lines."""
    meta: dict[str, Any] | None = None
    """Anything else that its writer keeps about it."""


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ApprovalRequestPart(OpenModel):
    """A request for a person's permission to run a tool."""

    type: ClassVar[Literal["approval_request"]] = "approval_request"
    """The part's type as it is stored."""
    id: str
    """What the answering `ControlPart` names as `request_id`."""
    tool: str
    """The tool that is to run."""
    summary: str | None = None
    """What it would do, in words."""
    args: Any = None
    """The arguments that it would run with."""
    options: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    """The scopes that may be granted: `once`, `session` or `always`."""
    status: Literal["pending", "approved", "denied", "expired"] = "pending"
    """What has been decided."""
    reason: str | None = None
    """Why it was asked for or so decided."""
    meta: dict[str, Any] | None = None
    """Anything else that its writer keeps about it."""


@attrs.frozen(slots=False, repr=False)
class UnknownPart(OpenModel):
    """A part of any other type, with all its keys in `extra`."""

    type: str
    """The part's type as it is stored."""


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
"""Any part of a message. Tell them apart with `isinstance` or `match`."""

PART_TYPES = {kind.type: kind for kind in get_args(Part) if kind is not UnknownPart}
