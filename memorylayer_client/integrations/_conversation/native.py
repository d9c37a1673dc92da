"""A framework's own JSON, carried in a message beside the parts that any frontend can show.

A stored format. `meta[framework]` holds:

- `json`: the framework's value as JSON text, which nothing on the way can alter, with null in
  place of whatever the parts already hold;
- `refs`: for each such null, its path, the path of the value in the parts, and how it was spelt;
- `parts`: a digest of the role and parts. Once those are edited, the rest no longer applies,
  and the Store leaves only `{format, parts: null}`.

Release 0.1 stored the whole JSON text there instead.
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from ..._core.ids import digest
from ..._core.jsonable import jsonable
from ..._errors import DecodeError
from ..._messages.hidden_copies import NATIVE_FORMAT, Path, is_native_of, strings_in
from ..._messages.message import ChatMessage
from ..._messages.parts import Part

_CONTENT_FIELDS = ("text", "args", "output", "output_text", "uri", "data_uri")
# Any other string is worth a reference from this length on.
_LONG = 64

_SPELLINGS: dict[str, Callable[[Any], Any]] = {
    "same": lambda value: value,
    "base64": lambda url: url.partition(",")[2],
    "base64url": lambda url: url.partition(",")[2].replace("+", "-").replace("/", "_"),
    "json": functools.partial(json.dumps, ensure_ascii=False, separators=(",", ":")),
    "json_spaced": functools.partial(json.dumps, ensure_ascii=False),
    "json_ascii": json.dumps,
}


def wrap(
    framework: str, native: Any, role: str, parts: Iterable[Part], message_id: str | None = None
) -> ChatMessage:
    """Return a message that shows `parts`, and from which `unwrap` gets `native` back."""
    message = attrs.evolve(ChatMessage.user(*parts, id=message_id or None), role=role)
    content = message.to_dict()["content"]
    refs: list[Any] = []
    rest = _without(json.loads(to_json(native)), [], list(_held(content)), refs)
    # Only a lone surrogate needs escaping, and escaping Russian would triple its size.
    text = _SPELLINGS["json"](rest).encode(errors="backslashreplace").decode()
    stored = {"format": NATIVE_FORMAT, "json": text, "refs": refs, "parts": digest(role, content)}
    return attrs.evolve(message, meta={framework: stored})


def unwrap(framework: str, message: ChatMessage) -> Any:
    """Return the framework's value, or None if something else wrote or edited the message."""
    stored = message.meta.get(framework)
    if stored is None:
        return None
    try:
        if isinstance(stored, str):
            native = json.loads(stored)
            return native if is_native_of(native, message) else None
        if stored["format"] != NATIVE_FORMAT:
            raise ValueError(f"it has format {stored['format']!r}, from a later version")
        content = message.to_dict()["content"]
        if stored["parts"] != digest(message.role, content):
            return None
        root = [json.loads(stored["json"])]
        for path, source, spelling in stored["refs"]:
            steps = [0, *path]
            _at(root, steps[:-1])[steps[-1]] = _SPELLINGS[spelling](_at(content, source))
        return root[0]
    except (ValueError, TypeError, LookupError) as error:
        where = f"message {message.id!r}: meta[{framework!r}]"
        raise DecodeError(f"{where} cannot be read: {error}") from None


def _held(content: list[dict[str, Any]]) -> Iterator[tuple[Any, Path, str]]:
    """Yield each value that can be had from the parts, with its path and its spelling."""
    for number, part in enumerate(content):
        for field in _CONTENT_FIELDS:
            value, spellings = part.get(field), ["same"]
            if isinstance(value, dict | list):
                spellings += ["json", "json_spaced", "json_ascii"]
            elif isinstance(value, str) and value.startswith("data:"):
                spellings += ["base64", "base64url"]
            if value and isinstance(value, str | dict | list):
                for spelling in spellings:
                    yield _SPELLINGS[spelling](value), [number, field], spelling
    for path, text in strings_in(content, []):
        if len(text) >= _LONG:
            yield text, path, "same"


def _without(value: Any, path: Path, held: list[tuple[Any, Path, str]], refs: list[Any]) -> Any:
    """Return `value` with None for what is `held`, and add those places to `refs`."""
    if not isinstance(value, str | dict | list):
        return value
    for candidate, source, spelling in held:
        # Equality alone takes True for 1, and overlooks the order of keys.
        if value == candidate and json.dumps(value) == json.dumps(candidate):
            refs.append([path, source, spelling])
            return None
    if isinstance(value, dict):
        return {key: _without(item, [*path, key], held, refs) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, [*path, n], held, refs) for n, item in enumerate(value)]
    return value


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def to_json(native: object) -> str:
    """Return JSON text, with dates and the like as strings, or raise `ValueError`."""
    try:
        return json.dumps(native)
    except (TypeError, RecursionError):
        return json.dumps(jsonable(native, "item"))


def showable(value: Any) -> Any:
    """Return a value that a part can hold. The framework's JSON has the exact one in any case."""
    try:
        return jsonable(value, "")
    except ValueError:
        return to_json(value)
