import importlib

import pytest

import memorylayer_client
from memorylayer_client import formats
from tests.test_layout import SOURCE, imports

PACKAGE = "memorylayer_client.integrations"
ADAPTERS = [
    folder
    for folder in sorted((SOURCE / "integrations").iterdir())
    if (folder / "__init__.py").exists() and folder.name != "_conversation"
]


def is_public(name):
    """Whether it is one of the library's public objects."""
    module, _, member = name.rpartition(".")
    value = getattr(importlib.import_module(module), member)
    return any(
        member in offers.__all__ and getattr(offers, member) is value
        for offers in (memorylayer_client, formats)
    )


@pytest.mark.parametrize("folder", ADAPTERS, ids=lambda folder: folder.name)
def test_an_adapter_uses_only_public_names_and_the_core(folder):
    own = tuple(f"{PACKAGE}.{name}." for name in (folder.name, "_conversation", "_blocking"))
    names = {name for path, name in imports() if (SOURCE / path).parent == folder}
    ours = {name for name in names if name.startswith("memorylayer_client.")}
    assert ours
    assert [name for name in ours if not name.startswith(own) and not is_public(name)] == []
    assert not {name.partition(".")[0] for name in names} & {"inspect", "traceback", "sys"}
