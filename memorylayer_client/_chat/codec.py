"""Spec objects to and from the spec's JSON, driven by their annotations.

Decoding is most of the cost of a load, so it checks types from a table and skips `__init__`.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import attrs

from .parts import OpenModel, Part, UnknownPart

M = TypeVar("M", bound=OpenModel)

_PART_TYPES = {kind.type: kind for kind in get_args(Part) if kind is not UnknownPart}
_new, _set = object.__new__, object.__setattr__


def assemble(kind: type[M], values: dict[str, Any]) -> M:
    """Return a model that takes over `values`, which must hold every field."""
    model = _new(kind)
    _set(model, "__dict__", values)
    return model


def decode_part(type_name: str, data: dict[str, Any]) -> Part:
    """Return the part with these keys, its `type` apart."""
    kind = _PART_TYPES.get(type_name)
    if kind is not None:
        part: Part = decoder(kind)(data)
        return part
    if type(type_name) is not str:
        raise ValueError("a part's type must be text")
    return UnknownPart(type_name, extra=dict(data))


@functools.cache
def decoder(kind: Any) -> Callable[[dict[str, Any]], Any]:
    """Return the function that builds `kind` from JSON, raising `ValueError` on a wrong type."""
    fields = _fields(kind)
    readers = {name: _reader(annotation) for name, (annotation, _) in fields.items()}
    # A value of exactly this type needs no reader.
    plain = {name: _plain_type(annotation) for name, (annotation, _) in fields.items()}
    constants = {
        name: default
        for name, (_, default) in fields.items()
        if default is not attrs.NOTHING and not hasattr(default, "factory")
    }
    others = {name: fields[name][1] for name in fields if name not in constants}

    def decode(data: dict[str, Any]) -> Any:
        values = constants.copy()
        values["extra"] = extra = {}
        for name, value in data.items():
            if plain.get(name) is type(value):
                values[name] = value
            elif name not in readers:
                extra[name] = value
            elif value is not None:
                try:
                    values[name] = readers[name](value)
                except ValueError as error:
                    raise ValueError(f"{kind.__name__}.{name}: {error}") from None
        if len(values) <= len(fields):
            for name, default in others.items():
                if name not in values:
                    if default is attrs.NOTHING:
                        raise ValueError(f"{kind.__name__} has no {name}")
                    values[name] = default.factory()
        return assemble(kind, values)

    return decode


def encode(value: Any) -> Any:
    """Return a model's JSON form, sharing the dicts and lists that it holds."""
    if type(value) is tuple:
        return [encode(item) for item in value]
    if not isinstance(value, OpenModel):
        return value
    kind: Any = type(value)
    data = {"type": kind.type} if hasattr(kind, "type") else {}
    fields = _fields(kind)
    if not isinstance(value.extra, dict):
        raise ValueError(f"{kind.__name__}.extra must be a dict")
    if clash := [name for name in value.extra if name in fields or name in data]:
        raise ValueError(f"{kind.__name__}.extra repeats the field {clash[0]!r}")
    for name, (annotation, _) in fields.items():
        if (item := getattr(value, name)) is not None:
            data[name] = item if annotation is Any else encode(item)
    return data | value.extra


def check_choices(model: OpenModel) -> None:
    """Refuse values that the spec does not list. Reading lets them by, but other readers do not."""
    kind: Any = type(model)
    for name, (annotation, _) in _fields(kind).items():
        value = getattr(model, name)
        if type(value) is tuple:
            for item in value:
                if isinstance(item, OpenModel):
                    check_choices(item)
        elif value is not None and get_origin(annotation) is Literal:
            choices = get_args(annotation)
            if value not in choices:
                raise ValueError(f"{kind.__name__}.{name} must be one of {choices}")


@functools.cache
def _fields(kind: Any) -> dict[str, tuple[Any, Any]]:
    """Each field's annotation, less `| None`, and its default."""
    found = {}
    for field in attrs.fields(kind):
        annotation = field.type
        if get_origin(annotation) in (Union, types.UnionType):
            annotation = get_args(annotation)[0]
        if field.name != "extra":
            found[field.name] = (annotation, field.default)
    return found


def _plain_type(annotation: Any) -> type | None:
    origin = get_origin(annotation) or annotation
    return str if origin is Literal else origin if origin in (str, int, bool, dict) else None


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def _read_part(value: Any) -> Part:
    data = dict(_expect(dict, value))
    return decode_part(data.pop("type", None), data)


def _reader(annotation: Any) -> Callable[[Any], Any]:
    if annotation is Any:
        return lambda value: value
    if annotation == Part:
        return _read_part
    if kind := _plain_type(annotation):
        return functools.partial(_expect, kind)
    if get_origin(annotation) is not tuple:
        return lambda value: decoder(annotation)(_expect(dict, value))
    read, lengths = _reader(get_args(annotation)[0]), get_args(annotation)

    def read_tuple(value: Any) -> tuple[Any, ...]:
        if lengths[-1] is not ... and len(_expect(list, value)) != len(lengths):
            raise ValueError(f"expected {len(lengths)} items")
        return tuple([read(item) for item in _expect(list, value)])

    return read_tuple
