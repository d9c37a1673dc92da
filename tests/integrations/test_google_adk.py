import asyncio
import datetime
import gc
import io
import json
import random

import attrs
import pytest
from google.adk.agents import LlmAgent
from google.adk.apps.app import App, EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import BufferedSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types

from memorylayer_client import (
    Authority,
    ChatMessage,
    ImagePart,
    ReasoningPart,
    TextPart,
    TransportError,
)
from memorylayer_client.admin import erase_user, export_workspace, import_workspace
from memorylayer_client.integrations.google_adk import MemoryLayerSessionService
from memorylayer_client.testing import FaultyTransport
from tests.support import ONCE, Meter, Via, create_workspace, is_append, stored_rows

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]")]

USER = {"app_name": "shop", "user_id": "ann"}
KEY = {**USER, "session_id": "s"}
THREAD = MemoryLayerSessionService.thread_id(**KEY)
REFUSALS = (AlreadyExistsError, SessionNotFoundError, StaleSessionError)


@pytest.fixture
def new_service(new_store):
    return lambda *via, **options: MemoryLayerSessionService(new_store(*via, **options))


@pytest.fixture
def service(new_service):
    return new_service()


def said(text, state=None, **fields):
    content = types.Content(role="user", parts=[types.Part(text=text)])
    actions = EventActions(state_delta=state or {})
    return Event(**{"author": "user", **fields}, content=content, actions=actions)


def texts(session):
    return [event.content.parts[0].text for event in session.events]


async def shown(store):
    return [(m.role, m.content) for m in await store.load_history(THREAD) if m.content]


async def outcome(call):
    try:
        return await call
    except REFUSALS as error:
        return type(error)


VALUES = [None, 1, 0.1 + 0.2, 1e23, "é", {"b": ["\0"], "a": None}, datetime.date(2030, 1, 2)]
PARTS = [
    types.Part(text="Hello\0"),
    types.Part(text="Hmm", thought=True, thought_signature=b"\xff\xfe"),
    types.Part.from_bytes(data=b"\xfb\xff" * 40, mime_type="image/png"),
    types.Part.from_uri(file_uri="gs://a/b.pdf", mime_type="application/pdf"),
    types.Part.from_function_call(name="f", args={"z": 1e23, "a": b"\xff"}),
    types.Part.from_function_response(name="f", response={"error": "no"}),
    types.Part.from_executable_code(code="1", language="PYTHON"),
]


async def random_operations(service, seed, count):
    """Return what each gave. The clock is the test's, so that two services can agree."""
    pick, held, results = random.Random(seed), [], []

    def state():
        names = pick.sample(["a", "b", "user:a", "user:b", "app:a", "temp:a"], pick.randrange(3))
        return {name: pick.choice(VALUES) for name in names}

    def plain(session):
        time = session.last_update_time
        return session.model_dump(exclude={"last_update_time"}), time if time > 4e9 else "created"

    for step in range(count):
        user = {"app_name": pick.choice("aaaab"), "user_id": pick.choice(["u", "u", "u/:~v"])}
        key = {**user, "session_id": pick.choice(["s", " s ", "é"])}
        kind = pick.choices(["create", "get", "append", "list", "delete"], [3, 4, 14, 1, 0.5])[0]
        if kind == "create" or not held:
            result = await outcome(service.create_session(**key, state=state()))
            if isinstance(result, Session):
                held = []  # Going by this clock, SQLite would take an old object for the new one.
        elif kind == "get":
            config = GetSessionConfig(
                num_recent_events=pick.choice([None, None, 0, 2]),
                after_timestamp=pick.choice([None, None, 5e9 + step / 2]),
            )
            result = await service.get_session(**key, config=config)
        elif kind == "append":
            session = pick.choice(held[-2:])
            event = Event(
                id=f"e{step}",
                timestamp=5e9 + step,
                author=pick.choice(["user", "agent"]),
                partial=pick.random() < 0.1,
                content=types.Content(parts=pick.sample(PARTS, pick.randrange(3))),
                actions=EventActions(state_delta=state()),
            )
            result = await outcome(service.append_event(session, event)), plain(session)
        elif kind == "list":
            listed = await service.list_sessions(**user | pick.choice([{}, {"user_id": None}]))
            result = [*map(plain, listed.sessions)], await service.get_user_state(**user)
        else:
            result = await service.delete_session(**key)
        if isinstance(result, Session):
            held.append(result)
            result = plain(result)
        results.append((kind, result))
    return results


