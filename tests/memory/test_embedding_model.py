"""The manual's settings for an embedding model, with a script in the model's place."""

import contextlib
import re
import sqlite3
from pathlib import Path

import pytest

from memorylayer_client import HttpTransport, Recaller
from tests.memory.helpers import texts
from tests.model_endpoint import model_endpoint
from tests.support import Meter, local_server

pytestmark = pytest.mark.anyio
PAGE = Path(__file__).parents[2] / "docs" / "recall.md"


def embed(text):
    """Texts about cars point one way, and all others at right angles to that."""
    vector = [0.0] * 384
    vector[0 if re.search("car|Honda|машина", text) else 1] = -1.0
    return vector


def embeddings(request):
    texts = [request["input"]] if isinstance(request["input"], str) else request["input"]
    return {"data": [{"index": n, "embedding": embed(text)} for n, text in enumerate(texts)]}


@pytest.fixture
def url(tmp_path):
    with model_endpoint(embeddings) as port:
        page = PAGE.read_text().replace(":8081/", f":{port}/")
        env = dict(re.findall(r'"(MEMORYLAYER_\w+)": "(.*)"', page))
        with local_server(tmp_path, env=env | {"NO_PROXY": "127.0.0.1"}) as server:
            yield server.url


async def test_a_model_matches_by_meaning_and_spares_a_listing_of_the_workspace(url, tmp_path):
    async with HttpTransport(url) as transport:
        recaller = Recaller(meter := Meter(transport), workspace="w")
        for text in ("drives a 2019 Honda", "likes tea"):
            await recaller.remember(text)
        assert await texts(recaller, "What car does she have?") == ["drives a 2019 Honda"]
        meter.reset()
        assert await texts(recaller, "машина") == ["drives a 2019 Honda"]
        assert len(meter.requests) <= 3
        for status in ("active", "archived"):
            with contextlib.closing(sqlite3.connect(tmp_path / "memorylayer.db")) as db, db:
                db.execute("UPDATE memories SET status = ?", [status])
            fresh = Recaller(transport, workspace="w")
            context = await fresh.context("What car does she have?", max_tokens=100)
            assert context.splitlines()[2:-1] == ['"drives a 2019 Honda"']
