import copy
import itertools
import json
import random
import uuid
from datetime import UTC, datetime, timedelta

import attrs
import pytest
from claude_agent_sdk import (
    InMemorySessionStore,
    fork_session_via_store,
    get_session_messages_from_store,
    list_sessions_from_store,
    rename_session_via_store,
    tag_session_via_store,
)
from claude_agent_sdk.testing import run_session_store_conformance

from memorylayer_client import Authority, ChatMessage, ServerError, TransportError, admin
from memorylayer_client.integrations.claude_agent_sdk import MemoryLayerSessionStore
from memorylayer_client.testing import FaultyTransport
from tests.support import (
    ONCE,
    Killed,
    Meter,
    Via,
    dying,
    gather,
    get,
    is_append,
    reply,
    stored_rows,
)

pytestmark = pytest.mark.anyio

FOLDER, PROJECT, SESSION = "/project", "-project", str(uuid.UUID(int=1))
KEY = {"project_key": PROJECT, "session_id": SESSION}
SUBAGENT = KEY | {"subpath": "subagents/agent-1"}
THREAD = f"claude.{PROJECT}.{SESSION}"
MODE = {"type": "mode", "mode": "normal"}


class Writer:
    """Makes entries of the shapes that the program writes."""

    def __init__(self):
        self.leaf, self.time = None, datetime(2026, 1, 1, tzinfo=UTC)

    def stamped(self, kind, **fields):
        self.time += timedelta(minutes=1)
        return {"type": kind, "timestamp": self.time.isoformat(), **fields}

    def linked(self, kind, **fields):
        parent, self.leaf = self.leaf, str(uuid.uuid4())
        return self.stamped(kind, parentUuid=parent, uuid=self.leaf, cwd=FOLDER) | fields

    def says(self, role, content, **fields):
        return self.linked(role, message={"role": role, "content": content}, **fields)

    def turn(self, prompt, answer="Done"):
        """Return its two batches. The second comes as the program exits."""
        first = [
            self.stamped("queue-operation", operation="enqueue", content=prompt),
            MODE,
            self.says("user", prompt),
            self.linked("attachment", attachment={"type": "date"}),
            MODE,
            self.says("assistant", [{"type": "text", "text": answer}]),
        ]
        flat = prompt.replace("\n", " ").strip()
        last = flat if len(flat) <= 200 else f"{flat[:200]}…"
        return [first, [{"type": "last-prompt", "lastPrompt": last, "leafUuid": self.leaf}, MODE]]

    def turns(self, count):
        return [
            batch for n in range(count) for batch in self.turn(f"Question {n}.", f"Answer {n}.")
        ]


@pytest.fixture
def writer():
    return Writer()


@pytest.fixture
def sessions(store):
    return MemoryLayerSessionStore(store)


@pytest.fixture
def new_process(new_store):
    return lambda *via, **options: MemoryLayerSessionStore(new_store(*via, **options))


def joined(batches):
    return list(itertools.chain(*batches))


async def send(sessions, batches, key=KEY):
    for batch in batches:
        await sessions.append(key, copy.deepcopy(batch))


async def shown(store, thread_id=THREAD):
    messages = await store.load_history(thread_id, window=None)
    return [(message.role, message.text) for message in messages if message.content]


async def remove(store, text):
    history = await store.load_history(THREAD, window=None)
    assert await store.remove_messages(THREAD, [one.id for one in history if one.text == text])


async def summaries(sessions):
    return {
        one["session_id"]: one["data"] for one in await sessions.list_session_summaries(PROJECT)
    }


async def conversation(sessions):
    """What the SDK finds when it follows the entries' parents."""
    found = await get_session_messages_from_store(sessions, SESSION, FOLDER)
    contents = [one.message["content"] for one in found]
    return [one if isinstance(one, str) else one[0].get("text", one[0]["type"]) for one in contents]


