"""The cattrs converter for every model except chat messages, which have a faster codec."""

import functools
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_origin

if TYPE_CHECKING:
    import cattrs

from .._errors import DecodeError

T = TypeVar("T")


def as_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    """A field converter. With `tuple` itself, or anything generic, mypy refuses a user's list."""
    return tuple(items)


def _exactly(*kinds: type) -> Callable[[object, object], Any]:
    # The stock hooks coerce: null would become "None", and "false" would become True.
    def check(value: object, _wanted: object) -> object:
        if type(value) not in kinds:
            raise TypeError(f"expected {kinds[0].__name__}, got {type(value).__name__}")
        return value

    return check


def _is_literal(kind: object) -> bool:
    return get_origin(kind) is Literal


@functools.cache
def _converter() -> "cattrs.Converter":
    # Imported here so that a worker that only loads and saves does not pay for it at start-up.
    import cattrs

    converter = cattrs.Converter()
    for kind in (str, int, bool):
        converter.register_structure_hook(kind, _exactly(kind))
    converter.register_structure_hook(float, _exactly(float, int))
    converter.register_structure_hook(datetime, lambda text, _: datetime.fromisoformat(text))
    # A newer server may have more choices, and that is no reason to fail a read.
    converter.register_structure_hook_func(_is_literal, _exactly(str))
    texts, is_list = converter.get_structure_hook(tuple[str, ...]), _exactly(list, tuple)
    converter.register_structure_hook_func(
        lambda kind: kind == tuple[str, ...], lambda value, kind: texts(is_list(value, kind), kind)
    )
    return converter


def structure(data: object, kind: type[T]) -> T:
    """Return `data` as `kind`, or raise a `ValueError` that names the fields but no values."""
    try:
        return _converter().structure(data, kind)
    except Exception as error:
        from cattrs import transform_error

        raise ValueError("; ".join(transform_error(error)[:3])) from None


def decode(data: object, kind: type[T], name: str) -> T:
    """Like `structure`, for what the server sent. `name` says what that is."""
    try:
        return structure(data, kind)
    except ValueError as error:
        raise DecodeError(f"{name} is invalid: {error}") from None


def unstructure(model: object) -> dict[str, Any]:
    """Return a model's fields, and those of the models inside it, as dicts."""
    fields: dict[str, Any] = _converter().unstructure(model)
    return fields
