"""The chat message of the messaging spec, version 1."""

import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Self

import attrs

from .._core.jsonable import jsonable
from .decoding import decode
from .encoding import encode
from .parts import OpenModel, Part, TextPart, ToolResultPart

REVISION_PREFIX = "mlv1_"

_FORMATS = (
    "for a provider's or a UI's message, use from_openai, from_responses, from_anthropic or "
    "from_ui_messages in memorylayer_client.formats"
)


@attrs.frozen(slots=False, repr=False, kw_only=True)
class MessageAddress(OpenModel):
    """Where a message came from. It is stored as given and does not route anything."""

    tenant_id: str | None = None
    """The sender's tenant."""
    workspace_id: str | None = None
    """The workspace that it was sent from."""
    user_id: str | None = None
    """The user that it is from or for."""
    thread_id: str | None = None
    """The thread that it was sent to."""
    app_id: str | None = None
    """The application that sent it."""
    agent_id: str | None = None
    """The agent that it is from or for."""
    task_id: str | None = None
    """The task that it belongs to."""
    request_id: str | None = None
    """The request that it belongs to."""
    ownership: str | None = None
    """Whose the thread is: `user` or `workspace`."""
    telemetry: dict[str, Any] | None = None
    """Tracing context."""


NO_ADDRESS = MessageAddress()


@attrs.frozen(slots=False, repr=False, kw_only=True)
class MessageRef(OpenModel):
    """The messages that a message answers, edits or was spawned by."""

    parent_id: str | None = None
    """The message that it follows from, in the same thread."""
    in_reply_to: str | None = None
    """The message that it answers."""
    edits_id: str | None = None
    """The message that it is a new version of."""
    parent_thread_id: str | None = None
    """In a subagent's thread, the thread that started it."""
    parent_message_id: str | None = None
    """The message in that thread that started it."""


def _as_parts(content: str | Iterable[str | Part]) -> tuple[Part, ...]:
    items = [content] if isinstance(content, str) else content
    return tuple([TextPart(item) if isinstance(item, str) else item for item in items])


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ChatMessage(OpenModel):
    """One message. Its `id` is its identity within a thread.

    Treat the dicts inside it as frozen too, and make changes with `attrs.evolve`.

    A load returns JSON values exactly as they were saved, with NUL and the order of keys, on both
    editions of the server. A date, time, UUID or decimal comes back as its string, a tuple as a
    list, an enum member as its value, an integer key as a string, and a lone surrogate as U+FFFD.
    Any other value, such as bytes, a set or NaN, makes the save raise `ValueError`.

    The spec reserves two keys of `meta`. A load leaves out `app_workspace` if it only repeats
    `addr.workspace_id`, and `scitrera` if it is empty. A row that was not written through the spec,
    such as the official SDK's, loads with the row's id and time as its own.
    """

    id: str
    """Unique within its thread. Saving it again stores no second copy."""
    role: str
    """Who speaks: `user`, `assistant`, `system` or `tool`. Other writers may use others."""
    content: tuple[Part, ...] = attrs.field(default=(), converter=_as_parts)
    """Its parts, in order. A string given here becomes a `TextPart`."""
    created_at: str | None = None
    """The writer's time, in ISO 8601. It has no effect on the order."""
    addr: MessageAddress = NO_ADDRESS
    """Where it came from."""
    meta: dict[str, Any] = attrs.field(factory=dict)
    """The caller's own JSON."""
    ref: MessageRef | None = None
    """The other messages that it refers to."""
    schema_version: str = "1.0"
    """The version of the spec that it was written in."""
    revision: str | None = attrs.field(default=None, eq=False, repr=False)
    """Opaque text from which a save tells what has changed since the message was loaded or saved.

    A load sets it, and a save sets it on the objects that you pass. It survives `attrs.evolve`,
    `to_dict` and the UI format. It is not stored, takes no part in equality, and means nothing in
    another thread.
    """

    @classmethod
    def user(
        cls, *content: str | Part, id: str | None = None, meta: Mapping[str, Any] | None = None
    ) -> Self:
        """Return a user's message, stamped with the time and, unless given, a new id."""
        return cls._mint("user", content, id, meta)

    @classmethod
    def assistant(
        cls, *content: str | Part, id: str | None = None, meta: Mapping[str, Any] | None = None
    ) -> Self:
        """Return an assistant's message, such as text followed by tool calls."""
        return cls._mint("assistant", content, id, meta)

    @classmethod
    def system(
        cls, *content: str | Part, id: str | None = None, meta: Mapping[str, Any] | None = None
    ) -> Self:
        """Return a system message."""
        return cls._mint("system", content, id, meta)

    @classmethod
    def tool(
        cls,
        call_id: str,
        output: Any,
        *,
        name: str | None = None,
        is_error: bool = False,
        id: str | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> Self:
        """Return a message that holds the result of one tool call."""
        result = ToolResultPart(call_id=call_id, name=name, output=output, is_error=is_error)
        return cls._mint("tool", [result], id, meta)

    @classmethod
    def _mint(
        cls,
        role: str,
        content: Iterable[str | Part],
        id: str | None,
        meta: Mapping[str, Any] | None,
    ) -> Self:
        return cls(
            id=f"msg_{os.urandom(16).hex()}" if id is None else id,
            role=role,
            content=content,
            created_at=datetime.now(UTC).isoformat(),
            meta=dict(meta or {}),
        )

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Return the message for the spec's JSON, or raise `ValueError` naming the field.

        A model provider's or a UI's message is for `memorylayer_client.formats`.
        """
        if not isinstance(data, Mapping):
            raise ValueError(f"a message must be a mapping, not {type(data).__name__}; {_FORMATS}")
        if _is_another_format(data):
            raise ValueError(f"this is not a message of the messaging spec; {_FORMATS}")
        try:
            fields = jsonable(data, "data")
            is_ours = str(fields.get("revision")).startswith(REVISION_PREFIX)
            revision = fields.pop("revision") if is_ours else None
            message = decode(fields, cls)
        except ValueError as error:
            if "id" in data and "role" in data and not isinstance(data.get("content"), str):
                raise
            raise ValueError(f"{error}; {_FORMATS}") from None
        return attrs.evolve(message, revision=revision) if revision else message

    def to_dict(self) -> dict[str, Any]:
        """Return the spec's JSON, without the fields that are None, and with any `revision`."""
        try:
            data = encode(self)
        except ValueError as error:
            raise ValueError(f"message {self.id!r:.80}: {error}") from None
        if self.revision is not None:
            data.setdefault("revision", self.revision)  # `extra` may have another writer's key.
        return data

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))


def _is_another_format(data: Mapping[str, Any]) -> bool:
    """Whether it has a provider's marks. With an id it would decode, but its parts would not."""
    if "schema_version" in data:
        return False
    is_ui_message = "parts" in data and "content" not in data
    is_reply = data.get("type") == "message" and ("stop_reason" in data or "status" in data)
    return is_ui_message or is_reply or "tool_calls" in data or "call_id" in data
