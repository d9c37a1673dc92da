"""The cattrs converter for the server's JSON, which checks types where the stock one coerces."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Literal, TypeVar, get_origin

import cattrs

from .._errors import DecodeError

T = TypeVar("T")


def as_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    """A field converter. With `tuple` itself, or anything generic, mypy refuses a user's list."""
    return tuple(items)


def exactly(*kinds: type) -> Callable[[object, object], Any]:
    """Return a hook that takes these types only. The stock ones turn null into "None"."""

    def check(value: object, _wanted: object) -> object:
        if type(value) not in kinds:
            raise TypeError(f"expected {kinds[0].__name__}, got {type(value).__name__}")
        return value

    return check


def _is_literal(kind: object) -> bool:
    return get_origin(kind) is Literal


def strict_converter() -> cattrs.Converter:
    converter = cattrs.Converter()
    for kind in (str, int, bool):
        converter.register_structure_hook(kind, exactly(kind))
    converter.register_structure_hook(float, exactly(float, int))
    converter.register_structure_hook(datetime, lambda text, _: datetime.fromisoformat(text))
    # A newer server may have more choices, and that is no reason to fail a read.
    converter.register_structure_hook_func(_is_literal, exactly(str))
    texts, is_list = converter.get_structure_hook(tuple[str, ...]), exactly(list, tuple)
    converter.register_structure_hook_func(
        lambda kind: kind == tuple[str, ...], lambda value, kind: texts(is_list(value, kind), kind)
    )
    return converter


_converter = strict_converter()


def structure(data: object, kind: type[T]) -> T:
    """Return `data` as `kind`, or raise a `ValueError` that names the fields but no values."""
    try:
        return _converter.structure(data, kind)
    except Exception as error:
        raise ValueError("; ".join(cattrs.transform_error(error)[:3])) from None


def decode(data: object, kind: type[T], name: str) -> T:
    """Like `structure`, for what the server sent. `name` says what that is."""
    try:
        return structure(data, kind)
    except ValueError as error:
        raise DecodeError(f"{name} is invalid: {error}") from None


def unstructure(model: object) -> dict[str, Any]:
    """Return a model's fields, and those of the models inside it, as dicts."""
    fields: dict[str, Any] = _converter.unstructure(model)
    return fields