@pytest.mark.parametrize("share", [0, 0.08])
async def test_the_sdks_own_suite_passes_also_when_requests_fail(transport, new_store, share):
    faulty = FaultyTransport(transport, drop=share, lose_reply=share, seed=1)

    def for_a_new_user():
        user = Authority(grant_id="grant", subject_id=uuid.uuid4().hex)
        return MemoryLayerSessionStore(new_store(faulty, authority=user))

    await run_session_store_conformance(for_a_new_user)
    assert len(faulty.faults) == (2 if share else 0)


@pytest.mark.both_editions
async def test_entries_and_keys_come_back_equal(sessions, new_process, writer):
    odd, deep = "half \ud83d, NUL \0, ␀", json.loads("[" * 300 + "]" * 300)
    call = {"type": "tool_use", "id": odd, "name": odd, "input": {odd: 1e23, "b": True}}
    entries = [
        *joined(writer.turn(odd, odd) + writer.turn("x" * 199 + "\ud83d and more")),
        writer.says("assistant", [call]),
        writer.says("assistant", [call | {"input": {"deep": deep}}]),
        writer.says("user", [{"type": "tool_result", "tool_use_id": odd, "content": odd}]),
        writer.says("user", [{"type": "image", "source": 5}, None]),
        {"type": "last-prompt", "lastPrompt": "of no prompt"},
        {"type": "custom-title", "customTitle": odd, "uuid": odd},
        {"type": "user", "uuid": " ", "parentUuid": "never stored", "message": 5},
        {"type": ["new"], "uuid": 7, "attachment": []},
        {},
    ]
    key = {"project_key": f"a.b/_2e%{odd}", "session_id": f"..{odd}"}
    for one in key, key | {"subpath": odd}:
        await sessions.append(one, entries)
        assert json.dumps(await new_process().load(one)) == json.dumps(entries)
    assert await sessions.list_subkeys(key) == [odd]
    [listed] = await sessions.list_session_summaries(key["project_key"])
    assert (listed["session_id"], listed["data"]["custom_title"]) == (key["session_id"], odd)
    assert await sessions.list_sessions("a") == []


async def test_the_thread_shows_what_was_said_and_nothing_else(sessions, store, writer):
    results = [{"type": "tool_result", "tool_use_id": "c", "content": "Sunny"}]
    typed = "<command-name>/review</command-name>\n<command-args>the tests</command-args>"
    queued = {"type": "queued_command", "prompt": "And Oslo?"}
    entries = [
        *joined(writer.turn("Weather?", "Looking")),
        writer.says("assistant", [{"type": "tool_use", "id": "c", "name": "sky", "input": {}}]),
        writer.says("user", results),
        writer.linked("attachment", attachment=queued),
        writer.says("user", typed),
        writer.says("user", "The text of that command", isMeta=True),
        writer.says("user", "<local-command-stdout>Done</local-command-stdout>"),
        writer.says("user", "<task-notification>Done</task-notification>"),
        writer.says("user", [{"type": "text", "text": "[Request interrupted by user]"}]),
        writer.linked("assistant", message={"model": "<synthetic>", "content": "API Error"}),
    ]
    await sessions.append(KEY, entries)
    assert sessions.thread_id(PROJECT, SESSION) == THREAD
    assert await shown(store) == [
        ("user", "Weather?"),
        ("assistant", "Looking"),
        ("assistant", ""),
        ("tool", ""),
        ("user", "And Oslo?"),
        ("user", "/review the tests"),
    ]
    assert (await store.load_history(THREAD))[2].id == entries[2]["uuid"]


async def test_a_batch_that_is_sent_again_doubles_nothing(sessions, new_process, writer):
    batches = writer.turns(2)
    for batch in batches:
        await sessions.append(KEY, batch)
        await sessions.append(KEY, batch)
        await send(new_process(), [batch])
    await send(new_process(), batches)
    assert await sessions.load(KEY) == joined(batches)


