"""Creating a memory or a skill without ever sending a duplicate to the database.

There a duplicate key rolls back the connection that all requests share, and with it other clients'
writes. So the key's holder is looked for first, and racing editors contend for a claim on the key.
The create itself is the request that the Go package sends, so either can repeat the other's.
"""

import contextlib

import attrs

from ..._core.create_mark import CREATE_MARK
from ..._core.ids import digest
from ..._core.journaled import stands_for
from ..._core.quirks import is_spent_idempotency_key
from ..._core.retry import is_transient
from ..._core.revisions import MAX_PAGE, Collection, Json, Written, contend
from ..._errors import APIError, ConflictError, InvalidRequestError, ServerError
from ..._memory.requests import require_keyed_writes
from ..views.claims import Claim, note_holder
from .finding import live_with_key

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
    owner: str | None  # Each user has their own keys.

    @property
    def _request(self) -> Json:
        # Go names the workspace in the body too, and a replay must be the very same request.
        request = self.body | {"workspace_id": self.collection.api.workspace}
        # The server gives a memory to its caller, but a skill only to a user that the body names.
        is_own_skill = self.collection.envelope == "skill" and self.owner is not None
        return request | {"user_id": self.owner} if is_own_skill else request

    async def carry_out(self) -> Written:
        api, kind = self.collection.api, self.collection.envelope
        await require_keyed_writes(api)
        owner = self.owner
        if kind == "skill" and owner is not None and (before := await self._as_shared_skill()):
            return before

        async def settle() -> Claim | str:
            """Return the claim on a free key, or else the idempotency key that took it."""
            claim = await Claim.read(api, kind, self.name, owner)
            if (taken_by := await self._creator(claim)) is not None:
                return taken_by
            if claim.is_held_against(self.operation):
                return str(claim.state["operation"])
            await claim.write(operation=self.operation)
            return claim

        claim = await contend(api, f"claiming {kind} {self.name!r}", settle)
        if isinstance(claim, str):
            return await self._replay(claim)
        try:
            written = await self._send()
        except APIError as error:
            if not is_transient(error):
                with contextlib.suppress(ConflictError):
                    await claim.write()
            raise
        await note_holder(api, kind, self.name, written.resource)
        return written

    async def _send(self) -> Written:
        try:
            return await self.collection.create(self._request, key=self.operation)
        except ConflictError as error:
            if not is_spent_idempotency_key(error):
                raise
        return await self.collection.create(self._request, key=self._second_key)

    @property
    def _second_key(self) -> str:
        """The idempotency key to use when another user, or another key, has had this operation."""
        return f"digest-{digest(self.operation, self.name, self.owner)}"

    async def _creator(self, claim: Claim) -> str | None:
        """Return the idempotency key of the create that holds the key, or None if it is free."""
        owner, holder_id = self.owner, claim.state.get("holder")
        if holder_id and await self.collection.find(holder_id):
            return await self._first_operation(holder_id)
        alike = await live_with_key(self.collection, self.name, owner)
        if holder := next((raw for raw in alike if raw["user_id"] == owner), None):
            return await self._first_operation(holder["id"])
        is_own_skill = self.collection.envelope == "skill" and owner is not None  # 0.1 made none.
        return None if is_own_skill else await self._old_key_in_use(alike)

    async def _as_shared_skill(self) -> Written | None:
        """Return what this operation did through Go or 0.2, which share the skills of a user."""
        for raw in await live_with_key(self.collection, self.name, None):
            if raw["user_id"] is None and raw["metadata"].get("created_by") == self.owner:
                with contextlib.suppress(ConflictError):
                    taken_by = await self._first_operation(raw["id"])
                    return await attrs.evolve(self, owner=None)._replay(taken_by)
        return None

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

    async def _replay(self, taken_by: str) -> Written:
        """Return what this operation did before, or raise if another took the key."""
        if any(stands_for(taken_by, key) for key in (self.operation, self._second_key)):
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
