"""The web chat example, as its users meet it: in Chromium, with its agent and the real server."""

import contextlib
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import anyio.from_thread
import httpx
import pytest

from memorylayer_client import ChatMessage, FeedbackPart, HttpTransport, Store
from tests.support import Via, free_port, is_write, numbered, texts

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

EXAMPLE = Path(__file__).parent.parent / "examples" / "web_chat"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class App:
    """The example's process. It can be stopped, and started again at the same address."""

    def __init__(self, server_url):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.command = [sys.executable, EXAMPLE / "app.py", str(port)]
        self.env = os.environ | {"MEMORYLAYER_URL": server_url}

    def __enter__(self):
        self.process = subprocess.Popen(self.command, env=self.env, start_new_session=True)
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                httpx.get(self.url, verify=False)
                return self
            time.sleep(0.1)
        raise AssertionError("the app did not start")

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def dead(self):
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


class Tab:
    def __init__(self, page):
        self.page = page
        self.agrees = True
        self.box = page.get_by_label("Message", exact=True)
        self.messages = page.locator("article")
        self.texts = page.locator("article p")
        self.questions = page.locator("article.user p")
        self.answers = page.get_by_text("That was")
        self.pending = page.locator("#pending bdi")
        self.draft = page.locator("article[aria-busy=true]")
        self.problem = page.get_by_role("alert")
        self.log = page.get_by_role("log")

    @property
    def thread(self):
        return self.page.url.partition("#")[2]

    def say(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def begin_edit(self, text):
        self.page.get_by_role("button", name="Edit").first.click()
        self.page.get_by_role("dialog").get_by_role("textbox").fill(text)

    def link(self, thread_id):
        return self.page.locator(f'nav a[href="#{thread_id}"]')

    def hold_writes(self, address="**/messages"):
        """Return the list that collects the requests which it sends, for the test to let go."""
        held = []
        self.page.route(address, lambda route: held.append(route))
        return held

    def wait_for(self, condition):
        for _ in range(600):
            if condition():
                return
            self.page.wait_for_timeout(50)
        raise AssertionError("it did not happen")


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as running:
        yield running.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture(scope="module")
def app(server):
    with App(server.url) as running:
        yield running


@pytest.fixture
def open_tab(browser, app):
    def open_one(thread_id="", url=app.url):
        tab = Tab(page := context.new_page())
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: dialog.accept() if tab.agrees else dialog.dismiss())
        page.goto(f"{url}/#{thread_id}")
        return tab

    errors = []
    with browser.new_context(viewport={"width": 960, "height": 600}) as context:
        yield open_one
    assert not errors


@pytest.fixture(scope="module")
def portal():
    """Playwright has this thread's event loop, so the Store runs on another."""
    with anyio.from_thread.start_blocking_portal() as opened:
        yield opened


@pytest.fixture(scope="module")
def direct(server, portal):
    with portal.wrap_async_context_manager(HttpTransport(server.url)) as transport:
        yield transport


@pytest.fixture
def elsewhere(direct, portal):
    """Calls a method of a Store in the example's workspace, as another process would."""
    store = Store(direct, workspace="web-chat")
    return lambda method, *args: portal.call(getattr(store, method), *args)


def overtaken_by(transport, change, *args):
    """A transport on which the change gets to the server just ahead of the first write."""

    async def send(request):
        if is_write(request) and pending:
            await pending.pop()(*args)
        return await transport.send(request)

    pending = [change]
    return Via(send)


def new_id():
    return f"t{uuid.uuid4().hex}"


def notices(count):
    """Messages that the agent does not answer."""
    return [ChatMessage.assistant(f"text {n}", id=f"m{n}") for n in range(1, count + 1)]