async def test_entries_that_recur_are_kept(sessions, new_process, writer):
    plan = {"type": "mode", "mode": "plan"}
    batches = [[MODE], [MODE], [MODE, MODE], [plan], [MODE], [writer.linked("x"), MODE], [MODE]]
    await send(sessions, batches)
    for batch in [plan], [MODE], [plan]:
        await send(new_process(), [batch])
    await send(sessions, [[MODE]])
    assert await sessions.load(KEY) == [*joined(batches), plan, MODE, plan, MODE]


async def test_a_failed_batch_is_stored_once_though_another_came_between(
    transport, sessions, new_process
):
    async def dies_at_the_append(request):
        if outage:
            raise TransportError("down")
        response = await transport.send(request)
        outage.extend(filter(is_append, [request] * is_armed))
        return response

    outage, is_armed = [], True
    failing = new_process(Via(dies_at_the_append), retry=ONCE)
    with pytest.raises(TransportError):
        await send(failing, [[MODE]])
    outage, is_armed = [], False
    await send(sessions, [[{"type": "tag"}]])
    await send(failing, [[MODE]])
    assert await sessions.load(KEY) == [MODE, {"type": "tag"}]


async def test_a_new_process_finishes_the_batch_of_one_that_was_killed(
    transport, new_process, writer
):
    other = KEY | {"session_id": "other"}
    for key, batch in (KEY, joined(writer.turns(14))), (other, [MODE] * 110):
        with pytest.raises(Killed):
            await new_process(dying(transport, 1, is_append)).append(key, batch)
        assert 0 < len(await new_process().load(key)) < len(batch)
        await send(new_process(), [batch], key)
        assert await new_process().load(key) == batch


async def test_an_import_fills_the_gap_of_a_batch_that_was_lost(sessions, new_process, writer):
    batches = writer.turns(3)
    await send(sessions, batches[:2] + batches[3:])
    await send(new_process(), [joined(batches)])
    loaded = await sessions.load(KEY)
    assert sorted(map(json.dumps, loaded)) == sorted(map(json.dumps, joined(batches)))
    assert (await conversation(sessions))[::2] == ["Question 0.", "Question 1.", "Question 2."]


@pytest.mark.parametrize("size", [3, 7, 500])
async def test_importing_a_mirrored_session_adds_only_what_is_missing(
    sessions, new_process, writer, size
):
    batches = writer.turns(10)
    entries = joined(batches)
    await send(sessions, [joined(batches[:15]), *batches[15:18]])
    await rename_session_via_store(sessions, SESSION, "Title", FOLDER)
    await send(new_process(), [entries[n : n + size] for n in range(0, len(entries), size)])
    assert [one for one in await sessions.load(KEY) if "customTitle" not in one] == entries


async def test_calls_take_effect_in_order_and_racing_subagents_lose_nothing(
    sessions, new_process, store
):
    entries = [{"type": "x", "uuid": f"u{n}"} for n in range(4)]
    await gather(*(new_process().append(SUBAGENT, [entry]) for entry in entries))
    assert sorted(await sessions.load(SUBAGENT), key=lambda entry: entry["uuid"]) == entries
    assert await sessions.list_subkeys(KEY) == [SUBAGENT["subpath"]]
    assert await sessions.load(KEY) is None
    assert await sessions.list_sessions(PROJECT) == await sessions.list_session_summaries(PROJECT)
    await gather(*(sessions.append(KEY, [entry]) for entry in entries))
    assert await sessions.load(KEY) == entries
    assert [thread.id async for thread in store.list_threads()] == [THREAD]


