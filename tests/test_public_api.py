"""Every public name is a promise. After adding one, run this file to rewrite public_api.txt."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import memorylayer_client

PINNED = Path(__file__).with_name("public_api.txt")
EXTRAS = {
    "aether": ("aether", "scitrera_aether_client"),
    "aiohttp": ("aiohttp", "aiohttp"),
    "otel": ("otel", "opentelemetry"),
    "integrations.openai_agents": ("openai-agents", "agents"),
    "integrations.pydantic_ai": ("pydantic-ai", "pydantic_ai"),
    "integrations.langchain": ("langchain", "langchain"),
    "integrations.langgraph": ("langgraph", "langgraph"),
    "integrations.claude_agent_sdk": ("claude-agent-sdk", "claude_agent_sdk"),
    "integrations.google_adk": ("google-adk", "google.adk"),
}
MODULES = ["admin", "formats", "keyvalue", "local", "testing", "testing.fixtures", *EXTRAS]


def signature(function):
    """Without annotations, whose text differs between versions of Python."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"Retry\(.*?\)", "Retry()", str(inspect.Signature(bare))).replace(
        "NOTHING", "..."
    )


def is_ours(thing):
    return thing.__module__.startswith("memorylayer_client")


def describe(name, thing):
    if inspect.isfunction(thing):
        yield f"{'async ' * inspect.iscoroutinefunction(thing)}def {name}{signature(thing)}"
        return
    if not inspect.isclass(thing):
        yield name
        return
    ours = [kind for kind in thing.__mro__ if is_ours(kind)]
    members = {key: value for kind in reversed(ours) for key, value in vars(kind).items()}
    made_by_users = "__init__" in members and not getattr(thing, "_is_protocol", False)
    parent = f" < {thing.__base__.__name__}" if issubclass(thing, Exception) else ""
    yield f"class {name}{signature(thing.__init__) if made_by_users else ''}{parent}"
    fields = attrs.fields_dict(thing) if attrs.has(thing) else {}
    for key, member in sorted(members.items()):
        if not key.startswith("_") and key not in fields and not inspect.isclass(member):
            yield from (
                f"    {line}" for line in describe(key, getattr(member, "__func__", member))
            )


def surface():
    lines = []
    for name in ["memorylayer_client", *(f"memorylayer_client.{name}" for name in MODULES)]:
        module = importlib.import_module(name)
        lines.append(f"# {name}")
        lines += [
            line for key in sorted(module.__all__) for line in describe(key, getattr(module, key))
        ]
    return "\n".join([*lines, ""])


def test_the_public_names_and_signatures_are_those_pinned():
    assert surface() == PINNED.read_text()


def test_there_is_no_other_public_module():
    found = pkgutil.walk_packages(memorylayer_client.__path__, "memorylayer_client.")
    public = {one.name.partition(".")[2] for one in found if "._" not in one.name}
    assert public == {*MODULES, "integrations"}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize("module", EXTRAS)
def test_a_missing_extra_is_named(module):
    extra, package = EXTRAS[module]
    result = python(
        f"import sys; sys.modules[{package!r}] = None; import memorylayer_client.{module}"
    )
    assert f"memorylayer-async-client[{extra}]" in result.stderr.splitlines()[-1]


def test_the_main_import_and_the_test_kit_load_nothing_optional():
    code = "from memorylayer_client import *; import memorylayer_client.testing, sys"
    loaded = set(python(f"{code}; print(*sys.modules)").stdout.split())
    assert "httpx" in loaded
    assert not loaded & {"pytest", "pydantic", "trio", *(package for _, package in EXTRAS.values())}


if __name__ == "__main__":
    PINNED.write_text(surface())