def test_two_tabs_share_a_conversation_and_its_changes(open_tab, elsewhere):
    script = "<script>window.broken=true</script><img/src=x onerror='window.broken=true'>"
    first, second = open_tab(), open_tab()
    first.say(script)
    expect(second.link(first.thread)).to_contain_text("<script>")
    second.link(first.thread).click()
    second.say("How long?")
    for tab in first, second:
        expect(tab.messages).to_have_count(4)
        expect(tab.questions).to_have_text([script, "How long?"])
        expect(tab.answers).to_have_text(["That was 2 words."] * 2)
        assert tab.page.evaluate("window.broken") is None

    first.begin_edit("Shorter now")
    first.click("Replace")
    expect(second.answers).to_have_text(["That was 2 words."])
    expect(second.questions).to_have_text(["Shorter now"])
    expect(second.messages).to_have_count(2)
    expect(second.link(second.thread)).to_have_text("Shorter now")
    expect(first.log).to_be_focused()

    first.click("Delete")
    expect(second.link(second.thread)).to_have_count(0)
    expect(second.messages).to_have_count(0)
    assert elsewhere("get_thread", second.thread) is None


def test_an_answer_grows_in_both_tabs_until_either_stops_it(open_tab, elsewhere):
    tabs = first, second = open_tab(thread_id := new_id()), open_tab(thread_id)
    first.say("word " * 200)
    for tab in tabs:
        expect(tab.draft).to_contain_text("word (3)")
    second.click("Stop")
    for tab in tabs:
        expect(tab.messages.last).to_contain_text("stopped")
        expect(tab.messages.last).to_contain_text("word (3)")
        expect(tab.page.get_by_role("button", name="Stop")).to_be_hidden()
    first.say("next")
    expect(second.answers).to_have_text(["That was 1 word."])
    statuses = [m.meta.get("reply_status") for m in elsewhere("load_history", thread_id)]
    assert statuses == [None, "stopped", None, None]


def answered(elsewhere):
    """Return the id of a thread with one question and its answer."""
    turn = [ChatMessage.user("Why", id="q"), ChatMessage.assistant("Old", id="old")]
    elsewhere("append_messages", thread_id := new_id(), turn)
    return thread_id


@pytest.mark.parametrize("action", ["Regenerate", "Replace"])
def test_of_two_tabs_that_change_a_turn_at_once_one_wins_quietly(open_tab, elsewhere, action):
    tabs, held = [open_tab(thread_id := answered(elsewhere)), open_tab(thread_id)], []
    for number, tab in enumerate(tabs):
        held.append(tab.hold_writes("**/messages/*"))
        if action == "Replace":
            tab.begin_edit(f"edit-{number}")
        tab.click(action)
    tabs[0].wait_for(lambda: all(held))
    for [route] in held:
        route.continue_()
    statuses = [route.request.response().status for [route] in held]
    assert sorted(statuses) == [204, 409]
    for tab in tabs:
        expect(tab.answers).to_have_count(1)
        expect(tab.messages).to_have_count(2)
        expect(tab.problem).to_be_empty()
    assert len(elsewhere("load_history", thread_id)) == 2
    loser = statuses.index(409)
    expect(tabs[loser].box).to_have_value(f"edit-{loser}" if action == "Replace" else "")


def test_an_open_edit_outlasts_another_tabs_regenerate(open_tab, elsewhere):
    first, second = open_tab(thread_id := answered(elsewhere)), open_tab(thread_id)
    first.begin_edit("Why not")
    second.click("Regenerate")
    expect(first.answers).to_have_text(["That was 1 word."])
    first.click("Replace")
    expect(second.answers).to_have_text(["That was 2 words."])
    expect(second.questions).to_have_text(["Why not"])


def test_regenerate_after_five_quick_questions_redoes_one_answer(open_tab, elsewhere):
    tab = open_tab()
    tab.box.press_sequentially("a\nb\nc\nd\ne\n")
    expect(tab.answers).to_have_count(5)
    *kept, old = elsewhere("load_history", tab.thread)
    tab.click("Regenerate")
    expect(tab.page.locator(f"#m-{old.id}")).to_have_count(0)
    expect(tab.answers).to_have_count(5)
    *rest, new = elsewhere("load_history", tab.thread)
    assert (rest, new.text) == (kept, old.text)


