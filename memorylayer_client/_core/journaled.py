"""Confirmed writes to memories and skills, which a rollback can tear apart.

The server writes their head, a revision and the idempotency key in separate statements, and
answers with what it meant to store. A rollback in between can leave:

- A key that replays a write which the head never got. So only a read of the head is proof.
- A key without its revision, which fails every write that uses it. Another key takes its place.
- A revision that is ahead of the head, which fails every later change. `mend` finishes that write.
"""

import contextlib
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
from .confirming import RolledBackError, amid_commits, until_kept
from .ids import digest
from .quirks import is_failed_change, is_spent_idempotency_key
from .retry import is_transient
from .revisions import Collection, Json, Written

MEMORY_FIELDS = ("content", "type", "subtype", "tags", "refinement_metadata", "pinned")
_SKILL_FIELDS = (
    *("description", "version", "license", "compatibility", "allowed_tools"),
    *("body", "metadata", "source_mode", "enabled"),
)
_REPLACE = {"memory": ("/semantic", MEMORY_FIELDS), "skill": ("/manifest", _SKILL_FIELDS)}
_IF_UNMENDED = {
    "memory": "call forget(id, erase=True) and remember it anew",
    "skill": "create the skill under another name",
}


class UnmendedError(ServerError):
    """A half-written change could not be finished, and fails every other change."""


def stands_for(used: str, key: str) -> bool:
    """Whether an idempotency key is `key`, or took its place after a rollback."""
    return used == key or used.startswith(f"again-{digest(key)}-")


def _in_place_of(key: str) -> str:
    return f"again-{digest(key)}-{uuid.uuid4().hex}"


def is_worth_resending(error: BaseException) -> bool:
    """Whether to repeat a change as it is. One that failed inside the server needs a look first."""
    return is_transient(error) and not is_failed_change(error)


@attrs.frozen
class Journaled(Collection):
    """The memories or the skills of a workspace."""

    async def create_once(self, body: Mapping[str, Any], key: str) -> tuple[Written, Json | None]:
        """Return the server's answer, and the head, which is None if the write was undone."""
        written = await self._send(self._creation(body, key))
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
                written, head = await self.create_once(body, _in_place_of(key))
            if head is None:
                used = _in_place_of(key)
                raise RolledBackError(request)
            return written

        return await until_kept(self.api, f"POST {request.path}", attempt)

    async def _change(self, item_id: str, request: Request) -> Written:
        key, etag = request.headers["idempotency-key"], request.headers["if-match"]
        # Unlike the server, the history does not know what was asked, so the name must say it.
        purpose = digest(key, request.method, request.path, etag, request.body.decode())
        acknowledged: list[Json] = []

        async def outcome() -> Written | None:
            """Return this write if it has taken effect, and None if it still can."""
            head = await self.find(item_id)
            if head is None:
                raise NotFoundError(None, "it has been erased", request.method, request.path)
            if head["etag"] == etag:
                return None
            if any(_is_same_state(head, state) for state in acknowledged):
                return Written(head, replayed=False)
            async for state in self.revisions(item_id):
                if state["operation_id"] == key or stands_for(state["operation_id"], purpose):
                    made = head if head["revision"] == state["revision"] else state
                    return Written(made, replayed=not acknowledged)
                if state["etag"] == etag:
                    break
            detail = "it has changed since it was read"
            raise PreconditionFailedError(None, detail, request.method, request.path)

        async def attempt() -> Written:
            nonlocal request
            failure: APIError = RolledBackError(request)
            try:
                written = await self._send(request, is_worth_resending)
            except PreconditionFailedError:
                # It may be an earlier attempt that changed the ETag. On PostgreSQL, even one with
                # the same key gets this answer if the two overlap.
                with contextlib.suppress(PreconditionFailedError):
                    if done := await outcome():
                        return done
                raise
            except ServerError as error:
                if not is_failed_change(error):
                    raise
                headers = {**request.headers, "idempotency-key": _in_place_of(purpose)}
                request, failure = attrs.evolve(request, headers=headers), error
            else:
                if not written.replayed:
                    acknowledged.append(written.resource)
                if done := await outcome():
                    return done
            if await self.mend(item_id) and (done := await outcome()):
                return done
            raise failure

        label = f"{request.method} {request.path}"
        return await until_kept(self.api, label, attempt, is_failed_change)

    async def mend(self, item_id: str) -> bool:
        """Bring the head up to a revision that is ahead of it, and say whether there was one.

        The server answers that write too with a rollback, since the revision exists. But it writes
        the head first, and the head stays if another request commits at that moment.
        """
        if (torn := await self._torn(item_id)) is None:
            return False
        head, ahead = torn
        request = self._redoing(head, ahead)

        async def attempt() -> None:
            with contextlib.suppress(MemoryLayerError):  # It is refused even when it works.
                await amid_commits(self.api, request)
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
                f"or {_IF_UNMENDED[self.envelope]}"
            )
            raise UnmendedError(None, detail, request.method, request.path) from None
        return True

    async def _torn(self, item_id: str) -> tuple[Json, Json] | None:
        """Return the head, and the revision that is ahead of it, if there is one."""
        history = self.revisions(item_id, page_size=1)
        with contextlib.suppress(NotFoundError):
            newest, head = (await history.page()).items, await self.get(item_id)
            is_ahead = newest and newest[0]["revision"] > head["revision"]
            # A write that was under way, and then undone whole, is gone at a second look.
            if is_ahead and (await history.page()).items == newest:
                return head, newest[0]
        return None

    def _redoing(self, head: Json, state: Json) -> Request:
        """Return the request that takes `head` to `state`."""
        suffix, fields = _REPLACE[self.envelope]
        method, body = "PUT", {name: state[name] for name in fields}
        if self.envelope == "memory" and head["logical_key"] is None:
            # Only the unconditional routes reach a memory that has no key.
            method, body = ("DELETE", {}) if state["deleted_at"] else (method, body)
            return self.api.request(method, self._item_route(), head["id"], body=body or None)
        if state["action"] != "replace":
            method, suffix, body = "POST", f"/{state['action']}", {}
        key = _in_place_of(state["operation_id"])
        return self._alteration(method, head["id"], suffix, head["etag"], key, body or None)


def _is_same_state(head: Json, state: Json) -> bool:
    # A tombstone's ETag covers its time, which is new when a delete is sent again.
    are_tombstones = head["deleted_at"] and state["deleted_at"]
    is_same_delete = are_tombstones and head["revision"] == state["revision"]
    return bool(head["etag"] == state["etag"] or is_same_delete)
