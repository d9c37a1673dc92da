"""The server's chat routes, statement by statement. test_model.py holds each edition to its server.

A handler is a generator that yields between statements, where other requests get their turn.
"""

import json
import random
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from itertools import count
from operator import attrgetter, itemgetter
from types import MappingProxyType
from urllib.parse import unquote

import attrs

from memorylayer_client import Response

EPOCH = datetime(2026, 1, 1, tzinfo=UTC)
FAILURES = {
    "append": "Failed to append messages",
    "read": "Failed to get messages",
    "delete_row": "Failed to delete message",
}
REFUSED_APPEND = 500, {"detail": FAILURES["append"]}
LONGEST_PAUSE = 40  # The most statements that PostgreSQL takes from a batch's time to its commit.

_rank = attrgetter("rank")


@attrs.frozen(eq=False)
class Row:
    thread: int  # The thread's `row_id`, which is new each time that the thread is created.
    rank: tuple  # What the edition sorts by, and then the order of insertion.
    json: dict
    text: str = attrs.field(init=False)  # Encoded once, since rows are read far more often.

    @text.default
    def _encode(self):
        return json.dumps(self.json)


def new_model(edition, clock, chance, skew=0.0):
    if edition == "sqlite":
        return SqliteModel(clock)
    if edition == "postgresql":
        return PostgresqlModel(clock, random.Random(chance.random()), skew)
    raise ValueError(f"there is no edition {edition!r}")


class Model:
    """What both editions share."""

    def __init__(self, clock):
        self.clock, self.numbers, self._insertions = clock, count(1), count()
        self.threads = {}  # By (user, id). Records are replaced, never changed.
        self._rows, self._by_thread = {}, defaultdict(list)
        self.rows = MappingProxyType(self._rows)  # By row id.

    def now(self, skew=0.0):
        time = EPOCH + timedelta(seconds=self.clock() + skew, microseconds=next(self.numbers))
        return time.isoformat().replace("+00:00", "Z")

    def commit(self):
        """Keep what a shared connection has written."""

    def roll_back(self):
        """Undo what a shared connection has written."""

    def rows_of(self, key):
        """The thread's rows by index on SQLite, and by time and then index on PostgreSQL."""
        return list(self._sorted_rows(key))

    def route(self, request):
        """Return the handler's name, the thread's key, and the row's id if there is one."""
        _, _, _, *rest = map(unquote, request.path.split("/"))
        key = request.authority and request.authority.subject_id, rest[0] if rest else None
        if request.path.startswith("/v1/threads/user/"):
            return "own_threads", key, None
        if request.path.startswith("/v1/memories"):
            return "memories", key, request.method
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
        return Response(status, {}, _encoded(body))

    def failure(self, request):
        detail = FAILURES.get(self.route(request)[0], "Failed")
        return Response(500, {}, _encoded({"detail": detail}))

    def read(self, key, _row_id, query, _body):
        if not (thread := self.threads.get(key)):
            return _missing(key)
        yield
        seen = self._row_id_of(key)
        yield
        rows = self._sorted_rows(key) if self._row_id_of(key) == seen else []
        page = self._page(rows, query)
        return 200, {"messages": page, "thread_id": key[1], "total_count": thread["message_count"]}

    def delete_row(self, key, row_id, _query, _body):
        thread, found = self.threads.get(key), False
        yield
        if thread:
            if found := row_id in self.rows and self.rows[row_id].thread == thread["row_id"]:
                self._delete(self.rows[row_id])
            yield
            self.commit()
        if found:
            return 204, None
        return 404, {"detail": f"Message {row_id} not found in thread {key[1]}"}

    def restore(self, key, *rest):
        yield
        self.commit()
        return (yield from self.get_thread(key, *rest))

    def get_thread(self, key, *_):
        yield
        return (200, {"thread": self.threads[key]}) if key in self.threads else _missing(key)

    def own_threads(self, key, *_):
        yield
        if key[0] is None:
            return 401, {"detail": "user-owned chat threads require an authenticated user identity"}
        return 200, {"threads": [], "total_count": 0}

    def memories(self, *_):
        """The model has no memories and no LLM, so its callers may use neither."""
        yield
        return 403, {"detail": "Forbidden"}

    def list_threads(self, key, _row_id, query, _body):
        yield
        threads = [one for (user, _), one in self.threads.items() if key[0] in (None, user)]
        threads = [] if "parent_thread" in query else threads
        threads.sort(key=lambda one: datetime.fromisoformat(one[self.listed_by]), reverse=True)
        page = threads[int(query.get("offset", 0)) :][: int(query.get("limit", 50))]
        return 200, {"threads": page, "total_count": len(page)}

    def _ensure_thread(self, key, workspace, skew=0.0):
        """The start of an append. It returns False to the loser of a race to create the thread."""
        exists = key in self.threads
        yield
        if exists:
            return True
        if key in self.threads:
            return False
        now = self.now(skew)
        self.threads[key] = {
            **dict.fromkeys(["parent_thread", "hidden_at", "expires_at", "idle_action"]),
            "id": key[1],
            "title": key[1],
            "user_id": key[0],
            "tenant_id": "_default",
            "workspace_id": workspace,
            "metadata": {},
            "message_count": 0,
            "last_decomposed_index": 0,
            "created_at": now,
            "updated_at": now,
            "row_id": next(self.numbers),
        }
        yield
        self.commit()
        yield
        return True

    def _new_row(self, thread, sent, index, time):
        fields = {
            "metadata": {},
            **sent,
            "id": sent.get("id") or f"msg_{next(self.numbers)}",
            "thread_id": thread["id"],
            "message_index": index,
            "created_at": time,
            "content": [{"text": None, "data": None, **block} for block in sent["content"]],
        }
        return Row(thread["row_id"], (*self._sort_key(fields), next(self._insertions)), fields)

    def _write_count(self, key, thread, stored, time):
        """Both editions add to the count that they read, whatever it has become since."""
        if self._row_id_of(key) == thread["row_id"]:
            total = thread["message_count"] + len(stored)
            self.threads[key] = {**self.threads[key], "message_count": total, "updated_at": time}

    def _appended(self, key, stored):
        total = self.threads[key]["message_count"] if key in self.threads else len(stored)
        return 201, {"messages": stored, "thread_id": key[1], "new_message_count": total}

    def _row_id_of(self, key):
        return self.threads[key]["row_id"] if key in self.threads else None

    def _sorted_rows(self, key):
        return self._by_thread.get(self._row_id_of(key), [])

    def _insert(self, row):
        self._rows[row.json["id"]] = row
        insort(self._by_thread[row.thread], row, key=_rank)

    def _delete(self, row):
        rows = self._by_thread[row.thread]
        del self._rows[row.json["id"]], rows[bisect_left(rows, row.rank, key=_rank)]

    def _delete_rows(self, thread):
        for row in self._by_thread[thread["row_id"]][::-1]:
            self._delete(row)