def test_waiting_messages_are_shown_and_outlast_a_reload_as_typed_text_does(open_tab):
    tab = open_tab()
    held = tab.hold_writes()
    tab.box.press_sequentially("  \none\ntwo\nnever\nthr")
    expect(tab.pending).to_have_text(["one", "two", "never"])
    tab.click("Discard")
    tab.wait_for(lambda: held)
    held.clear()
    tab.page.reload()
    expect(tab.pending).to_have_text(["one", "two"])
    for text in "one", "two":
        tab.wait_for(lambda: held)
        assert [route.request.post_data_json["text"] for route in held] == [text]
        held.pop().continue_()
    expect(tab.questions).to_have_text(["one", "two"])
    expect(tab.pending).to_have_count(0)
    expect(tab.box).to_have_value("thr")


def test_two_quick_messages_are_each_stored_once_though_a_reply_is_lost(open_tab, elsewhere):
    tab = open_tab()
    tab.page.route("**/events?*", lambda route: None)  # Or the stream would tell it of the first.
    tab.page.reload()
    held = tab.hold_writes()
    tab.box.press_sequentially("one\ntwo\n")
    tab.wait_for(lambda: held)
    assert held[0].fetch().ok
    held.pop().abort()
    expect(tab.problem).to_contain_text("Not sent.")
    for text in "one", "two":
        tab.wait_for(lambda: held)
        assert [route.request.post_data_json["text"] for route in held] == [text]
        held.pop().continue_()
    expect(tab.pending).to_have_count(0)
    questions = [m for m in elsewhere("load_history", tab.thread) if m.role == "user"]
    assert texts(questions) == ["one", "two"]


def test_a_message_sent_while_a_long_thread_is_cleared_stays_and_is_answered(open_tab, elsewhere):
    elsewhere("append_messages", thread_id := new_id(), notices(300))
    first, second = open_tab(thread_id), open_tab(thread_id)
    expect(second.messages.last).to_contain_text("text 300")
    first.click("Clear")
    for tab, text in (second, "one"), (first, "two"):
        expect(tab.page.get_by_text("text 300")).to_have_count(0)
        tab.say(text)
    expect(first.answers).to_have_count(2)
    assert sorted(first.questions.all_inner_texts()) == ["one", "two"]
    assert len(elsewhere("load_history", thread_id)) == 4
    assert elsewhere("get_thread", thread_id).title in ("one", "two")


def test_clearing_during_an_answer_leaves_nothing_of_it(open_tab, elsewhere):
    tab = open_tab()
    tab.say("private " * 200)
    expect(tab.draft).to_contain_text("private")
    tab.click("Clear")
    expect(tab.link(tab.thread)).to_have_text("Empty thread")
    expect(tab.page.locator("body")).not_to_contain_text("private")
    # The agent takes a thread's questions in turn, so by this answer it has done with the last.
    tab.say("next")
    expect(tab.answers).to_have_text(["That was 1 word."])
    expect(tab.link(tab.thread)).to_have_text("next")
    assert len(elsewhere("load_history", tab.thread)) == 2


def test_a_clear_or_a_delete_that_is_not_confirmed_keeps_the_thread(open_tab, elsewhere):
    elsewhere("append_messages", thread_id := new_id(), notices(1))
    tab = open_tab(thread_id)
    tab.agrees = False
    tab.click("Clear")
    tab.click("Delete")
    tab.say("still here")  # The page sends its requests in order.
    expect(tab.questions).to_have_text(["still here"])
    assert texts(elsewhere("load_history", thread_id))[:2] == ["text 1", "still here"]


def test_a_prompt_and_a_rating_are_neither_shown_nor_answered(open_tab, elsewhere):
    unseen = [ChatMessage.system("Be brief."), ChatMessage.user(FeedbackPart(sentiment=1))]
    elsewhere("append_messages", thread_id := new_id(), [*unseen, ChatMessage.user("Why")])
    tab = open_tab(thread_id)
    expect(tab.answers).to_have_text(["That was 1 word."])
    expect(tab.messages).to_have_count(2)