async def test_random_turns_under_faults_match_the_sdks_own_store(transport, new_process, writer):
    dice, reference = random.Random(3), InMemorySessionStore()
    faulty = FaultyTransport(transport, drop=0.05, lose_reply=0.05, delay=0.03, seed=3)
    sessions = new_process(faulty)
    for number in range(16):
        entries = joined(writer.turn(dice.choice(["Yes", f"Line\n{number} " * 40])))
        if number in (2, 11):
            entries.append({"type": "tag", "tag": "" if number == 11 else "bug"})
        if number == 4:
            entries.append({"type": "custom-title", "customTitle": "Early"})
        cut = dice.randrange(1, len(entries))
        for batch in entries[:cut], entries[cut:]:
            await send(reference, [batch])
            await send(sessions, [batch])
            if dice.random() < 0.2:
                sessions = new_process(faulty)
                await send(sessions, [batch])
        if number % 3 == 0:
            assert await summaries(sessions) == await summaries(reference)
    await faulty.flush()
    assert await new_process().load(KEY) == await reference.load(KEY)
    assert await summaries(new_process()) == await summaries(reference)


async def test_the_sdks_helpers_rename_tag_and_fork(sessions, writer):
    await send(sessions, writer.turns(1))
    await rename_session_via_store(sessions, SESSION, "Title", FOLDER)
    await tag_session_via_store(sessions, SESSION, "bug", FOLDER)
    fork = await fork_session_via_store(sessions, SESSION, FOLDER)
    listed = await list_sessions_from_store(sessions, FOLDER)
    assert [(one.session_id, one.summary, one.first_prompt, one.tag) for one in listed] == [
        (fork.session_id, "Title (fork)", "Question 0.", None),
        (SESSION, "Title", "Question 0.", "bug"),
    ]


@pytest.mark.both_editions
async def test_a_removed_message_stays_gone_and_leaves_no_copy(
    sessions, new_process, store, raw, writer
):
    batches = writer.turn("First\nsecret") + writer.turns(16) + writer.turn("Last secret")
    # The last prompt waits in the queue before it has an entry.
    batches = [joined(batches[:-2]), batches[-2][:1], batches[-2][1:], batches[-1]]
    await send(sessions, batches)
    summary = (await summaries(sessions))[SESSION]
    assert (summary["first_prompt"], summary["last_prompt"]) == ("First secret", "Last secret")
    await remove(store, "First\nsecret")
    await remove(store, "Last secret")
    assert "secret" not in json.dumps([stored_rows(raw, THREAD), get(raw, "/v1/threads")])

    await send(sessions, [batches[-1][:1]])  # The program is still running, and repeats it.
    await send(new_process(), batches)
    assert "secret" not in json.dumps(stored_rows(raw, THREAD))
    for reader in sessions, new_process():
        assert "secret" not in json.dumps([await reader.load(KEY), await summaries(reader)])
        assert (await summaries(reader))[SESSION]["first_prompt"] == "Question 0."
    assert len(await conversation(sessions)) == 2 * 18 - 2


async def test_the_conversation_goes_on_past_what_others_changed(sessions, store, writer):
    batches = writer.turns(3)
    await send(sessions, batches)
    history = await store.load_history(THREAD)
    edited = next(message for message in history if message.text == "Question 1.")
    await store.update_message(THREAD, attrs.evolve(edited, content="Redacted"))
    await remove(store, "Answer 0.")
    await remove(store, "Answer 2.")
    await send(sessions, writer.turn("Next"))
    assert await conversation(sessions) == [
        *["Question 0.", "Redacted", "Answer 1.", "Question 2.", "Next", "Done"]
    ]
    loaded = await sessions.load(KEY)
    assert "Question 1." not in json.dumps(loaded)
    await send(sessions, [joined(batches)])
    assert await sessions.load(KEY) == loaded


async def test_other_writers_messages_join_the_conversation(
    sessions, store, writer, frontend_messages
):
    await send(sessions, writer.turn("One"))
    await store.append_messages(THREAD, [ChatMessage.system("Be brief"), *frontend_messages])
    await send(sessions, writer.turn("Two"))
    assert await conversation(sessions) == [
        *["One", "Done", "From the web", "Checking", "tool_result", "Two", "Done"]
    ]
    [checking] = [one for one in await sessions.load(KEY) if "Checking" in json.dumps(one)]
    assert [block["type"] for block in checking["message"]["content"]] == ["text", "tool_use"]


