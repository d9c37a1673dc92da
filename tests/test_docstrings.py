"""A field's or an alias's docstring is a string under it, so these tests read the source."""

import ast
import importlib
import inspect
import re
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest

import memorylayer_client

ROOT = Path(__file__).parent.parent
PACKAGE = memorylayer_client.__name__
MODULES = re.findall(r"^# (.*)", (ROOT / "tests" / "public_api.txt").read_text(), re.M)


def definitions(node):
    """Yield each name that a module or a class defines, and whether a docstring goes with it."""
    for statement, following in pairwise([*node.body, None]):
        match statement:
            case ast.FunctionDef(name="__init__"):
                for name, is_described in definitions(statement):
                    if name.startswith("self."):
                        yield name.removeprefix("self."), is_described
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield statement.name, bool(ast.get_docstring(statement))
            case ast.AnnAssign(target=target) | ast.Assign(targets=[target]):
                is_text = isinstance(following, ast.Expr) and type(following.value) is ast.Constant
                yield ast.unparse(target), is_text


@cache
def parse(module):
    return ast.parse(inspect.getsource(module))


def sources(name, thing):
    """The package's modules that hold `thing`, since an export's `__module__` is its public one."""
    ours = [module for key, module in list(sys.modules.items()) if key.startswith(PACKAGE)]
    return [parse(module) for module in ours if vars(module).get(name) is thing]


def bare_members(kind):
    found = set()
    for base in kind.__mro__:
        if not base.__module__.startswith(PACKAGE):
            # A framework describes the attributes that its own base class declares.
            found |= {(name, True) for name in inspect.get_annotations(base)}
            continue
        for source in sources(base.__name__, base):
            for node in source.body:
                if isinstance(node, ast.ClassDef) and node.name == base.__name__:
                    found |= set(definitions(node))
    return {name for name, _ in found if name[0] != "_" and (name, True) not in found}


@pytest.mark.parametrize("path", MODULES)
def test_every_public_name_method_and_field_has_a_docstring(path):
    module = importlib.import_module(path)
    bare = [] if module.__doc__ else [path]
    for name in module.__all__:
        thing = getattr(module, name)
        if not any((name, True) in definitions(source) for source in sources(name, thing)):
            bare.append(name)
        if inspect.isclass(thing):
            bare += [f"{name}.{member}" for member in bare_members(thing)]
    assert sorted(bare) == []


@pytest.mark.parametrize("path", MODULES)
def test_a_class_shows_the_module_that_users_import_it_from(path):
    module = importlib.import_module(path)
    exported = [getattr(module, name) for name in module.__all__]
    assert [kind for kind in exported if inspect.isclass(kind) and kind.__module__ != path] == []


def test_the_api_reference_has_every_public_module_and_name():
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    wanted = [f"{PACKAGE}.{name}" for name in memorylayer_client.__all__] + MODULES
    assert set(re.findall(r"^::: (.*)", pages, re.M)) == set(wanted) - {PACKAGE}
