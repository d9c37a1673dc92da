"""A framework's own JSON, carried in a message beside the parts that any frontend can show."""

import json
from collections.abc import Iterable
from typing import Any

from .._core.jsonable import jsonable
from .._errors import DecodeError
from .._messages.message import ChatMessage
from .._messages.parts import ImagePart, Part, ToolCallPart, ToolResultPart


def wrap(
    framework: str, native: str, role: str, parts: Iterable[Part], message_id: str | None = None
) -> ChatMessage:
    """Return a message that holds `native`. As JSON text, nothing on the way can alter it."""
    return ChatMessage._mint(role, parts, message_id or None, {framework: native})


def to_json(native: object) -> str:
    """Return JSON text, with dates and the like as strings, or raise `ValueError`."""
    try:
        return json.dumps(native)
    except (TypeError, RecursionError):
        return json.dumps(jsonable(native, "item"))


def unwrap(framework: str, message: ChatMessage) -> Any:
    """Return the framework's JSON, or None if something else wrote the message."""
    if framework not in message.meta:
        return None
    try:
        return json.loads(message.meta[framework])
    except (ValueError, TypeError):
        raise DecodeError(f"message {message.id!r}: meta[{framework!r}] is not JSON") from None


def showable(value: Any) -> Any:
    """Return a value that a part can hold. The framework's JSON has the exact one in any case."""
    try:
        return jsonable(value, "")
    except ValueError:
        return to_json(value)


def call_part(call_id: str, name: str, arguments: Any) -> ToolCallPart:
    args = arguments or {}
    if isinstance(args, str):
        try:
            args = json.loads(args)
        except ValueError:
            args = arguments  # Models do write broken JSON.
    args = showable(args)
    return ToolCallPart(id=call_id, name=name, args=args if type(args) is dict else {"input": args})


def image_part(url: str) -> ImagePart:
    return ImagePart(data_uri=url) if url.startswith("data:") else ImagePart(uri=url)


def calls_in(message: ChatMessage) -> list[ToolCallPart]:
    return [part for part in message.content if isinstance(part, ToolCallPart)]


def results_in(message: ChatMessage) -> list[ToolResultPart]:
    return [part for part in message.content if isinstance(part, ToolResultPart)]


def images_in(message: ChatMessage) -> list[str]:
    images = [part for part in message.content if isinstance(part, ImagePart)]
    return [url for image in images if (url := image.uri or image.data_uri)]


def result_text(result: ToolResultPart) -> str:
    if result.output is None:
        return result.output_text or (result.error.message if result.error else "")
    if isinstance(result.output, str):
        return result.output
    return json.dumps(result.output, ensure_ascii=False)
