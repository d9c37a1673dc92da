"""Serves a small sentence-transformers model on loopback, as OpenAI's embeddings API would.

Needs `pip install sentence-transformers`. docs/recall.md shows how to point a server at it.
"""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")


class Embeddings(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        texts = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
        vectors = model.encode([texts] if isinstance(texts, str) else texts).tolist()
        data = [{"index": at, "embedding": vector} for at, vector in enumerate(vectors)]
        body = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", 8081), Embeddings) as server:
        print("Serving embeddings at http://127.0.0.1:8081/v1", flush=True)
        server.serve_forever()
