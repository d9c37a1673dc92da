"""Spec objects as the spec's JSON, checked against their annotations on the way."""

import functools
import types
from typing import Any, Literal, NamedTuple, Union, cast, get_args, get_origin

import attrs

from .._core.jsonable import jsonable
from .parts import PART_TYPES, OpenModel, UnknownPart


def encode(model: OpenModel, path: str = "", *, strict: bool = False) -> dict[str, Any]:
    """Return a copy in plain JSON types, or raise a `ValueError` that gives the path at fault.

    `strict` also refuses choices that the spec does not list. We read those, but others do not.
    """
    kind: Any = type(model)
    data: dict[str, Any] = {"type": kind.type} if isinstance(getattr(kind, "type", 0), str) else {}
    for name, shape, is_required in _layout(kind):
        value = getattr(model, name)
        if value is not None or is_required:
            data[name] = _encode_value(value, shape, path + name, strict)
    if kind is UnknownPart and data["type"] in PART_TYPES:
        raise ValueError(f"{path}type is a known one; use {PART_TYPES[data['type']].__name__}")
    if model.extra:
        extra = _encode_value(model.extra, _shape(dict), path + "extra", strict)
        for name, value in extra.items():
            if name in data or name in field_types(kind):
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
    converted = None if wanted is OpenModel else jsonable(value, path)
    if wanted is not object and type(converted) is not wanted:
        raise ValueError(f"{path} must be a {name}, not {type(value).__name__}")
    if strict and wanted is str and details and converted not in details:
        raise ValueError(f"{path} must be one of {details}")
    return converted


@functools.cache
def _layout(kind: Any) -> list[tuple[str, _Shape, bool]]:
    required = {field.name for field in attrs.fields(kind) if field.default is attrs.NOTHING}
    return [(name, _shape(hint), name in required) for name, hint in field_types(kind).items()]


def _shape(annotation: Any) -> _Shape:
    if get_origin(annotation) is tuple:
        items = [item if item is ... else _shape(item) for item in get_args(annotation)]
        return _Shape(tuple, items, "tuple")
    if wanted := _plain_type(annotation):
        return _Shape(wanted, get_args(annotation), wanted.__name__)
    name = getattr(annotation, "__name__", "part")
    return _Shape(OpenModel, get_args(annotation) or annotation, name)


@functools.cache
def field_types(kind: Any) -> dict[str, Any]:
    """The annotation of each of the spec's fields, less `| None`."""
    return {
        field.name: get_args(field.type)[0]
        if get_origin(field.type) in (Union, types.UnionType)
        else field.type
        for field in attrs.fields(kind)
        if field.name not in ("extra", "revision")
    }


def _plain_type(annotation: Any) -> type | None:
    """The type of the JSON values that need no conversion: `object` for all, and None for none."""
    origin = get_origin(annotation) or annotation
    if origin in (str, int, bool, dict):
        return cast(type, origin)
    return str if origin is Literal else object if origin is Any else None
