"""Turns callers' values into JSON that the server stores and returns unharmed."""

import json
import math
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

# The server stores deeper values, then fails to serialise them from a depth of about 255.
MAX_DEPTH = 240
_MAX_INT_BITS = 14_000
# The most that an integer column holds, or a Go worker reads into an integer field.
MAX_INT64 = 2**63 - 1

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class _Refused(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.steps: list[str] = []


def jsonable(value: object, name: str) -> Any:
    """Return a copy made of plain JSON types, or raise `ValueError` with the path from `name`.

    Dates, times, UUIDs and decimals become strings, and lone surrogates become U+FFFD.
    """
    try:
        return _convert(value, 0)
    except _Refused as refused:
        path = "".join(refused.steps[::-1][:8])
        raise ValueError(f"{name}{path} {refused.reason}") from None


def dump(value: object) -> bytes:
    """Return the UTF-8 JSON of a value that `jsonable` gave."""
    return _encode(value).encode()


def _convert(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is str:
        return value if value.isascii() else _whole_characters(value)
    if value is None or kind is bool:
        return value
    if kind is dict or isinstance(value, (list, tuple, Mapping)):
        return _container(value, depth)
    if isinstance(value, Enum):
        return _convert(value.value, depth)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _Refused(f"is {value}, which JSON cannot hold")
        return float(value)
    if isinstance(value, str):
        return _whole_characters(value)
    if isinstance(value, int):
        if value.bit_length() > _MAX_INT_BITS:
            raise _Refused("has more digits than Python reads back from JSON")
        return int(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, UUID | Decimal):
        return str(value)
    raise _Refused(f"is of type {kind.__name__}, which JSON cannot hold; convert it first")


def _container(value: Any, depth: int) -> Any:
    if depth >= MAX_DEPTH:
        raise _Refused(f"is nested more than {MAX_DEPTH} deep")
    is_list = isinstance(value, (list, tuple))
    converted: dict[Any, Any] = {}
    for key, item in enumerate(value) if is_list else value.items():
        try:
            name = key if is_list or (type(key) is str and key.isascii()) else _key(key)
            is_plain = type(item) is str and item.isascii()
            converted[name] = item if is_plain else _convert(item, depth + 1)
        except _Refused as refused:
            refused.steps.append(f"[{key}]" if is_list else f".{ascii(key).strip(chr(39)):.40}")
            raise
    if len(converted) != len(value):
        raise _Refused("has two keys that are the same in JSON")
    return list(converted.values()) if is_list else converted


def _key(key: object) -> str:
    name = _convert(key, 0)
    if type(name) not in (str, int):
        raise _Refused(f"has a key of type {type(key).__name__}; use text")
    return str(name)


def _whole_characters(text: str) -> str:
    # One lone surrogate makes the server fail on every later read of the page that holds it.
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def json_or_text(text: str) -> Any:
    """Return the value that the text spells, or else the text. Models do write broken JSON."""
    try:
        return jsonable(json.loads(text), "")
    except (ValueError, RecursionError):
        return text