@pytest.mark.parametrize(("seed", "odds"), [(1, 0), (2, 0.08)])
async def test_random_operations_match_sqlite(seed, odds, new_service, transport, tmp_path):
    faulty = FaultyTransport(transport, drop=odds, lose_reply=odds, seed=seed)
    expected = await random_operations(SqliteSessionService(str(tmp_path / "db")), seed, 90)
    found = await random_operations(new_service(faulty), seed, 90)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == theirs
    assert bool(faulty.faults) == bool(odds)


class Model(BaseLlm):
    """Calls the tool when it is asked for the weather, and notes what it is given."""

    model: str = "fake"
    inputs: list

    async def generate_content_async(self, llm_request, stream=False):
        contents = [content.model_dump(exclude_none=True) for content in llm_request.contents]
        self.inputs.append((llm_request.config.system_instruction, contents))
        part = types.Part(text=f"Answer {len(self.inputs)}")
        if llm_request.contents[-1].parts[0].text == "Weather?":
            part = types.Part.from_function_call(name="weather", args={"city": "Oslo"})
        yield LlmResponse(content=types.Content(role="model", parts=[part]))


def weather(city: str, tool_context):
    """Tells the weather."""
    tool_context.state["asked"] = tool_context.state.get("asked", 0) + 1
    return {"sky": "clear"}


class Chat:
    def __init__(self, service, *, compacts=False):
        self.model = Model(inputs=[])
        agent = LlmAgent(name="bot", model=self.model, instruction="{asked?}", tools=[weather])
        compaction = EventsCompactionConfig(
            compaction_interval=2, overlap_size=0, summarizer=LlmEventSummarizer(Model(inputs=[]))
        )
        app = App(
            name="shop", root_agent=agent, events_compaction_config=compaction if compacts else None
        )
        self.runner = Runner(app=app, session_service=service, auto_create_session=True)

    async def say(self, text):
        run = self.runner.run_async(user_id="ann", session_id="s", new_message=said(text).content)
        return [event async for event in run]

    @property
    def last_input(self):
        return json.dumps(self.model.inputs[-1][1])


@pytest.mark.parametrize("compacts", [False, True])
async def test_a_model_gets_what_it_gets_on_sqlite(compacts, new_service, lossy, tmp_path):
    async def talk(service):
        chat = Chat(service, compacts=compacts)
        for text in ["Weather?", "Thanks", "Weather?"]:
            events = await chat.say(text)
        await chat.runner.rewind_async(
            user_id="ann", session_id="s", rewind_before_invocation_id=events[0].invocation_id
        )
        await chat.say("Weather?")
        return chat.model.inputs

    expected = await talk(SqliteSessionService(str(tmp_path / "db")))
    assert await talk(new_service(lossy)) == expected
    assert len(expected) == 7


async def test_the_thread_shows_what_was_said_and_keeps_it_from_the_servers_llm(
    service, store, raw
):
    await Chat(service).say("Weather?")
    session = await service.get_session(**KEY)
    secret = types.Part.from_function_call(name="adk_request_credential", args={"key": "k"})
    content = types.Content(parts=[*PARTS[1:3], secret])
    await service.append_event(session, Event(author="bot", content=content))
    heard = types.Transcription(text="Spoken")
    await service.append_event(session, Event(author="user", input_transcription=heard))

    question, call, result, answer, mixed, spoken = await shown(store)
    assert question == ("user", (TextPart("Weather?"),))
    assert (call[0], call[1][0].args) == ("assistant", {"city": "Oslo"})
    assert (result[0], result[1][0].output) == ("tool", {"sky": "clear"})
    assert result[1][0].call_id == call[1][0].id
    assert answer == ("assistant", (TextPart("Answer 2"),))
    assert list(map(type, mixed[1])) == [ReasoningPart, ImagePart]
    assert spoken == ("user", (TextPart("Spoken"),))
    assert not [b for row in stored_rows(raw, THREAD) for b in row["content"] if b.get("text")]