def test_an_address_typed_with_a_percent_sign_opens_that_thread(open_tab, elsewhere):
    elsewhere("append_messages", thread_id := f"{new_id()}-100%", notices(1))
    expect(open_tab(thread_id).texts).to_have_text(["text 1"])


def test_an_edit_ends_the_answer_to_the_old_text(open_tab, elsewhere):
    tab = open_tab()
    tab.say("old " * 200)
    expect(tab.draft).to_contain_text("old")
    tab.begin_edit("new")
    tab.click("Replace")
    expect(tab.answers).to_have_text(["That was 1 word."])
    assert len(elsewhere("load_history", tab.thread)) == 2


@pytest.mark.parametrize(
    ("change", "args", "left"),
    [
        ("replace_messages", (["m1"], [ChatMessage.user("first")]), ["first"]),
        ("delete_history", (), []),
        ("delete_thread", (), []),
    ],
)
def test_an_edit_that_another_tab_overtakes_is_refused(
    direct, portal, workspace, monkeypatch, change, args, left
):
    monkeypatch.syspath_prepend(EXAMPLE)
    routes = runpy.run_path(EXAMPLE / "app.py")["app"]
    store = Store(direct, workspace=workspace)
    portal.call(store.append_messages, "t", numbered(1))
    overtaken = overtaken_by(direct, getattr(store, change), "t", *args)
    routes.state.store = Store(overtaken, workspace=workspace)
    url = "http://app/threads/t/messages/m1"
    request = httpx.Request("PUT", url, json={"id": "a", "text": "second"})
    assert portal.call(httpx.ASGITransport(routes).handle_async_request, request).status_code == 409
    assert texts(portal.call(store.load_history, "t")) == left


def test_a_busy_thread_does_not_hold_up_another(open_tab, elsewhere):
    elsewhere("append_messages", busy := new_id(), numbered(30))
    tab = open_tab()
    tab.say("Me too")
    expect(tab.answers).to_have_count(1)
    assert 30 < len(elsewhere("load_history", busy)) < 60
    elsewhere("delete_history", busy)


def test_a_dropped_connection_is_shown_and_resumed_with_only_what_changed(app, open_tab, elsewhere):
    elsewhere("append_messages", thread_id := new_id(), notices(3))
    tab = open_tab(thread_id)
    expect(tab.messages).to_have_count(3)
    tab.messages.first.evaluate("article => article.title = 'kept'")
    with app.dead():
        expect(tab.problem).to_have_text("The chat server cannot be reached. Reconnecting…")
        tab.say("lost?")
        expect(tab.pending).to_have_text(["lost?"])
        elsewhere("update_message", thread_id, ChatMessage.assistant("changed", id="m2"))
        elsewhere("replace_messages", thread_id, ["m3"], [ChatMessage.assistant("new")])
        expect(tab.messages).to_have_count(3)
    expect(tab.answers).to_have_count(1)
    assert tab.texts.all_inner_texts()[:4] == ["text 1", "changed", "new", "lost?"]
    expect(tab.messages.first).to_have_attribute("title", "kept")
    expect(tab.problem).to_be_empty()


def test_a_dead_store_is_not_shown_as_an_empty_conversation(open_tab):
    with App(f"http://127.0.0.1:{free_port()}") as stranded:
        tab = open_tab(url=stranded.url)
        expect(tab.problem).to_have_text("The message store is not answering. Reconnecting…")
        assert tab.page.evaluate("getComputedStyle(log, '::after').content") == "none"