class SqliteModel(Model):
    """All requests share one connection. Any commit keeps what all have written, and any rollback
    undoes it.
    """

    listed_by = "updated_at"

    def __init__(self, clock):
        super().__init__(clock)
        self._committed_threads, self._undo = {}, []

    def commit(self):
        self._committed_threads, self._undo = dict(self.threads), []

    def roll_back(self):
        for undo, row in reversed(self._undo):
            undo(row)
        self.threads, self._undo = dict(self._committed_threads), []

    def append(self, key, _row_id, query, body):
        if not (yield from self._ensure_thread(key, query["workspace_id"])):
            return REFUSED_APPEND
        if not (thread := self.threads.get(key)):
            detail = f"Thread {key[1]} not found in workspace {query['workspace_id']}"
            return 404, {"detail": detail}
        yield
        time, stored = self.now(), []
        for index, sent in enumerate(json.loads(body)["messages"], thread["message_count"]):
            row = self._new_row(thread, sent, index, time)
            if row.json["id"] in self.rows or self._row_id_of(key) != row.thread:
                return REFUSED_APPEND
            self._insert(row)
            stored.append(row)
            yield
        self._write_count(key, thread, stored, time)
        yield
        self.commit()
        yield
        return self._appended(key, stored)

    def delete_thread(self, key, _row_id, _query, _body):
        if not (thread := self.threads.get(key)):
            return _missing(key)
        for _ in range(2):  # The messages, and then the thread with any that came in between.
            yield
            self._delete_rows(thread)
        if found := self._row_id_of(key) == thread["row_id"]:
            del self.threads[key]
        yield
        self.commit()
        return (204, None) if found else _missing(key)

    def _sort_key(self, fields):
        return (fields["message_index"],)

    def _page(self, rows, query):
        after = int(query.get("after_index", -1))
        rows = rows[bisect_right(rows, after, key=lambda row: row.rank[0]) :]
        page = rows[slice(*_span(len(rows), query))]
        return page[::-1] if query.get("order") == "desc" else page

    def _insert(self, row):
        super()._insert(row)
        self._undo.append((super()._delete, row))

    def _delete(self, row):
        super()._delete(row)
        self._undo.append((super()._insert, row))


