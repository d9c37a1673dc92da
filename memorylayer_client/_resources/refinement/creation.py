"""Creating a memory or a skill without ever sending a duplicate to the database.

There a duplicate key rolls back the connection that all requests share, and with it other clients'
writes. So the key's holder is looked for first, and racing editors contend for a claim on the key.
The create itself is the request that the Go package sends, so either can repeat the other's.
"""

import contextlib

import attrs

from ..._core.create_mark import CREATE_MARK
from ..._core.identity import calling_user
from ..._core.ids import digest
from ..._core.journaled import stands_for
from ..._core.offsets import json_pager
from ..._core.quirks import is_spent_idempotency_key
from ..._core.retry import is_transient
from ..._core.revisions import MAX_PAGE, Collection, Json, Written, contend
from ..._errors import APIError, ConflictError, InvalidRequestError, ServerError
from ..._memory.listing import list_all
from ..._memory.requests import require_keyed_writes, stored_user
from ..views.claims import Claim, note_holder

# Version 0.1 made the idempotency key from the resource's key, and put the operation in metadata.
_OLD_KEY_PREFIX = "create-once-"
# Fields that the server refuses after it has looked the idempotency key up, and before the insert.
_NEVER_STORED = {"memory": {"content": " "}, "skill": {"compatibility": "-" * 501}}


@attrs.frozen
class Creation:
    """One operation's create of the memory or skill called `name`."""

    collection: Collection
    name: str
    body: Json
    operation: str

    @property
    def _request(self) -> Json:
        # Go names the workspace in the body too, and a replay must be the very same request.
        return self.body | {"workspace_id": self.collection.api.workspace}

    async def carry_out(self) -> Written:
        api, kind = self.collection.api, self.collection.envelope
        await require_keyed_writes(api)
        # Each user has their own memory keys.
        owner = stored_user(await calling_user(api)) if kind == "memory" else None

        async def settle() -> Claim | str:
            """Return the claim on a free key, or else the idempotency key that took it."""
            claim = await Claim.read(api, kind, self.name, owner)
            if (taken_by := await self._creator(claim, owner)) is not None:
                return taken_by
            if claim.is_held_against(self.operation):
                return str(claim.state["operation"])
            await claim.write(operation=self.operation)
            return claim

        claim = await contend(api, f"claiming {kind} {self.name!r}", settle)
        if isinstance(claim, str):
            return await self._replay(claim, owner)
        try:
            written = await self._send(owner)
        except APIError as error:
            if not is_transient(error):
                with contextlib.suppress(ConflictError):
                    await claim.write()
            raise
        await note_holder(api, kind, self.name, written.resource)
        return written

    async def _send(self, owner: str | None) -> Written:
        try:
            return await self.collection.create(self._request, key=self.operation)
        except ConflictError as error:
            if not is_spent_idempotency_key(error):
                raise
        return await self.collection.create(self._request, key=self._second_key(owner))

    def _second_key(self, owner: str | None) -> str:
        """The idempotency key to use when another user, or another key, has had this operation."""
        return f"digest-{digest(self.operation, self.name, owner)}"

    async def _creator(self, claim: Claim, owner: str | None) -> str | None:
        """Return the idempotency key of the create that holds the key, or None if it is free."""
        holder_id = claim.state.get("holder")
        if holder_id and await self.collection.find(holder_id):
            return await self._first_operation(holder_id)
        alike = await self._alike(owner)
        if holder := next((raw for raw in alike if raw["user_id"] == owner), None):
            return await self._first_operation(holder["id"])
        return await self._old_key_in_use(alike)

    async def _alike(self, owner: str | None) -> list[Json]:
        """Return everyone's live resources with this key."""
        api, route = self.collection.api, self.collection.route
        if self.collection.envelope == "memory":
            # The server has no filter by key.
            return [raw async for raw in list_all(api, [owner]) if raw["logical_key"] == self.name]
        query = {"name": self.name, "include_shadowed": True, "include_global": False}
        return await json_pager(api, route, "skills", query, MAX_PAGE, MAX_PAGE).collect()

    async def _first_operation(self, resource_id: str) -> str:
        history = await self.collection.revisions(resource_id, page_size=MAX_PAGE).collect()
        return str(history[-1]["operation_id"]) if history else ""

    async def _old_key_in_use(self, alike: list[Json]) -> str | None:
        """Return the key under which 0.1 created a resource that has since been deleted, if any."""
        kind, user_id = self.collection.envelope, self.collection.api.user_id
        key = _OLD_KEY_PREFIX + digest(self.name, [user_id] if user_id and kind == "memory" else [])
        try:
            # An embedding service may fail on the blank text before the server refuses it.
            with contextlib.suppress(InvalidRequestError, ServerError):
                await self.collection.create(self.body | _NEVER_STORED[kind], key=key)
        except ConflictError:
            # Users whom only a proxy knew had the same key, and it may be on one of theirs.
            if key not in [await self._first_operation(raw["id"]) for raw in alike]:
                return key
        return None

    async def _replay(self, taken_by: str, owner: str | None) -> Written:
        """Return what this operation did before, or raise if another took the key."""
        if any(stands_for(taken_by, key) for key in (self.operation, self._second_key(owner))):
            bodies = [self._request]
            if "refinement_metadata" in self.body and "metadata" not in self.body:
                # Go takes a lone `metadata` in an edit for the memory's own.
                as_go = {"metadata": self.body["refinement_metadata"], "refinement_metadata": {}}
                bodies.append(self._request | as_go)
        elif taken_by.startswith(_OLD_KEY_PREFIX):
            mark = {**self.body.get("metadata", {}), CREATE_MARK: self.operation}
            bodies = [self.body | {"metadata": mark}]
        else:
            bodies = []
        for body in bodies:
            with contextlib.suppress(ConflictError):
                return await self.collection.create(body, key=taken_by)
        detail = (
            f"{self.collection.envelope} {self.name!r} exists, or was deleted and can be restored"
        )
        raise ConflictError(None, detail, "POST", self.collection.route)
