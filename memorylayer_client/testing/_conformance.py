"""Checking a transport against a live server."""

import contextlib
import json
import uuid
from collections.abc import Mapping
from typing import Any

import anyio
import attrs

from .._core.api import Api
from .._core.quirks import APPEND_REFUSAL
from .._core.retry import DEFAULT_RETRY
from .._core.workspaces import ensure_workspace
from .._errors import MemoryLayerError, PayloadTooLargeError
from .._transport.protocol import Authority, Response, Transport

_LARGE_BYTES = 900_000  # A message with an image, just within what a stock nginx allows.
_LEAST_LARGE_BYTES = 500_000  # For a transport that itself refuses more, as Aether's does.
_THREAD = "/v1/threads/{thread_id}"
_MESSAGES = _THREAD + "/messages"
_NOTES = "/v1/prompt-notes"
_NEEDS_ESCAPING = "a&b=c d+e%41#?/é日"


class TransportCheckError(MemoryLayerError, AssertionError):
    """A transport failed `check_transport`."""

    def __init__(self, failures: Mapping[str, str]) -> None:
        lines = [f"- {name}: {reason}" for name, reason in failures.items()]
        super().__init__("\n".join(["the transport is not safe to use:", *lines]))
        self.failures: dict[str, str] = dict(failures)
        """The reason for each check that failed, by the check's name."""


async def check_transport(
    transport: Transport,
    *,
    workspace: str = "transport-check",
    authority: Authority | None = None,
    timeout: float = 30.0,
) -> list[str]:
    """Return the names of the checks passed, or raise `TransportCheckError` with all that failed.

    The checks cover query and path encoding, conditional headers, large bodies, error statuses,
    concurrency and cancellation. They need a live server, where they write a few threads and a
    prompt note to `workspace` and delete them again. Each may take `timeout` seconds.

    Given an `authority`, it also checks that requests run as its subject, which takes a server
    that has users.
    """
    suite = _TransportChecks(Api(transport, workspace, authority, DEFAULT_RETRY))
    checks = {
        "basic requests": suite.basic_requests,
        "query encoding": suite.query_encoding,
        "path encoding": suite.path_encoding,
        "conditional headers": suite.conditional_headers,
        "large bodies": suite.large_bodies,
        "error statuses": suite.error_statuses,
        "concurrency": suite.concurrency,
        "cancellation": suite.cancellation,
    }
    if authority is not None:
        checks = {"authority": suite.authority, **checks}
    # The PostgreSQL edition creates no workspace by itself. If this fails, the checks say why.
    with contextlib.suppress(Exception), anyio.move_on_after(timeout):
        await ensure_workspace(suite.api)
    failures = {}
    for name, check in checks.items():
        try:
            with anyio.fail_after(timeout):
                await check()
        except Exception as error:
            failures[name] = _reason(error)
    with contextlib.suppress(Exception), anyio.move_on_after(timeout):
        for thread_id in suite.threads:
            await suite.send("DELETE", _THREAD, thread_id)
    if failures:
        raise TransportCheckError(failures)
    return list(checks)


class _CheckFailed(Exception):
    pass


def _expect(passed: object, problem: str) -> None:
    if not passed:
        raise _CheckFailed(problem)


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, _CheckFailed | MemoryLayerError):
        return str(error)
    if isinstance(error, TimeoutError):
        return "a request hung"
    return f"send raised {type(error).__name__}; it must return a Response or raise TransportError"


def _json(response: Response, status: int, doing: str) -> Any:
    _expect(response.status == status, f"{doing} gave status {response.status}, not {status}")
    try:
        return json.loads(response.body)
    except ValueError:
        raise _CheckFailed(
            f"the reply to {doing} is cut short or altered: it is not JSON"
        ) from None


