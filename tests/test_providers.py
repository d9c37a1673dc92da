import pytest

from memorylayer_client import (
    AgentSpecificationProvider,
    DecodeError,
    PageLimitError,
    PromptNoteProvider,
    RefinementResourceEditor,
)
from tests.samples import change, content, creation
from tests.support import Scripted, Via, reply

pytestmark = pytest.mark.anyio


@pytest.fixture
def create(make):
    return lambda kind, key, **fields: make(RefinementResourceEditor).apply(
        key, creation(kind, key, **fields)
    )


async def test_notes_are_the_current_heads_by_key(make, create):
    provider, editor = make(PromptNoteProvider), make(RefinementResourceEditor)
    assert await provider.load() == []
    await create("prompt_note", "b", enabled=False)
    await editor.apply("edit", change("replace", await create("prompt_note", "a")))
    await editor.apply("drop", change("delete", await create("prompt_note", "c")))
    notes = await provider.load()
    assert [(n.key, n.content, n.enabled) for n in notes] == [
        ("a", "two", True),
        ("b", "one", False),
    ]


async def test_the_bound_is_500_and_past_it_no_edited_note_goes_missing(make, create, transport):
    async def send(request):
        response = await transport.send(request)
        await make(RefinementResourceEditor).apply("edit", change("replace", made[0]))
        return response

    made = [await create("prompt_note", f"n{n:03}") for n in range(500)]
    assert len(await make(PromptNoteProvider).load()) == 500
    await create("prompt_note", "one-more")
    with pytest.raises(PageLimitError, match=r"more than 500.*max_items"):
        await make(PromptNoteProvider).load()
    notes = await make(PromptNoteProvider, Via(send), max_items=600).load()
    assert (len(notes), notes[0].content) == (501, "two")


async def test_a_repeated_token_is_an_error_and_not_a_loop(make):
    transport = Scripted(reply(200, {"notes": [], "next_page_token": "again"}))
    with pytest.raises(PageLimitError, match="repeated"):
        await make(PromptNoteProvider, transport).load()
    assert len(transport.requests) == 2


async def test_disabled_specifications_are_skipped_even_if_invalid(make, create):
    await create("agent_specification", "b", allowed_tools=["Read"], invocation_guidance="Lost")
    await create("agent_specification", "a")
    await create("agent_specification", "off", enabled=False, schema_version=2)
    first, second = await make(AgentSpecificationProvider).load()
    assert (first.key, first.full_description) == ("a", "Looks")
    assert (second.allowed_tools, second.full_description) == (
        ("Read",),
        "Looks\nWhen to use: Lost",
    )


@pytest.mark.parametrize("fields", [{"schema_version": 2}, {"instructions": "日" * 30_000}])
async def test_an_invalid_specification_is_named(make, raw, fields):
    body = content("agent_specification") | {"key": "broken", **fields}
    headers = {"Idempotency-Key": "op", "If-None-Match": "*"}
    raw.post("/v1/agent-specifications", json=body, headers=headers).raise_for_status()
    with pytest.raises(DecodeError, match="'broken'"):
        await make(AgentSpecificationProvider).load()
