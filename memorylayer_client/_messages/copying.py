"""Copies of messages, so that a change to a dict inside one reaches no other holder."""

import functools
from typing import Any, Literal, get_origin

from .encoding import field_types
from .message import ChatMessage
from .parts import OpenModel


def detached(message: ChatMessage) -> ChatMessage:
    """Return an equal message that shares no dict or list with this one, which came from JSON."""
    twin: ChatMessage = _copy(message)
    return twin


def _copy(value: Any) -> Any:
    kind: Any = type(value)
    if kind is dict:
        return {key: item if type(item) is str else _copy(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind([_copy(item) for item in value])
    if not isinstance(value, OpenModel):
        return value
    # As `copy.copy` does it, which also carries over what is no argument of the constructor.
    twin = object.__new__(kind)
    fields = twin.__dict__
    fields.update(value.__dict__)
    for name in _container_fields(kind):
        if (item := fields[name]) is not None:
            fields[name] = _copy(item) if item != {} else {}
    return twin


@functools.cache
def _container_fields(kind: Any) -> list[str]:
    types = field_types(kind).items()
    scalars = (str, int, bool, Literal)
    return ["extra", *(name for name, hint in types if (get_origin(hint) or hint) not in scalars)]