async def test_other_writers_messages_reach_the_model(service, store, frontend_messages):
    chat = Chat(service)
    await store.append_messages(THREAD, frontend_messages)
    assert await service.get_session(**KEY) is None
    await chat.say("Hello")
    assert all(word in chat.last_input for word in ["From the web", "Rome", "clear", "Hello"])
    await store.compact(THREAD, "They met", through=(await store.load_history(THREAD))[-1].id)
    await chat.say("Again")
    assert "They met" in chat.last_input
    assert "Rome" not in chat.last_input


async def test_another_writers_message_does_not_end_a_run(new_service, store, overtaken):
    session = await new_service().create_session(**KEY)
    note = ChatMessage.user("Meanwhile")
    service = new_service(overtaken(lambda: store.append_messages(THREAD, [note]), is_append))
    await service.append_event(session, said("One", {"n": 1}))
    await service.append_event(session, said("Two"))
    loaded = await service.get_session(**KEY)
    assert (texts(loaded), loaded.state) == (["Meanwhile", "One", "Two"], {"n": 1})


async def test_removed_and_edited_text_reaches_no_model_and_the_state_stays(service, store, raw):
    chat = Chat(service, compacts=True)
    await chat.say("My secret")
    call, _, answer = await chat.say("Weather?")
    stale = await service.get_session(**KEY)
    assert stale.events[-1].actions.compaction
    await store.remove_messages(THREAD, [stale.events[0].id, call.id])
    message = next(m for m in await store.load_history(THREAD) if m.id == answer.id)
    await store.update_message(THREAD, attrs.evolve(message, content="Redacted"))
    await service.append_event(stale, said("Late"))

    session = await service.get_session(**KEY, config=GetSessionConfig(num_recent_events=2))
    assert (texts(session), session.events[0].author) == (["Redacted", "Late"], "bot")
    assert session.state == {"asked": 1}
    chat = Chat(service)
    await chat.say("Go on")
    assert "Redacted" in chat.last_input
    for gone in ["My secret", "Answer 3", "Oslo", "compacted_content"]:
        assert gone not in chat.last_input + json.dumps(stored_rows(raw, THREAD), default=str)


@pytest.mark.both_editions
async def test_racing_creates_and_appends_have_one_winner(new_service):
    services = [new_service() for _ in range(4)]

    async def race(calls, refusal):
        results = await asyncio.gather(*map(outcome, calls))
        [winner] = [n for n, result in enumerate(results) if result is not refusal]
        session = await new_service().get_session(**KEY)
        assert session.state == dict.fromkeys(["n", "user:n", "app:n"], winner)
        return session

    states = [dict.fromkeys(["n", "user:n", "app:n"], n) for n in range(4)]
    creates = [one.create_session(**KEY, state=s) for one, s in zip(services, states, strict=True)]
    session = await race(creates, AlreadyExistsError)
    for count in (1, 2):
        # No comparison of times would tell these apart.
        events = [said("Mine", state, timestamp=1) for state in states]
        copies = [session.model_copy(deep=True) for _ in services]
        appends = map(MemoryLayerSessionService.append_event, services, copies, events)
        session = await race(appends, StaleSessionError)
        assert len(session.events) == count


@pytest.mark.both_editions
async def test_sessions_that_change_shared_state_at_once_lose_nothing(new_service):
    async def count(name):
        service = new_service()
        session = await service.create_session(**USER, session_id=name)
        for n in range(6):
            await service.append_event(session, said("x", {f"user:{name}{n}": n, f"app:{name}": n}))

    await asyncio.gather(*map(count, "abc"))
    state = (await new_service().create_session(**KEY)).state
    users = {f"user:{name}{n}": n for name in "abc" for n in range(6)}
    assert state == users | {f"app:{name}": 5 for name in "abc"}


async def test_one_object_takes_appends_at_once_and_works_behind_adks_buffer(service):
    session = await service.create_session(**KEY)
    await asyncio.gather(*(service.append_event(session, said(text)) for text in "abc"))
    async with BufferedSessionService(service) as buffered:
        for text in "de":
            await buffered.append_event(session, said(text))
    assert texts(await service.get_session(**KEY)) == list("abcde")


async def test_an_object_made_from_json_is_judged_by_its_time(service):
    text = (await service.create_session(**KEY)).model_dump_json()
    await service.append_event(Session.model_validate_json(text), said("One"))
    with pytest.raises(StaleSessionError):
        await service.append_event(Session.model_validate_json(text), said("Two"))