class PostgresqlModel(Model):
    """Each request has its own transaction, on one of two replicas. The second's clock is `skew`
    seconds ahead. `threads` and `rows` hold only what is committed.
    """

    listed_by = "created_at"

    def __init__(self, clock, chance, skew=0.0):
        super().__init__(clock)
        self.chance, self.skew, self._tie_seed = chance, skew, chance.getrandbits(32)
        self._uncommitted_ids, self._open_batches = set(), Counter()

    def pause(self):
        """A number of statements: mostly a few, and now and then enough to be overtaken."""
        return self.chance.randint(0, self.chance.choice([1, 1, 4, LONGEST_PAUSE // 2]))

    def append(self, key, _row_id, query, body):
        skew = self.chance.choice([0.0, self.skew])
        if not (yield from self._ensure_thread(key, query["workspace_id"], skew)):
            return REFUSED_APPEND
        if not (thread := self.threads.get(key)):
            return self._appended(key, [])
        yield
        time, batch = self.now(skew), json.loads(body, object_pairs_hook=_as_jsonb)["messages"]
        stored = [
            self._new_row(thread, sent, index, time)
            for index, sent in enumerate(batch, thread["message_count"])
        ]
        row_ids = {row.json["id"] for row in stored}
        yield from range(self.pause())
        while row_ids & self._uncommitted_ids:
            yield
        repeats = len(row_ids) < len(stored) or any(name in self.rows for name in row_ids)
        if repeats or self._row_id_of(key) != thread["row_id"]:
            return REFUSED_APPEND

        self._uncommitted_ids |= row_ids
        self._open_batches[key] += 1
        yield from range(1 + self.pause())
        self._uncommitted_ids -= row_ids
        self._open_batches[key] -= 1
        for row in stored:
            self._insert(row)
        self._write_count(key, thread, stored, time)
        yield
        return self._appended(key, stored)

    def delete_thread(self, key, _row_id, _query, _body):
        yield
        while self._open_batches[key]:  # Their rows' foreign key holds a lock on the thread.
            yield
        if not (thread := self.threads.pop(key, None)):
            return _missing(key)
        self._delete_rows(thread)
        yield
        return 204, None

    def _sort_key(self, fields):
        return datetime.fromisoformat(fields["created_at"]), fields["message_index"]

    def _page(self, rows, query):
        """Only the same query on as many rows gives the rows of one time in the same order."""
        start, stop = _span(len(rows), query)
        if start >= stop:
            return []
        is_descending = query.get("order") == "desc"
        first = bisect_left(rows, rows[start].rank[0], key=lambda row: row.rank[0])
        last = bisect_right(rows, rows[stop - 1].rank[0], key=lambda row: row.rank[0])
        limit = int(query.get("limit", 100))
        ties = random.Random(hash((self._tie_seed, len(rows), start, stop, limit, is_descending)))
        shuffled = sorted(rows[first:last], key=lambda row: (row.rank[0], ties.random()))
        page = shuffled[start - first : stop - first]
        return page[::-1] if is_descending else page


def _span(size, query):
    """Where a page starts and stops among that many rows in ascending order."""
    start = min(int(query.get("offset", 0)), size)
    stop = min(start + int(query.get("limit", 100)), size)
    return (size - stop, size - start) if query.get("order") == "desc" else (start, stop)


def _as_jsonb(pairs):
    """JSONB keeps an object's keys shortest first."""
    by_bytes = sorted(pairs, key=itemgetter(0))
    return dict(sorted(by_bytes, key=lambda pair: len(pair[0].encode())))


def _missing(key):
    return 404, {"detail": f"Thread {key[1]} not found"}


def _encoded(body):
    if body is None:
        return b""
    if "messages" not in body:
        return json.dumps(body).encode()
    rows = ", ".join([row.text for row in body.pop("messages")])
    return f'{{"messages": [{rows}], {json.dumps(body)[1:]}'.encode()
