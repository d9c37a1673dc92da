"""A server as people run it: with users, and with an LLM, whose part a script plays here."""

import json
import re
import threading
from pathlib import Path
from typing import ClassVar

import pytest

from tests.model_endpoint import model_endpoint
from tests.support import local_server


def answer(instructions, prompt):
    """Split a text into its sentences, distil what users said, and summarise by repeating."""
    if "fact decomposition assistant" in instructions:
        sentences = re.split(r"(?<=\.)\s+", prompt.split("---")[1].strip())
        return json.dumps([{"content": f"Fact: {sentence}"} for sentence in sentences])
    if "conversation excerpt" in instructions:
        said = dict.fromkeys(re.findall(r"^user: (.*)", prompt, re.M))
        return json.dumps([{"content": text, "type": "semantic"} for text in said])
    return prompt[-200:]


class ScriptedModel:
    """`prompts` has all that it was asked. It answers only while `running` is set."""

    prompts: ClassVar = []
    running = threading.Event()

    @classmethod
    def respond(cls, request):
        messages = request["messages"]
        cls.prompts.append(messages[-1]["content"])
        cls.running.wait(60)
        text = answer(messages[0]["content"], messages[-1]["content"])
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        return {"model": "script", "choices": [choice], "usage": usage}


@pytest.fixture
def llm():
    ScriptedModel.prompts.clear()
    yield ScriptedModel
    ScriptedModel.running.set()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    ScriptedModel.running.set()
    folder = tmp_path_factory.mktemp("llm-server")
    with model_endpoint(ScriptedModel.respond) as port:
        env = {
            "MEMORYLAYER_LLM_PROFILE_DEFAULT_PROVIDER": "openai",
            "MEMORYLAYER_LLM_PROFILE_DEFAULT_BASE_URL": f"http://127.0.0.1:{port}",
            "MEMORYLAYER_LLM_PROFILE_DEFAULT_MODEL": "script",
            "MEMORYLAYER_LLM_PROFILE_DEFAULT_API_KEY": "none",
            "NO_PROXY": "127.0.0.1",
            "PYTHONPATH": str(Path(__file__).with_name("watch")),
            "ROLLBACK_LOG": str(folder / "rollbacks"),
        }
        with local_server(folder, env=env) as started:
            started.database, started.rollbacks = folder / "memorylayer.db", folder / "rollbacks"
            yield started


@pytest.fixture(autouse=True)
def rollbacks(server):
    """Gives the rollbacks since it was last asked. One that nobody asks about fails the test."""

    def take():
        noted = server.rollbacks.read_text()
        server.rollbacks.write_text("")
        return noted

    server.rollbacks.write_text("")
    yield take
    assert take() == ""
