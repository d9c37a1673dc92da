"""Makes the API reference show what a user writes, without attrs or private names."""

from collections.abc import Iterator

import griffe

Source = str | griffe.Expr | None


def _keywords(call: Source) -> dict[str, Source]:
    arguments = getattr(call, "arguments", ())
    return {one.name: one.value for one in arguments if isinstance(one, griffe.ExprKeyword)}


def _spelled_out(name: Source, module: griffe.Module) -> Source:
    """Replace the name of a constant or of a private alias with its value."""
    found = module.members.get(str(name))
    if found and (found.name.isupper() or found.is_private) and found.is_attribute:
        return name if "TypeVar" in str(found.value) else found.value
    return name


def _default(field: griffe.Attribute) -> Source:
    if not str(field.value).startswith("attrs.field("):
        return _spelled_out(field.value, field.module)
    options = _keywords(field.value)
    if factory := options.get("factory"):
        return {"dict": "{}", "list": "[]"}.get(str(factory), f"{factory}()")
    return options.get("default")


def _attrs_parameters(kind: griffe.Class) -> Iterator[griffe.Parameter]:
    for owner in [*kind.mro()[::-1], kind]:
        for decorator in owner.decorators:
            if not decorator.callable_path.startswith("attrs."):
                continue
            for field in owner.members.values():
                if field.is_attribute and "instance-attribute" in field.labels:
                    by_name = "kw_only" in _keywords(decorator.value) | _keywords(field.value)
                    yield griffe.Parameter(
                        field.name,
                        annotation=_spelled_out(field.annotation, field.module),
                        default=_default(field),
                        kind=griffe.ParameterKind[
                            "keyword_only" if by_name else "positional_or_keyword"
                        ],
                    )


def _walk(parent: griffe.Object) -> Iterator[griffe.Object]:
    for member in parent.members.values():
        if not member.is_alias:
            yield member
            yield from _walk(member)


class Signatures(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        everything = list(_walk(pkg))
        for kind in everything:
            if kind.is_class and (fields := list(_attrs_parameters(kind))):
                fields.sort(key=lambda field: field.kind is griffe.ParameterKind.keyword_only)
                parameters = griffe.Parameters(griffe.Parameter("self"), *fields)
                kind.set_member("__init__", griffe.Function("__init__", parameters=parameters))
        for one in everything:
            if one.is_function:
                for parameter in one.parameters:
                    parameter.default = _spelled_out(parameter.default, one.module)
                    if str(parameter.annotation).endswith((".args", ".kwargs")):
                        parameter.annotation = None
            elif one.is_attribute and one.parent.is_class:
                one.annotation = _spelled_out(one.annotation, one.module)
                # The class's signature has the defaults.
                one.value = None if "instance-attribute" in one.labels else one.value
            one.labels -= {"class-attribute", "instance-attribute", "module-attribute"}