@attrs.define
class _TransportChecks:
    api: Api
    threads: list[str] = attrs.Factory(list)

    async def send(self, method: str, route: str, *ids: str, **options: Any) -> Response:
        request = self.api.request(method, route, *ids, **options)
        # A front door's rate limit is not the transport's fault.
        while (response := await self.api.transport.send(request)).status == 429:
            await anyio.sleep(0.5)
        return response

    async def append(self, texts: list[str], thread_id: str = "") -> str:
        thread_id = thread_id or f"check-{uuid.uuid4().hex}"
        rows = [{"role": "user", "content": [{"type": "text", "text": text}]} for text in texts]
        response = await self.send("POST", _MESSAGES, thread_id, body={"messages": rows})
        self.threads.append(thread_id)
        reply = _json(response, 201, f"an append of {sum(map(len, texts))} characters")
        _expect(reply["thread_id"] == thread_id, "an id in the path arrived as another id")
        return thread_id

    async def texts(self, thread_id: str, **query: object) -> list[str]:
        reply = _json(await self.send("GET", _MESSAGES, thread_id, query=query), 200, "a read")
        return [row["content"][0]["text"] for row in reply["messages"]]

    async def basic_requests(self) -> None:
        thread_id = await self.append([_NEEDS_ESCAPING])
        texts = await self.texts(thread_id)
        _expect(len(texts) == 1, "one request was delivered more than once")
        _expect(texts == [_NEEDS_ESCAPING], "text in a body was altered")
        _json(await self.send("PUT", _THREAD, thread_id, body={"title": "x"}), 200, "a PUT")
        response = await self.send("DELETE", _THREAD, thread_id)
        _expect(response.status == 204, f"a DELETE gave status {response.status}, not 204")

    async def authority(self) -> None:
        reply = _json(await self.send("GET", _THREAD, await self.append(["a"])), 200, "a read")
        owner, subject = reply["thread"].get("user_id"), self.api.user_id
        _expect(
            owner == subject,
            f"a request for {subject!r} ran as {repr(owner) if owner else 'no user'}: the "
            "transport or a proxy drops the authority, or the server has no users",
        )

    async def query_encoding(self) -> None:
        thread_id = await self.append(["a", "b", "c"])
        _expect(len(await self.texts(thread_id, limit=2)) == 2, "the query did not arrive")
        # The server quotes a value that it refuses, which shows how it arrived.
        response = await self.send("GET", _MESSAGES, thread_id, query={"order": _NEEDS_ESCAPING})
        arrived = _json(response, 422, "a bad query value")["detail"][0]["input"]
        _expect(
            arrived == _NEEDS_ESCAPING,
            f"the query value {_NEEDS_ESCAPING!r} arrived as {arrived!r}",
        )

    async def path_encoding(self) -> None:
        # Refusing such an id is fine. Reaching another thread is not.
        with contextlib.suppress(ValueError):
            await self.append(["a"], f"check #?%41é{uuid.uuid4().hex}")

    async def conditional_headers(self) -> None:
        note = {"key": f"check-{uuid.uuid4().hex}", "title": "x", "content": "", "enabled": False}
        headers = {"idempotency-key": uuid.uuid4().hex, "if-none-match": "*"}
        response = await self.send("POST", _NOTES, body=note, headers=headers)
        made = _json(response, 201, "a create with Idempotency-Key and If-None-Match")["note"]
        again = _json(await self.send("POST", _NOTES, body=note, headers=headers), 201, "a replay")
        _expect(again["replayed"], "Idempotency-Key was altered")
        for etag, status in (('"stale"', 412), (made["etag"], 200)):
            headers = {"idempotency-key": uuid.uuid4().hex, "if-match": etag}
            deleted = await self.send("DELETE", _NOTES + "/{id}", made["id"], headers=headers)
            _json(deleted, status, "a delete with If-Match")
        _expect(response.headers.get("etag") == made["etag"], "the reply's ETag header was lost")

    async def large_bodies(self) -> None:
        text = uuid.uuid4().hex * (_LARGE_BYTES // 32)
        try:
            thread_id = await self.append([text])
        except PayloadTooLargeError:
            text = text[:_LEAST_LARGE_BYTES]
            thread_id = await self.append([text])
        for _ in range(2):
            await self.append([text], thread_id)
        _expect(await self.texts(thread_id) == [text] * 3, "a large body was altered")

    async def error_statuses(self) -> None:
        thread_id = await self.append(["a"])
        missing = _json(await self.send("GET", _THREAD, f"{thread_id}-x"), 404, "a missing thread")
        _expect(thread_id in missing["detail"], "the body of a 404 was replaced")
        empty = await self.send("POST", _MESSAGES, thread_id, body={"messages": []})
        _json(empty, 422, "an empty append")
        # A repeated row id is how the Store learns of a duplicate, and it reads the server's words.
        row = {"id": uuid.uuid4().hex, "role": "user", "content": "x"}
        twice = await self.send("POST", _MESSAGES, thread_id, body={"messages": [row, row]})
        detail = _json(twice, 500, "a repeated row id")["detail"]
        _expect(detail == APPEND_REFUSAL, "the body of a 500 was replaced")

    async def concurrency(self) -> None:
        await self._read_at_once(await self.append([str(n) for n in range(24)]))

    async def _read_at_once(self, thread_id: str) -> None:
        # Each reply is known by its length, since PostgreSQL lists a batch in no set order.
        async def read(limit: int) -> None:
            texts = await self.texts(thread_id, limit=limit)
            _expect(len(texts) == limit, "a request got another request's reply")

        async with anyio.create_task_group() as tasks:
            for limit in range(1, 25):
                tasks.start_soon(read, limit)

    async def cancellation(self) -> None:
        thread_id = await self.append([str(n) for n in range(24)])
        with anyio.CancelScope() as scope:
            scope.cancel()
            await self.texts(thread_id)
        _expect(scope.cancelled_caught, "send ignored or swallowed a cancellation")
        for step in range(40):
            with anyio.move_on_after(step * 0.0002):
                await self.texts(thread_id)
        await self._read_at_once(thread_id)
