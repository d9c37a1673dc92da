"""Checks what callers hand to the converters, and turns SDK objects into plain JSON."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._core.jsonable import jsonable
from .._messages.message import ChatMessage
from .._messages.parts import Part

Json = dict[str, Any]


def chat_messages(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    listed = _listed(messages)
    for number, message in enumerate(listed):
        if not isinstance(message, ChatMessage):
            raise ValueError(
                f"messages[{number}] must be a ChatMessage, not {type(message).__name__}; "
                "the from_* functions convert a provider's messages"
            )
    return listed


def read_each(
    messages: Iterable[Any], expected: str, read: Callable[[Json], Iterable[ChatMessage]]
) -> list[ChatMessage]:
    """Return what `read` makes of each message's JSON, or raise `ValueError` naming the bad one."""
    converted: list[ChatMessage] = []
    for number, message in enumerate(_listed(messages)):
        name = f"messages[{number}]"
        data = jsonable(_dumped(message), name)
        try:
            if not isinstance(data, dict):
                raise ValueError(f"it is a {type(message).__name__}")
            for one in read(data):
                one.to_dict()  # Checks the type of every field.
                converted.append(one)
        except KeyError as error:
            raise ValueError(f"{name} is not {expected}: {error} is missing") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{name} is not {expected}: {error}") from None
    return converted


def one_or_many(given: Any, reply_key: str) -> Any:
    """Return a list of a whole reply, which is known by that key, and anything else as it is."""
    is_reply = reply_key in given if isinstance(given, Mapping) else hasattr(given, reply_key)
    return [given] if is_reply else given


def reply_meta(reply: Json, stop_reason: Any) -> Json:
    """Return what a message's `meta` keeps of a whole reply. A stored format."""
    meta = {"model": reply.get("model"), "usage": reply.get("usage"), "stop_reason": stop_reason}
    return {key: value for key, value in meta.items() if value}


def new_message(role: str, parts: Iterable[Part], meta: Json | None = None) -> ChatMessage:
    """Return a message with a random id. Providers' ids repeat, and so does honest content."""
    blank = ChatMessage.user()
    return ChatMessage(
        id=blank.id, created_at=blank.created_at, role=role, content=parts, meta=meta or {}
    )


def blocks_of(content: Any, text_type: str = "text") -> list[Json]:
    """Return content as blocks, which every provider lets a bare string stand for."""
    if isinstance(content, str):
        return [{"type": text_type, "text": content}] if content else []
    if content is not None and not isinstance(content, list):
        raise ValueError(f"content must be text or a list, not {type(content).__name__}")
    return content or []


def _listed(messages: Any) -> list[Any]:
    is_single = isinstance(messages, str | bytes | Mapping) or hasattr(messages, "model_dump")
    if is_single or not isinstance(messages, Iterable):
        raise ValueError(f"messages must be a list, not {type(messages).__name__}")
    return list(messages)


def _dumped(value: Any, depth: int = 6) -> Any:
    """SDK objects turn up inside dicts too, as in `{"role": ..., "content": reply.content}`."""
    if hasattr(value, "model_dump"):
        # The providers' models, which have `to_dict`, default every absent field to None.
        is_sparse = hasattr(value, "to_dict")
        return value.model_dump(mode="json", by_alias=True, exclude_unset=is_sparse, warnings=False)
    if depth and isinstance(value, Mapping):
        return {key: _dumped(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_dumped(item, depth - 1) for item in value]
    return value
