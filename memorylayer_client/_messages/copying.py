"""Copies of messages, so that a change to a dict inside one reaches no other holder."""

import functools
from typing import Any, Literal, get_origin

from .encoding import field_types
from .message import NO_ADDRESS, ChatMessage
from .parts import NO_KEYS, OpenModel

_SCALARS = {str, int, float, bool, type(None)}


def detached(message: ChatMessage) -> ChatMessage:
    """Return an equal message that shares no dict or list with this one."""
    twin: ChatMessage = _copy(message)
    return twin


def _copy(value: Any) -> Any:
    kind: Any = type(value)
    if kind is dict:
        copy = value.copy()
        for key, item in value.items():
            if type(item) not in _SCALARS:
                copy[key] = _copy(item)
        return copy
    if kind is list:
        return [_copy(item) for item in value]
    if kind is tuple:
        return tuple([_copy(item) for item in value])
    if not isinstance(value, OpenModel):
        return value
    fields, copies = value.__dict__, {}
    for name in _container_fields(kind):
        if (item := fields[name]) is not None and item is not NO_KEYS and item is not NO_ADDRESS:
            copies[name] = _copy(item)
    if not copies:
        return value
    # As `copy.copy` does it, which also carries over what is no argument of the constructor.
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", fields | copies)
    return twin


@functools.cache
def _container_fields(kind: Any) -> list[str]:
    types = field_types(kind).items()
    scalars = {*_SCALARS, Literal}
    return ["extra", *(name for name, hint in types if (get_origin(hint) or hint) not in scalars)]
