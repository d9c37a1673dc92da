"""Whatever a public signature names, a user can import."""

import importlib
import inspect
import pkgutil
import typing

import memorylayer_client

PACKAGE = memorylayer_client.__name__


def public_objects():
    found = pkgutil.walk_packages(memorylayer_client.__path__, f"{PACKAGE}.")
    for name in [PACKAGE, *(one.name for one in found if "._" not in one.name)]:
        module = importlib.import_module(name)
        yield from (getattr(module, key) for key in getattr(module, "__all__", ()))


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith(PACKAGE)


def public_functions(thing):
    if inspect.isfunction(thing):
        yield thing
    elif inspect.isclass(thing):
        for name, member in inspect.getmembers(thing):
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            is_public = name == "__init__" or not name.startswith("_")
            # A framework's hooks are the framework's to call.
            is_hook = name != "__init__" and any(
                name in vars(base) for base in thing.__mro__ if not is_ours(base)
            )
            if is_public and not is_hook and inspect.isfunction(function) and is_ours(function):
                yield function


def classes_in(annotation):
    if inspect.isclass(kind := typing.get_origin(annotation) or annotation):
        yield kind
    for argument in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from classes_in(argument)


def test_every_class_in_a_public_signature_is_public():
    public = list(public_objects())
    hidden = {
        f"{kind.__name__} in {function.__qualname__}"
        for thing in public
        for function in public_functions(thing)
        for annotation in function.__annotations__.values()
        for kind in classes_in(annotation)
        if is_ours(kind) and kind not in public
    }
    assert sorted(hidden) == []
