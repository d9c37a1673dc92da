"""Rules of the package's layout, checked by reading its source."""

import ast
import importlib.util
from collections import defaultdict
from pathlib import Path

import memorylayer_client
from memorylayer_client import APIError, DecodeError

PACKAGE = memorylayer_client.__name__
SOURCE = Path(memorylayer_client.__file__).parent
TREES = {path.relative_to(SOURCE): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}


def nodes(kind):
    for path, tree in TREES.items():
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def imports():
    """Each source file with the full name of each thing that it imports."""
    for path, node in nodes(ast.Import):
        yield from ((path, alias.name) for alias in node.names)
    for path, node in nodes(ast.ImportFrom):
        package = ".".join([PACKAGE, *path.parent.parts])
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from ((path, f"{base}.{alias.name}") for alias in node.names)


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path, node in nodes(ast.ClassDef):
        homes[node.name.lstrip("_")].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_no_module_imports_the_root_from_below():
    root = {PACKAGE, *(f"{PACKAGE}.{name}" for name in ["*", *memorylayer_client.__all__])}
    assert [(path, name) for path, name in imports() if name in root] == []


def test_the_transports_import_nothing_from_the_core():
    names = [name for path, name in imports() if path.parts[0] == "_transport"]
    assert f"{PACKAGE}._errors.TransportError" in names
    assert [name for name in names if name.startswith(f"{PACKAGE}._core")] == []


def statuses():
    """Each expression that is given as the status of an error or a `Response`, with its place."""
    takes_status_first = {APIError.__name__, "Response"}
    classes = [node for _, node in nodes(ast.ClassDef)]
    for _ in range(3):  # As deep as the errors' tree goes.
        takes_status_first |= {
            node.name for node in classes if takes_status_first & set(map(ast.unparse, node.bases))
        }
    for path, call in nodes(ast.Call):
        name = ast.unparse(call.func).rpartition(".")[2]
        if name in takes_status_first | {DecodeError.__name__}:
            given = [option.value for option in call.keywords if option.arg == "status"]
            # These two take something else first, and a status by keyword only.
            if name not in (DecodeError.__name__, "RolledBackError"):
                given += call.args[:1]
            yield from ((f"{path}:{call.lineno}", ast.unparse(status)) for status in given)


def test_an_errors_status_is_none_or_was_copied_from_a_reply():
    found = list(statuses())
    assert {"None", "error.status", "response.status"} <= {status for _, status in found}
    allowed = "None", "status", "status_code"
    assert [one for one in found if one[1].rpartition(".")[2] not in allowed] == []
