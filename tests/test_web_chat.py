import shutil
import sys
from pathlib import Path

import pytest

from tests.support import free_port, serving

EXAMPLES = Path(__file__).parent.parent / "examples"

pytestmark = pytest.mark.skipif(
    sys.version_info < (3, 12), reason="the example starts the server under its own interpreter"
)


@pytest.fixture
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def web_chat():
    port = free_port()
    with serving([sys.executable, EXAMPLES / "web_chat" / "app.py", str(port)], port) as url:
        yield url


def test_two_tabs_share_one_conversation(browser, web_chat, tmp_path):
    from playwright.sync_api import expect

    def say(tab, text):
        tab.get_by_label("Message").fill(text)
        tab.get_by_role("button", name="Send").click()

    expect.set_options(timeout=30_000)
    script = "<script>window.broken = true</script> <img src=x onerror='window.broken = true'>"
    tabs = first, second = [browser.new_page(viewport={"width": 960, "height": 600}) for _ in "12"]
    for tab in tabs:
        tab.goto(web_chat)
    say(first, "How long is this sentence?")
    second.get_by_role("link", name="How long is this sentence?").click()
    expect(second.locator("article").last).to_have_text("That was 5 words.")
    say(second, script)
    for tab in tabs:
        expect(tab.locator("article")).to_have_count(8)
        expect(tab.locator("article.user")).to_have_text(["How long is this sentence?", script])
        expect(tab.locator("code").first).to_contain_text("count_words(")
        assert tab.evaluate("window.broken") is None
    first.screenshot(path=tmp_path / "web_chat.png")
    first.get_by_role("button", name="Clear").click()
    expect(second.locator("article")).to_have_count(0)
