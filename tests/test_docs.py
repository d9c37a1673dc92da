"""Runs the Python blocks of each page in order, and checks the links between pages."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import anyio
import httpx
import pytest

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def readers_own_objects(block):
    """The agents and models that the page on frameworks leaves to the reader."""
    if "MemoryLayerSession" in block:
        from agents import Agent, set_tracing_disabled
        from agents.testing import ScriptedModel, assistant_message

        set_tracing_disabled(True)
        return {"agent": Agent(name="a", model=ScriptedModel([[assistant_message("Hi")]]))}
    if "MemoryLayerConversationStore" in block:
        from pydantic_ai import Agent

        return {"agent": Agent("test")}
    if "MemoryLayerMiddleware" in block:
        from langchain_core.language_models.fake_chat_models import GenericFakeChatModel

        return {"model": GenericFakeChatModel(messages=iter(["Hi"]))}
    return {}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
async def test_a_pages_code_runs(page, server, transport, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEMORYLAYER_URL", server.url)
    for config in blocks(page, "toml"):
        Path("memories.toml").write_text(config)
    async with httpx.AsyncClient(base_url=server.url) as tunnel:
        names = {"transport": transport, "tunnel": tunnel}
        for block in blocks(page, "python"):
            if "LocalServer" in block and sys.version_info < (3, 12):
                pytest.skip("the page starts the server under this interpreter")
            if re.search(r"(anyio|asyncio)\.run\(|start_blocking_portal", block):
                assert subprocess.run([sys.executable, "-c", block], timeout=300).returncode == 0
                continue
            names |= readers_own_objects(block)
            result = eval(compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
            if inspect.iscoroutine(result):
                await result


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


async def test_the_chat_backend_answers_a_double_click_once_and_a_further_question_in_turn(
    store, transport
):
    async def slow_model(context):
        yield "About "
        if not is_answering.is_set():
            is_answering.set()
            await both_have_waited.wait()
        yield context[-1].text

    async def pause(seconds):
        waiting.add(anyio.get_current_task().id)
        if len(waiting) == 2:
            both_have_waited.set()
        await anyio.sleep(0.1)

    async def ask(name):
        streamed.append("".join([token async for token in names["ask"]("t", name, name)]))

    is_answering, both_have_waited, waiting = anyio.Event(), anyio.Event(), set()
    recipe = blocks("chat-backend.md", "python")[0]
    names, streamed = {"transport": transport}, []
    exec(recipe[: recipe.index("\nasync for")], names)
    names |= {"store": store, "model": slow_model, "asyncio": SimpleNamespace(sleep=pause)}
    with anyio.fail_after(120):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, "q1")
            await is_answering.wait()
            tasks.start_soon(ask, "q1")
            tasks.start_soon(ask, "q2")
    assert sorted(streamed) == ["", "About q1", "About q2"]
    assert [one.text for one in await store.load_history("t")] == [
        "q1",
        "About q1",
        "q2",
        "About q2",
    ]
