"""Spec objects to and from the spec's JSON, driven by their annotations.

Decoding is most of the cost of a load, so it checks types from a table and skips `__init__`.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin

import attrs

from .._core.jsonable import jsonable
from .parts import OpenModel, Part, UnknownPart

M = TypeVar("M", bound=OpenModel)

_PART_TYPES = {kind.type: kind for kind in get_args(Part) if kind is not UnknownPart}
_part_decoders: dict[str, Callable[[dict[str, Any]], Part]] = {}
_new, _set_dict = object.__new__, vars(OpenModel)["__dict__"].__set__


def assemble(kind: type[M], values: dict[str, Any]) -> M:
    """Return a model that takes over `values`. Fields that are left out have their defaults."""
    model = _new(kind)
    _set_dict(model, values)
    return model


def decode_part(type_name: str, data: dict[str, Any]) -> Part:
    """Return the part with these keys, its `type` apart. It may take over `data`."""
    if decode := _part_decoders.get(type_name):
        return decode(data)
    if kind := _PART_TYPES.get(type_name):
        return _part_decoders.setdefault(type_name, decoder(kind))(data)
    if type(type_name) is not str:
        raise ValueError("a part's type must be text")
    return UnknownPart(type_name, extra=data)


@functools.cache
def decoder(kind: Any) -> Callable[[dict[str, Any]], Any]:
    """Return the function that builds `kind` from JSON, raising `ValueError` on a wrong type."""
    fields = _fields(kind)
    readers = {name: _reader(annotation) for name, annotation in fields.items()}
    plain = {name: _plain_type(annotation) for name, annotation in fields.items()}
    required = sorted(name for name, _, is_required in _layout(kind) if is_required)

    def convert(data: dict[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {"extra": {}}
        for name, value in data.items():
            if name not in readers:
                values["extra"][name] = value
            elif value is not None:
                try:
                    values[name] = readers[name](value)
                except ValueError as error:
                    raise ValueError(f"{kind.__name__}.{name}: {error}") from None
        return values

    def decode(data: dict[str, Any]) -> Any:
        # Most objects hold only plain values of the right types, and are used as they are.
        for name, value in data.items():
            wanted = plain.get(name)
            if wanted is not type(value) and wanted is not object:
                data = convert(data)
                break
        for name in required:
            if name not in data:
                raise ValueError(f"{kind.__name__} has no {name}")
        _set_dict(model := _new(kind), data)
        return model

    return decode


def encode(model: OpenModel, path: str = "", *, strict: bool = False) -> dict[str, Any]:
    """Return a copy in plain JSON types, or raise a `ValueError` that gives the path at fault.

    `strict` also refuses choices that the spec does not list. We read those, but others do not.
    """
    kind: Any = type(model)
    data: dict[str, Any] = {"type": kind.type} if isinstance(getattr(kind, "type", 0), str) else {}
    for name, shape, is_required in _layout(kind):
        value = getattr(model, name)
        if value is None and not is_required:
            continue
        if shape.wanted is str is type(value) and not shape.details and value.isascii():
            data[name] = value
        else:
            data[name] = _encode_value(value, shape, path + name, strict)
    if kind is UnknownPart and data["type"] in _PART_TYPES:
        raise ValueError(f"{path}type is a known one; use {_PART_TYPES[data['type']].__name__}")
    if extra := vars(model).get("extra"):
        for name, value in _encode_value(extra, _shape(dict), path + "extra", strict).items():
            if name in data or name in _fields(kind):
                raise ValueError(f"{path}extra repeats the field {name!r}")
            data[name] = value
    return data


class _Shape(NamedTuple):
    """The kind of a value, with its choices, its items' shapes or its model classes."""

    wanted: type
    details: Any
    name: str


def _encode_value(value: Any, shape: _Shape, path: str, strict: bool) -> Any:
    wanted, details, name = shape
    if wanted is tuple and isinstance(value, (tuple, list)):
        if details[-1] is not ... and len(value) != len(details):
            raise ValueError(f"{path} must have {len(details)} items")
        return [_encode_value(v, details[0], f"{path}[{n}]", strict) for n, v in enumerate(value)]
    if wanted is OpenModel and isinstance(value, details):
        return encode(value, path + ".", strict=strict)
    if wanted is dict is type(value) and not value:
        return {}
    converted = None if wanted is OpenModel else jsonable(value, path)
    if wanted is not object and type(converted) is not wanted:
        raise ValueError(f"{path} must be a {name}, not {type(value).__name__}")
    if strict and wanted is str and details and converted not in details:
        raise ValueError(f"{path} must be one of {details}")
    return converted


@functools.cache
def _layout(kind: Any) -> list[tuple[str, _Shape, bool]]:
    required = {field.name for field in attrs.fields(kind) if field.default is attrs.NOTHING}
    return [(name, _shape(hint), name in required) for name, hint in _fields(kind).items()]


def _shape(annotation: Any) -> _Shape:
    if get_origin(annotation) is tuple:
        items = [item if item is ... else _shape(item) for item in get_args(annotation)]
        return _Shape(tuple, items, "tuple")
    if wanted := _plain_type(annotation):
        return _Shape(wanted, get_args(annotation), wanted.__name__)
    name = getattr(annotation, "__name__", "part")
    return _Shape(OpenModel, get_args(annotation) or annotation, name)


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    """Each field's annotation, less `| None`."""
    return {
        field.name: get_args(field.type)[0]
        if get_origin(field.type) in (Union, types.UnionType)
        else field.type
        for field in attrs.fields(kind)
        if field.name != "extra"
    }


def _plain_type(annotation: Any) -> type | None:
    """The type of the JSON values that need no conversion: `object` for all, and None for none."""
    origin = get_origin(annotation) or annotation
    if origin in (str, int, bool, dict):
        return cast(type, origin)
    return str if origin is Literal else object if origin is Any else None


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