@pytest.mark.parametrize("how", ["delete", "erase_user"])
@pytest.mark.both_editions
async def test_users_are_apart_and_leave_nothing_behind(user_client, workspace, writer, how):
    stores = [user_client(f"{name}-{workspace}") for name in ("alice", "bob")]
    alice, bob = map(MemoryLayerSessionStore, stores)
    await send(alice, writer.turn("Hers"), SUBAGENT)
    await send(alice, writer.turn("Hers"))
    assert [await bob.load(KEY), await bob.load(SUBAGENT)] == [None, None]
    assert await bob.list_sessions(PROJECT) == await bob.list_subkeys(KEY) == []
    his = writer.turn("His")
    await send(bob, his)
    await send(bob, his, SUBAGENT)
    assert (await summaries(alice))[SESSION]["last_prompt"] == "Hers"
    [child] = await stores[0].list_threads(parent_id=THREAD).collect()

    await (alice.delete(KEY) if how == "delete" else admin.erase_user(stores[0]))
    assert [await stores[0].get_thread(name) for name in (THREAD, child.id)] == [None, None]
    assert (await alice.load(KEY), await summaries(alice)) == (None, {})
    assert await bob.load(KEY) == await bob.load(SUBAGENT) == joined(his)


async def test_a_long_session_costs_no_more_to_append_to_or_to_list(
    transport, sessions, new_process, writer
):
    async def cost(call):
        meter.reset()
        await call
        return len(meter.requests), meter.bytes

    meter = Meter(transport)
    await sessions.append(KEY, [{"type": "custom-title", "customTitle": "Early"}])
    await sessions.append(KEY, joined(writer.turns(150)))
    _, whole = await cost(new_process(meter).load(KEY))
    requests, size = await cost(new_process(meter).list_session_summaries(PROJECT))
    assert requests <= 8 and size < whole / 3
    assert (await summaries(new_process()))[SESSION]["custom_title"] == "Early"

    warm = new_process(meter)
    requests, size = await cost(send(warm, writer.turn("Cold")))
    assert requests <= 12 and size < whole / 3
    requests, size = await cost(send(warm, writer.turns(7)))
    assert requests <= 7 * 9 and size < whole / 3


async def test_errors_are_plain_and_name_the_cause(transport, sessions, new_process):
    async def cannot_read(request):
        is_refused = request.path.endswith("/messages")
        return reply(503, {"detail": "down"}) if is_refused else await transport.send(request)

    with pytest.raises(ValueError, match="subpath must not be empty"):
        await sessions.append(KEY | {"subpath": ""}, [MODE])
    with pytest.raises(ValueError, match="session_id must be text"):
        await sessions.load(KEY | {"session_id": None})
    with pytest.raises(ValueError, match="list of dicts"):
        await sessions.append(KEY, MODE)
    await sessions.append(KEY, [MODE])
    with pytest.raises(ServerError):
        await new_process(Via(cannot_read), retry=ONCE).list_session_summaries(PROJECT)


@pytest.mark.parametrize("next_call", ["load", "another subagent"])
async def test_subagents_go_with_a_cleared_session(sessions, store, writer, next_call):
    await send(sessions, writer.turn("Before"))
    await send(sessions, writer.turn("Secret"), SUBAGENT)
    [child] = await store.list_threads(parent_id=THREAD).collect()
    await store.delete_history(THREAD)
    if next_call == "load":
        assert await sessions.load(KEY) is None
        assert await store.get_thread(child.id) is None
    await send(sessions, writer.turn("After"), KEY | {"subpath": "subagents/agent-2"})
    assert await store.get_thread(child.id) is None
    assert await sessions.list_subkeys(KEY) == ["subagents/agent-2"]