@pytest.mark.parametrize("failing", [0, 1, 2])
async def test_an_append_that_failed_at_any_write_can_be_repeated(failing, new_service, transport):
    async def send(request):
        response = await transport.send(request)
        if request.method != "GET" and script and script.pop(0):
            raise TransportError("the network is down", permanent=True)
        return response

    script, service = [], new_service(Via(send), retry=ONCE)
    await new_service().create_session(**KEY, state={"user:n": 0, "app:n": 0})
    session, event = await service.get_session(**KEY), said("x", {"n": 1, "user:n": 1, "app:n": 1})
    script += [False] * failing + [True]
    with pytest.raises(TransportError):
        await service.append_event(session, event)
    await service.append_event(session, event)
    assert await new_service().get_session(**KEY) == session
    assert (texts(session), session.state) == (["x"], event.actions.state_delta)


async def append_and_die(new_service, transport, state):
    """Store an event, as a process does that is killed before it has written the shared state."""

    async def send(request):
        if request.method != "GET" and "." in request.workspace:
            raise TransportError("killed", permanent=True)
        return await transport.send(request)

    dying = new_service(Via(send), retry=ONCE)
    with pytest.raises(TransportError, match="killed"):
        await dying.append_event(await dying.get_session(**KEY), said("x", state))


@pytest.mark.parametrize("scope", ["user", "app"])
async def test_shared_state_is_not_lost_with_a_process_that_dies_after_its_event(
    scope, new_service, transport
):
    ours, theirs = f"{scope}:ours", f"{scope}:theirs"
    other = await new_service().create_session(**USER, session_id="other", state={ours: 0})
    await new_service().create_session(**KEY)
    await append_and_die(new_service, transport, {ours: 1, theirs: 1})
    await new_service().append_event(other, said("Later", {theirs: 2}))

    service, expected = new_service(), {ours: 1, theirs: 2}
    session = await service.get_session(**KEY)
    assert session.state == expected
    await service.append_event(session, said("Go on"))
    assert (await service.get_session(**USER, session_id="other")).state == expected


async def test_shared_state_that_was_written_is_not_written_again(new_service):
    await new_service().create_session(**KEY, state={"user:on": True, "app:on": True})
    off = {"user:on": False, "app:on": False}
    await new_service().create_session(**USER, session_id="other", state=off)
    session = await new_service().get_session(**KEY)
    await new_service().append_event(session, said("Go on"))
    assert session.state == (await new_service().get_session(**KEY)).state == off


async def test_a_cancelled_append_still_stores_the_shared_state(new_service, overtaken):
    async def cancel():
        appending.cancel()

    session = await new_service().create_session(**KEY)
    service = new_service(overtaken(cancel, is_append))
    appending = asyncio.ensure_future(service.append_event(session, said("x", {"user:n": 1})))
    with pytest.raises(asyncio.CancelledError):
        await appending
    assert await service.get_user_state(**USER) == {"n": 1}
    assert await service.get_session(**KEY) == session


@pytest.mark.parametrize("how", ["delete_thread", "delete_history"])
async def test_a_deleted_session_stays_gone(how, service, new_service, store):
    session = await service.create_session(**KEY, state={"n": 1})
    await service.append_event(session, said("Old"))
    twin = session.model_copy(deep=True)
    await getattr(store, how)(THREAD)
    with pytest.raises(SessionNotFoundError):
        await service.append_event(session, said("Late", {"user:n": 1}))
    assert await service.get_session(**KEY) is None
    assert (await service.list_sessions(**USER)).sessions == await store.load_history(THREAD) == []

    await new_service().create_session(**KEY)
    with pytest.raises(StaleSessionError):
        await service.append_event(twin, said("Later"))
    again = await service.get_session(**KEY)
    assert (again.events, again.state) == ([], {})


async def test_a_delete_that_overtakes_an_append_wins(service, new_service, overtaken, store):
    session = await service.create_session(**KEY)
    late = new_service(overtaken(lambda: service.delete_session(**KEY), is_append))
    with pytest.raises(SessionNotFoundError):
        await late.append_event(session, said("Late", {"n": 1}))
    assert await store.get_thread(THREAD) is None


