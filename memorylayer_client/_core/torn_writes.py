"""How `rollbacks.until_kept` checks a write to a memory or a skill, and repairs half of one.

The server writes the head, a revision and the idempotency key in separate statements, and answers
with what it meant to store. A rollback in between can leave:

- A key that replays a write which the head never got. So only a read of the head is proof.
- A key without its revision, which fails every write that uses it. Another key takes its place.
- A revision that is ahead of the head, which fails every later change until `repair` is run.
"""

import contextlib
import itertools
import uuid
from collections.abc import Mapping
from typing import Any

import attrs

from .._errors import (
    APIError,
    ConflictError,
    MemoryLayerError,
    NotFoundError,
    PreconditionFailedError,
    ServerError,
)
from .._transport.protocol import Request
from .ids import digest
from .quirks import is_failed_change, is_spent_idempotency_key
from .retry import is_transient
from .revisions import Collection, Json, Written
from .rollbacks import RolledBackError, amid_commits, until_kept

MEMORY_FIELDS = ("content", "type", "subtype", "tags", "refinement_metadata", "pinned")
_SKILL_FIELDS = (
    *("description", "version", "license", "compatibility", "allowed_tools"),
    *("body", "metadata", "source_mode", "enabled"),
)
_REPLACE = {"memory": ("/semantic", MEMORY_FIELDS), "skill": ("/manifest", _SKILL_FIELDS)}
_WAY_OUT = {
    "memory": "call forget(id) and remember it anew",
    "skill": "create the skill under another name",
}
_MAX_COMMITTERS = 32


class UnrepairedWriteError(ServerError):
    """A half-written change could not be finished, and fails every other change."""


def stands_for(used: str, key: str) -> bool:
    """Whether an idempotency key is `key`, or took its place after a rollback."""
    return used == key or used.startswith(f"again-{digest(key)}-")


def _replacement_key(key: str) -> str:
    return f"again-{digest(key)}-{uuid.uuid4().hex}"


def is_worth_resending(error: BaseException) -> bool:
    """Whether to repeat a change as it is. One that failed inside the server needs a look first."""
    return is_transient(error) and not is_failed_change(error)


@attrs.frozen
class RepairingCollection(Collection):
    """The memories or the skills of a workspace: a `Collection` that reads each write back."""

    async def create_once(self, body: Mapping[str, Any], key: str) -> tuple[Written, Json | None]:
        """Return the server's answer, and the head, which is None if the write was undone."""
        written = await self.send(self._creation(body, key))
        # The server may file a user's memory in their global workspace.
        home = attrs.evolve(self.api, workspace=written.resource["workspace_id"])
        return written, await attrs.evolve(self, api=home).find(written.resource["id"])

    async def create(self, body: Mapping[str, Any], *, key: str) -> Written:
        request, used = self._creation(body, key), key

        async def attempt() -> Written:
            nonlocal used
            try:
                written, head = await self.create_once(body, used)
            except ConflictError as error:
                # A key that an earlier call left without its revision looks like a taken name.
                if used != key or is_spent_idempotency_key(error):
                    raise
                written, head = await self.create_once(body, _replacement_key(key))
            if head is None:
                used = _replacement_key(key)
                raise RolledBackError(request)
            return written

        return await until_kept(self.api, f"POST {request.path}", attempt)

    async def _change(self, item_id: str, request: Request) -> Written:
        change = _ConditionalChange(self, item_id, request)
        label = f"{request.method} {request.path}"
        return await until_kept(self.api, label, change.attempt, is_failed_change)

    async def repair(self, item_id: str) -> bool:
        """Bring the head up to a revision that is ahead of it, and say whether there was one.

        The server answers that write too with a rollback, since the revision exists. But it writes
        the head first, and the head stays if another request commits at that moment.
        """
        if (torn := await self._unfinished_change(item_id)) is None:
            return False
        head, ahead = torn
        request = self._request_to_finish(head, ahead)
        # The further away the server is, the more it takes to keep it committing.
        committers = itertools.chain(
            range(4, _MAX_COMMITTERS, 4), itertools.repeat(_MAX_COMMITTERS)
        )

        async def attempt() -> None:
            with contextlib.suppress(MemoryLayerError):  # It is refused even when it works.
                await amid_commits(self.api, request, next(committers))
            now = await self.find(item_id)
            if now is not None and now["revision"] == head["revision"]:
                raise RolledBackError(request)

        try:
            await until_kept(self.api, f"mending {self.envelope} {item_id}", attempt)
        except ServerError as error:
            if error.status is not None:
                raise
            detail = (
                f"a rollback left a change to {self.envelope} {item_id} half written, and the "
                "server refuses any other until that one is finished. Make the same call again, "
                f"or {_WAY_OUT[self.envelope]}"
            )
            raise UnrepairedWriteError(None, detail, request.method, request.path) from None
        return True

    async def _unfinished_change(self, item_id: str) -> tuple[Json, Json] | None:
        """Return the head, and the revision that is ahead of it, if there is one."""
        history = self.revisions(item_id, page_size=1)
        with contextlib.suppress(NotFoundError):
            newest, head = (await history.page()).items, await self.get(item_id)
            is_ahead = newest and newest[0]["revision"] > head["revision"]
            # A write that was under way, and then undone whole, is gone at a second look.
            if is_ahead and (await history.page()).items == newest:
                return head, newest[0]
        return None

    def _request_to_finish(self, head: Json, state: Json) -> Request:
        """Return the request that takes `head` to `state`."""
        suffix, fields = _REPLACE[self.envelope]
        method, body = "PUT", {name: state[name] for name in fields}
        if self.envelope == "memory" and head["logical_key"] is None:
            # Only the unconditional routes reach a memory that has no key.
            method, body = ("DELETE", {}) if state["deleted_at"] else (method, body)
            return self.api.request(method, self._item_route(), head["id"], body=body or None)
        if state["action"] != "replace":
            method, suffix, body = "POST", f"/{state['action']}", {}
        key = _replacement_key(state["operation_id"])
        return self._alteration(method, head["id"], suffix, head["etag"], key, body or None)