def test_a_reader_scrolls_back_to_the_start_and_is_left_there(open_tab, elsewhere):
    elsewhere("append_messages", thread_id := new_id(), notices(110))
    tab = open_tab(thread_id)
    expect(tab.texts.last).to_have_text("text 110")
    tab.box.fill("A draft\nof\nmany\nlines")
    expect(tab.messages.last).to_be_in_viewport(ratio=1)
    tab.wait_for(lambda: tab.page.evaluate("view.scrollTop = -1e6, !!log.children['m-m1']"))
    top = tab.messages.first.bounding_box()["y"]
    elsewhere("append_messages", thread_id, notices(111)[-1:])
    expect(tab.texts).to_have_text(texts(notices(111)))
    assert tab.messages.first.bounding_box()["y"] == pytest.approx(top, abs=1)
    elsewhere("delete_history", thread_id)
    expect(tab.messages).to_have_count(0)


def test_choosing_a_thread_keeps_the_focus_and_each_draft(open_tab, elsewhere):
    one, other = new_id(), new_id()
    for thread_id in one, other:
        elsewhere("append_messages", thread_id, notices(1))
    tab = open_tab(one)
    tab.box.fill("a draft")
    tab.link(other).press("Enter")
    expect(tab.link(other)).to_have_attribute("aria-current", "page")
    expect(tab.box).to_be_empty()
    elsewhere("rename_thread", one, "Renamed")
    expect(tab.link(one)).to_have_text("Renamed")
    expect(tab.link(other)).to_be_focused()
    tab.link(one).press("Enter")
    expect(tab.box).to_have_value("a draft")


def test_the_message_box_is_one_tab_from_a_long_list(open_tab, elsewhere):
    names = [elsewhere("create_thread", f"Thread {n}").id for n in range(30)]
    tab = open_tab(names[-1])
    tab.link(names[-1]).press("ArrowDown")
    expect(tab.page.locator("nav a[aria-current] + a")).to_be_focused()
    tab.link(names[-1]).press("Tab")
    expect(tab.box).to_be_focused()


def test_a_phone_has_room_to_type_and_shows_titles_whole_in_their_direction(open_tab):
    tab = open_tab()
    tab.page.set_viewport_size({"width": 390, "height": 780})
    tab.page.get_by_role("button", name="New thread").dblclick()
    tab.say("שלום, מה שלומך היום? This title is long enough to wrap!")
    link = tab.link(tab.thread)
    expect(link).to_contain_text("wrap!")
    expect(tab.page.get_by_role("link", name="Empty thread")).to_have_count(0)
    expect(tab.page.get_by_role("button", name="Stop")).to_be_visible()
    assert tab.box.bounding_box()["width"] > 260
    assert link.evaluate("link => link.scrollWidth <= link.clientWidth")
    for text in link, tab.questions:
        expect(text).to_have_css("direction", "rtl")


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "messages", '{"id": "a", "text": " \\n"}', 400),
        ("POST", "messages", '["text"]', 400),
        ("POST", "messages", "{", 400),
        ("PUT", "messages/gone", '{"id": "a", "text": "again"}', 409),
        ("POST", "messages/gone", "", 409),
        ("GET", "messages?token=made-up", "", 400),
    ],
)
def test_a_bad_request_is_refused_and_stores_nothing(app, elsewhere, method, path, body, status):
    url = f"{app.url}/threads/{(thread_id := new_id())}/{path}"
    assert httpx.request(method, url, content=body, timeout=60, verify=False).status_code == status
    assert elsewhere("get_thread", thread_id) is None


def test_ctrl_c_stops_it_without_a_traceback_while_a_tab_is_open(server, capfd):
    with App(server.url) as own, httpx.stream("GET", f"{own.url}/threads/t/events", timeout=60):
        os.killpg(own.process.pid, signal.SIGINT)
        assert own.process.wait(60) == 0
    assert "Traceback" not in capfd.readouterr().err


def test_without_an_address_it_starts_a_server_in_the_data_folder_or_says_why_not(tmp_path):
    (taken := tmp_path / "a-file").touch()
    command = [sys.executable, EXAMPLE / "app.py", "--data-dir", taken]
    env = os.environ | {"MEMORYLAYER_URL": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert done.stderr.startswith("the server could not be started") and "a-file" in done.stderr
