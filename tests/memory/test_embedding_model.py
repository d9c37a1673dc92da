"""The manual's settings for an embedding model, with a script in the model's place."""

import contextlib
import json
import re
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from memorylayer_client import HttpTransport, Recaller
from tests.memory.helpers import texts
from tests.support import Meter, local_server

pytestmark = pytest.mark.anyio
PAGE = Path(__file__).parents[2] / "docs" / "recall.md"


def embed(text):
    """Texts about cars point one way, and all others at right angles to that."""
    vector = [0.0] * 384
    vector[0 if re.search("car|Honda|машина", text) else 1] = -1.0
    return vector


class ScriptedEmbedder(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
        vectors = map(embed, [asked] if isinstance(asked, str) else asked)
        data = [{"index": n, "embedding": vector} for n, vector in enumerate(vectors)]
        body = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def url(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedEmbedder) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        page = PAGE.read_text().replace(":8081/", f":{model.server_port}/")
        env = dict(re.findall(r'"(MEMORYLAYER_\w+)": "(.*)"', page))
        with local_server(tmp_path, env=env | {"NO_PROXY": "127.0.0.1"}) as server:
            yield server.url
        model.shutdown()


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