class _ConditionalChange:
    """One conditional change to a memory or a skill, over all its attempts."""

    def __init__(self, collection: RepairingCollection, item_id: str, request: Request) -> None:
        self._collection, self._item_id, self._request = collection, item_id, request
        self._key, self._etag = request.headers["idempotency-key"], request.headers["if-match"]
        # The history does not show what was asked, so a key in this one's place must say it.
        self._fingerprint = digest(
            self._key, request.method, request.path, self._etag, request.body.decode()
        )
        self._acknowledged: list[Json] = []

    async def attempt(self) -> Written:
        failure: APIError = RolledBackError(self._request)
        try:
            written = await self._collection.send(self._request, is_worth_resending)
        except (ConflictError, NotFoundError) as refusal:
            return await self._earlier_success(refusal)
        except ServerError as error:
            if not is_failed_change(error):
                raise
            headers = {
                **self._request.headers,
                "idempotency-key": _replacement_key(self._fingerprint),
            }
            self._request, failure = attrs.evolve(self._request, headers=headers), error
        else:
            if not written.replayed:
                self._acknowledged.append(written.resource)
            if done := await self._outcome():
                return done
        if await self._collection.repair(self._item_id) and (done := await self._outcome()):
            return done
        raise failure

    async def _earlier_success(self, refusal: APIError) -> Written:
        """Return what an earlier attempt did, if that is why this one was refused.

        The server does not know it if its key was lost or replaced, or on PostgreSQL if the two
        overlapped.
        """
        if not is_spent_idempotency_key(refusal):
            with contextlib.suppress(PreconditionFailedError, NotFoundError):
                # A 404 comes before the server has compared the request with its key's.
                if done := await self._outcome(trusts_key=isinstance(refusal, ConflictError)):
                    return done
        raise refusal

    async def _outcome(self, *, trusts_key: bool = True) -> Written | None:
        """Return this write if it has taken effect, and None if it still can."""
        method, path = self._request.method, self._request.path
        head = await self._collection.find(self._item_id)
        if head is None:
            raise NotFoundError(None, "it has been erased", method, path)
        if head["etag"] == self._etag:
            return None
        if any(_is_same_state(head, state) for state in self._acknowledged):
            return Written(head, replayed=False)
        async for state in self._collection.revisions(self._item_id):
            if state["etag"] == self._etag:
                break
            used = state["operation_id"]
            if (trusts_key and used == self._key) or stands_for(used, self._fingerprint):
                made = head if head["revision"] == state["revision"] else state
                return Written(made, replayed=not self._acknowledged)
        raise PreconditionFailedError(None, "it has changed since it was read", method, path)


def _is_same_state(head: Json, state: Json) -> bool:
    # A tombstone's ETag covers its time, which is new when a delete is sent again.
    are_tombstones = head["deleted_at"] and state["deleted_at"]
    is_same_delete = are_tombstones and head["revision"] == state["revision"]
    return bool(head["etag"] == state["etag"] or is_same_delete)
