"""The server's chat routes, statement by statement. test_model.py holds it to the real server.

Like the real one, it has a single database connection that all requests share. Requests take turns
on it, one statement each. Any commit commits what all have written, and a rollback undoes that.
"""

import json
from datetime import UTC, datetime, timedelta
from itertools import count
from types import SimpleNamespace
from urllib.parse import unquote

from memorylayer_client import Response

EPOCH = datetime(2026, 1, 1, tzinfo=UTC)
FAILURES = {
    "append": "Failed to append messages",
    "read": "Failed to get messages",
    "delete_row": "Failed to delete message",
}


class Model:
    def __init__(self, clock):
        self.clock, self.numbers = clock, count(1)
        self.threads = {}  # By (user, id). Records are replaced, never changed.
        self.rows = {}  # By row id, in the order inserted.
        self.committed = {}, {}

    def now(self):
        time = EPOCH + timedelta(seconds=self.clock(), microseconds=next(self.numbers))
        return time.isoformat().replace("+00:00", "Z")

    def commit(self):
        self.committed = dict(self.threads), dict(self.rows)

    def roll_back(self):
        self.threads, self.rows = map(dict, self.committed)

    def route(self, request):
        """Return the handler's name, the thread's key, and the row's id if there is one."""
        _, _, _, *rest = map(unquote, request.path.split("/"))
        key = request.authority and request.authority.subject_id, rest[0] if rest else None
        name = {
            ("GET", 0): "list_threads",
            ("GET", 1): "get_thread",
            ("DELETE", 1): "delete_thread",
            ("GET", 2): "read",
            ("POST", 2): "restore" if rest[-1:] == ["restore"] else "append",
            ("DELETE", 3): "delete_row",
        }[request.method, len(rest)]
        return name, key, rest[-1] if rest else None

    def serve(self, request):
        """A generator that yields between statements, and returns the reply."""
        name, key, row_id = self.route(request)
        query = dict(request.query)
        status, body = yield from getattr(self, name)(key, row_id, query, request.body)
        return Response(status, {}, b"" if body is None else json.dumps(body).encode())

    def failure(self, request):
        detail = FAILURES.get(self.route(request)[0], "Failed")
        return Response(500, {}, json.dumps({"detail": detail}).encode())

    def missing(self, key):
        return 404, {"detail": f"Thread {key[1]} not found"}

    def rows_of(self, key):
        thread = self.threads.get(key)
        rows = [row for row in self.rows.values() if thread and row.thread == thread["row_id"]]
        return sorted(rows, key=lambda row: row.json["message_index"])

    def append(self, key, _row_id, query, body):
        refusal = 500, {"detail": FAILURES["append"]}
        exists = key in self.threads
        yield
        if not exists:
            if key in self.threads:
                return refusal
            self.threads[key] = self.new_thread(key, query["workspace_id"])
            yield
            self.commit()
            yield
        if not (thread := self.threads.get(key)):
            return 404, {
                "detail": f"Thread {key[1]} not found in workspace {query['workspace_id']}"
            }
        yield
        now, stored = self.now(), []
        for index, row in enumerate(json.loads(body)["messages"], thread["message_count"]):
            row_id = row.get("id") or f"msg_{next(self.numbers)}"
            if row_id in self.rows or self.threads.get(key, {}).get("row_id") != thread["row_id"]:
                return refusal
            blocks = [{"text": None, "data": None, **block} for block in row["content"]]
            own = {"id": row_id, "thread_id": key[1], "message_index": index, "created_at": now}
            stored.append({"metadata": {}, **row, **own, "content": blocks})
            self.rows[row_id] = SimpleNamespace(thread=thread["row_id"], json=stored[-1])
            yield
        if self.threads.get(key, {}).get("row_id") == thread["row_id"]:
            total = thread["message_count"] + len(stored)
            self.threads[key] = {**self.threads[key], "message_count": total, "updated_at": now}
        yield
        self.commit()
        yield
        total = self.threads[key]["message_count"] if key in self.threads else len(stored)
        return 201, {"messages": stored, "thread_id": key[1], "new_message_count": total}

    def read(self, key, _row_id, query, _body):
        if not (thread := self.threads.get(key)):
            return self.missing(key)
        yield
        seen = self.threads.get(key, {}).get("row_id")
        yield
        rows = self.rows_of(key) if self.threads.get(key, {}).get("row_id") == seen else []
        after = int(query.get("after_index", -1))
        rows = [row.json for row in rows if row.json["message_index"] > after]
        rows = rows[::-1] if query.get("order") == "desc" else rows
        page = rows[int(query.get("offset", 0)) :][: int(query.get("limit", 100))]
        return 200, {"messages": page, "thread_id": key[1], "total_count": thread["message_count"]}

    def delete_row(self, key, row_id, _query, _body):
        thread, found = self.threads.get(key), False
        yield
        if thread:
            if found := row_id in self.rows and self.rows[row_id].thread == thread["row_id"]:
                del self.rows[row_id]
            yield
            self.commit()
        if found:
            return 204, None
        return 404, {"detail": f"Message {row_id} not found in thread {key[1]}"}

    def delete_thread(self, key, _row_id, _query, _body):
        if not (thread := self.threads.get(key)):
            return self.missing(key)
        for _ in range(2):  # The messages, and then the thread with any that came in between.
            yield
            self.rows = {k: row for k, row in self.rows.items() if row.thread != thread["row_id"]}
        if found := self.threads.get(key, {}).get("row_id") == thread["row_id"]:
            del self.threads[key]
        yield
        self.commit()
        return (204, None) if found else self.missing(key)

    def restore(self, key, *rest):
        yield
        self.commit()
        return (yield from self.get_thread(key, *rest))

    def get_thread(self, key, *_):
        yield
        return (200, {"thread": self.threads[key]}) if key in self.threads else self.missing(key)

    def list_threads(self, key, _row_id, query, _body):
        yield
        threads = [one for (user, _), one in self.threads.items() if key[0] in (None, user)]
        threads = [] if "parent_thread" in query else threads
        threads.sort(key=lambda one: datetime.fromisoformat(one["updated_at"]), reverse=True)
        page = threads[int(query.get("offset", 0)) :][: int(query.get("limit", 50))]
        return 200, {"threads": page, "total_count": len(page)}

    def new_thread(self, key, workspace):
        now = self.now()
        return {
            **dict.fromkeys(["parent_thread", "hidden_at", "expires_at", "idle_action"]),
            "id": key[1],
            "title": key[1],
            "user_id": key[0],
            "tenant_id": "_default",
            "workspace_id": workspace,
            "metadata": {},
            "message_count": 0,
            "created_at": now,
            "updated_at": now,
            "row_id": next(self.numbers),
        }
