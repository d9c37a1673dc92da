"""The spec's JSON as spec objects, through cattrs. Unknown keys and parts are kept."""

import functools
from collections.abc import Callable
from types import GenericAlias
from typing import Any, TypeVar, get_args, get_origin

import cattrs
from cattrs.cols import list_structure_factory
from cattrs.gen import make_dict_structure_fn

from .._core.converter import exactly, strict_converter
from .encoding import field_types
from .parts import PART_TYPES, OpenModel, Part, UnknownPart

M = TypeVar("M", bound=OpenModel)
_Hook = Callable[[Any, Any], Any]

_converter = strict_converter()
_an_object, _a_list = exactly(dict), exactly(list)


def decode(data: object, kind: type[M]) -> M:
    """Return `data` as `kind`, or raise a `ValueError` that names the fields but no values.

    It takes `data` over: the result holds the dicts and lists inside it.
    """
    try:
        return _converter.structure(data, kind)
    except Exception as error:
        raise _explained(error, kind.__name__) from None


def decode_parts(data: list[Any]) -> list[Part]:
    """Like `decode`, for a message's content."""
    try:
        return _parts_hook(data, None)
    except Exception as error:
        raise _explained(error, "content") from None


def _explained(error: Exception, name: str) -> ValueError:
    return ValueError("; ".join(cattrs.transform_error(error, name, _reason)[:3]))


def _reason(error: BaseException, _kind: object) -> str:
    return "a required field is missing" if isinstance(error, KeyError) else str(error)


@functools.cache
def _model_hook(kind: Any) -> _Hook:
    """cattrs's own hook, which reads null as absent and gathers unknown keys in `extra`."""
    types = field_types(kind)
    hooks: dict[str, Any] = {
        name: cattrs.override(struct_hook=_converter.get_structure_hook(annotation))
        for name, annotation in types.items()
    }
    structure = make_dict_structure_fn(kind, _converter, **hooks)
    names = frozenset(types)

    def hook(data: Any, _kind: object) -> Any:
        if type(data) is not dict or not names.issuperset(data) or None in data.values():
            data = _sorted_out(_an_object(data, dict), names)
        return structure(data, kind)

    return hook


def _sorted_out(data: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    known = {name: value for name, value in data.items() if name in names and value is not None}
    extra = {name: value for name, value in data.items() if name not in names}
    return known | {"extra": extra} if extra else known


def _part(data: Any, _kind: object) -> Any:
    name = data.pop("type", None) if type(data) is dict else None
    if type(name) is not str:
        raise ValueError("a part must be a dict, and its type must be text")
    kind = PART_TYPES.get(name)
    return _model_hook(kind)(data, kind) if kind else UnknownPart(name, extra=data)


def _tuple_hook(kind: Any) -> _Hook:
    """cattrs's hook for lists, given lists only. It would take a string letter by letter."""
    items = get_args(kind)
    as_list: Any = GenericAlias(list, items[0])
    structure = list_structure_factory(as_list, _converter)

    def hook(data: Any, _kind: object) -> Any:
        if len(_a_list(data, list)) != len(items) and items[-1] is not ...:
            raise ValueError(f"expected {len(items)} items")
        return tuple(structure(data, kind))

    return hook


def _is_a(container: type) -> Callable[[object], bool]:
    return lambda kind: get_origin(kind) is container


_converter.register_structure_hook_func(lambda kind: kind is Any, lambda value, _kind: value)
_converter.register_structure_hook_func(_is_a(dict), _an_object)
_converter.register_structure_hook_factory(
    lambda kind: isinstance(kind, type) and issubclass(kind, OpenModel), _model_hook
)
_converter.register_structure_hook(Part, _part)
_converter.register_structure_hook_factory(_is_a(tuple), _tuple_hook)
_parts_hook: Callable[[Any, Any], list[Part]] = _converter.get_structure_hook(list[Part])