async def test_bad_input_is_refused_before_anything_is_stored(service, store):
    session = await service.create_session(**KEY)
    first, second = said("One"), said("Two")
    await service.append_events(session, [first, second])
    await store.remove_messages(THREAD, [first.id])
    session = await service.get_session(**KEY)
    for event, problem in [
        (said("x", {"n": 1}, id=first.id), "stored before"),
        (said("x", {"n": 1}, id=second.id), "already has"),
        (said("x", {"n": 1, "app:big": "x" * 300_000}), "artifacts"),
    ]:
        with pytest.raises(ValueError, match=problem):
            await service.append_event(session, event)
    assert await service.get_session(**KEY) == session
    with pytest.raises(ValueError, match="user_id must be text"):
        await service.create_session(app_name="shop", user_id=None)


async def test_costs_do_not_grow_with_a_session(new_service, transport):
    meter = Meter(transport)
    service = new_service(meter)
    chat = Chat(service)
    session = await service.create_session(**KEY, state={"first": 1, "user:n": 1, "app:n": 1})
    for n in range(100):
        await service.append_event(session, said(f"Text {n}", {"n": n} if n % 7 == 0 else {}))
    await chat.say("Weather?")

    meter.reset()
    await chat.say("Weather?")
    assert len(meter.requests) <= 20
    assert meter.bytes < 120_000
    meter.reset()
    [listed] = (await new_service(meter).list_sessions(**USER)).sessions
    assert listed.state == {"first": 1, "n": 98, "asked": 2, "user:n": 1, "app:n": 1}
    assert len(meter.requests) <= 5
    assert meter.bytes < 50_000
    recent = await new_service().get_session(**KEY, config=GetSessionConfig(num_recent_events=0))
    assert recent == listed
    del session
    gc.collect()
    assert len(service._tails) == 0


ODD = ["a", "A", "a:b", "a~3Ab", "a%3Ab", "", " ", "../a", "a\0", "\ud800", "\ufffd"]


@pytest.mark.parametrize("authority", [None, Authority(grant_id="grant", subject_id="worker")])
async def test_users_with_odd_ids_are_kept_apart(authority, new_service):
    service = new_service(authority=authority)
    owners = [{"app_name": "x", "user_id": name} for name in ODD if name != "\ud800"]
    owners += [{"app_name": "x:a", "user_id": "b"}]
    for number, owner in enumerate(owners):
        await service.create_session(**owner, session_id="s", state={"n": number, "user:n": number})
    for number, owner in enumerate(owners):
        [session] = (await service.list_sessions(**owner)).sessions
        assert session.state == {"n": number, "user:n": number}
    await service.delete_user(**owners[0])
    assert await service.get_user_state(**owners[0]) == {}
    left = (await service.list_sessions(app_name="x")).sessions
    assert [session.user_id for session in left] == [one["user_id"] for one in owners[1:-1]]
    assert len({service.thread_id(app_name="x", user_id=n, session_id="s") for n in ODD}) == len(
        ODD
    )


async def test_the_servers_users_share_only_the_apps_state_and_can_be_erased(user_client):
    ann, bob = user_client("ann"), user_client("bob")
    anns, bobs = MemoryLayerSessionService(ann), MemoryLayerSessionService(bob)
    session = await anns.create_session(**KEY, state={"n": 1, "user:n": 2, "app:n": 3})
    await anns.append_event(session, said("Mine"))
    assert [thread.id for thread in await ann.list_threads().collect()] == [THREAD]
    assert (await bobs.create_session(**KEY)).state == {"app:n": 3}

    await erase_user(ann)
    with pytest.raises(SessionNotFoundError):
        await anns.append_event(session, said("Late"))
    assert await anns.get_user_state(**USER) == {}
    assert await bobs.get_session(**KEY)


async def test_a_backup_restores_sessions_and_all_state(service, store, server, workspace):
    session = await service.create_session(**KEY, state={"n": 1, "user:n": 2, "app:n": 3})
    await service.append_event(session, Event(author="bot", content=types.Content(parts=PARTS)))
    file = io.StringIO()
    await export_workspace(store, file)
    create_workspace(server.url, f"{workspace}-copy")
    copy = store.using(workspace=f"{workspace}-copy")
    await import_workspace(copy, io.StringIO(file.getvalue()))
    assert await MemoryLayerSessionService(copy).get_session(**KEY) == await service.get_session(
        **KEY
    )
