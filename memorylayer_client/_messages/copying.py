"""Copies of messages, so that a change to a dict inside one reaches no other holder."""

import functools
from typing import Any, Literal, get_origin

from .encoding import field_types
from .message import NO_ADDRESS, ChatMessage
from .parts import NO_KEYS, OpenModel, TextPart

_SCALARS = {str, int, float, bool, type(None)}


def detached(message: ChatMessage, revision: str | None = None) -> ChatMessage:
    """Return an equal message that shares no dict or list with this one."""
    fields = message.__dict__.copy()
    fields["revision"] = revision
    for part in message.content:  # Mere text cannot change, so it is shared.
        if type(part) is not TextPart or part.annotations or part.extra is not NO_KEYS:
            fields["content"] = tuple([_copy_model(part) for part in message.content])
            break
    fields["meta"] = _copy(message.meta) if message.meta else {}
    if message.addr is not NO_ADDRESS or message.ref or message.extra is not NO_KEYS:
        fields |= {name: _copy(fields[name]) for name in ("addr", "ref", "extra")}
    twin: ChatMessage = _with_fields(message, fields)
    return twin


def _with_fields(model: Any, fields: dict[str, Any]) -> Any:
    # As `copy.copy` does it, which also carries over what is no argument of the constructor.
    twin = object.__new__(model.__class__)
    object.__setattr__(twin, "__dict__", fields)
    return twin


def _copy_model(model: Any) -> Any:
    """Return a copy, or the model itself if nothing in it can change."""
    fields, copies = model.__dict__, {}
    for name in _container_fields(model.__class__):
        if (item := fields[name]) is not None and item is not NO_KEYS:
            copies[name] = _copy(item)
    return _with_fields(model, fields | copies) if copies else model


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        copy = value.copy()
        for key, item in value.items():
            if type(item) not in _SCALARS:
                copy[key] = _copy(item)
        return copy
    if kind is list:
        return [item if type(item) in _SCALARS else _copy(item) for item in value]
    if kind is tuple:
        return tuple([_copy(item) for item in value])
    return _copy_model(value) if isinstance(value, OpenModel) else value


@functools.cache
def _container_fields(kind: Any) -> list[str]:
    types = field_types(kind).items()
    scalars = {*_SCALARS, Literal}
    return ["extra", *(name for name, hint in types if (get_origin(hint) or hint) not in scalars)]
