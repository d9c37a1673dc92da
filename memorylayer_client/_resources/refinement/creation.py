"""Creating a memory or a skill without ever sending a duplicate to the database.

On SQLite, a create under a taken key rolls back the connection that all requests share, and with it
other clients' writes. So a create goes in three steps:

1. It looks for a resource that holds the key. If this same operation made that resource, the server
   is asked to replay the operation. Otherwise the create raises `ConflictError`.
2. It claims the free key, so that all racing editors but one are turned away.
3. It sends the create, and records the new resource in the claim.

The request is the one that the Go package sends, so either can repeat the other's operation.

A duplicate still reaches the database if another kind of client creates the key at the same moment,
or has both created and deleted its holder. It also does if the caller may not write claims, and
races another editor or creates a deleted key again.
"""

import contextlib

import attrs

from ..._core.create_mark import CREATE_MARK
from ..._core.ids import digest
from ..._core.quirks import is_spent_idempotency_key
from ..._core.retry import is_transient
from ..._core.revisions import MAX_PAGE, Collection, Json, Written, retry_on_conflict
from ..._core.torn_writes import stands_for
from ..._errors import APIError, ConflictError, InvalidRequestError, ServerError
from ..._memory.requests import require_keyed_writes
from ..views.claims import Claim, note_holder
from .finding import live_with_key

# Release 0.1 made the operation id from the resource's key, and put the caller's in the metadata.
_PREFIX_OF_0_1 = "create-once-"
# The server refuses these values after it has looked up the operation id, and before the insert.
_INVALID_FIELDS = {"memory": {"content": " "}, "skill": {"compatibility": "-" * 501}}


@attrs.frozen
class Creation:
    """One operation that creates a memory or a skill.

    `key` is the resource's key, and `operation` the idempotency key. Each owner has their own keys.
    """

    collection: Collection
    key: str
    body: Json
    operation: str
    owner: str | None

    async def run(self) -> Written:
        api = self.collection.api
        await require_keyed_writes(api)
        if self._is_users_skill and (replayed := await self._replay_as_shared_skill()):
            return replayed
        claim = await retry_on_conflict(api, f"claiming {self._kind} {self.key!r}", self._claim_key)
        if isinstance(claim, str):
            return await self._replay(taken_by=claim)
        try:
            written = await self._send()
        except APIError as error:
            if not is_transient(error):
                with contextlib.suppress(ConflictError):
                    await claim.release()
            raise
        await note_holder(api, self._kind, self.key, written.resource)
        return written

    @property
    def _kind(self) -> str:
        return self.collection.envelope

    @property
    def _is_users_skill(self) -> bool:
        return self._kind == "skill" and self.owner is not None

    @property
    def _full_body(self) -> Json:
        # Go names the workspace in the body too, and a replay must be the very same request.
        body = self.body | {"workspace_id": self.collection.api.workspace}
        # The server gives a memory to its caller, but a skill only to a user that the body names.
        return body | {"user_id": self.owner} if self._is_users_skill else body

    @property
    def _fallback_operation(self) -> str:
        """The idempotency key to send if another user or resource has used up `operation`."""
        return f"digest-{digest(self.operation, self.key, self.owner)}"

    async def _claim_key(self) -> Claim | str:
        """Return the claim on the key if it was free, and otherwise the operation that took it."""
        claim = await Claim.read(self.collection.api, self._kind, self.key, self.owner)
        if (taken_by := await self._operation_holding_key(claim)) is not None:
            return taken_by
        if claim.is_held_against(self.operation):
            return str(claim.state["operation"])
        await claim.write(operation=self.operation)
        return claim

    async def _send(self) -> Written:
        try:
            return await self.collection.create(self._full_body, key=self.operation)
        except ConflictError as error:
            if not is_spent_idempotency_key(error):
                raise
        return await self.collection.create(self._full_body, key=self._fallback_operation)

    async def _operation_holding_key(self, claim: Claim) -> str | None:
        """Return the operation that created the key's holder, or None if the key is free."""
        holder_id = claim.state.get("holder")
        if holder_id and await self.collection.find(holder_id):
            return await self._creating_operation(holder_id)
        namesakes = await live_with_key(self.collection, self.key, self.owner)
        if holder := next((raw for raw in namesakes if raw["user_id"] == self.owner), None):
            return await self._creating_operation(holder["id"])
        # Release 0.1 gave no skill an owner.
        return None if self._is_users_skill else await self._operation_of_0_1(namesakes)

    async def _creating_operation(self, resource_id: str) -> str:
        history = await self.collection.revisions(resource_id, page_size=MAX_PAGE).collect()
        return str(history[-1]["operation_id"]) if history else ""

    async def _operation_of_0_1(self, namesakes: list[Json]) -> str | None:
        """Return the operation by which 0.1 created the key's holder, if that is a deleted one.

        Release 0.1 wrote no claims. An invalid create under its operation id shows whether that id
        has been used, since the server then answers with a conflict.
        """
        user_id = self.collection.api.user_id
        users = [user_id] if user_id and self._kind == "memory" else []
        operation = _PREFIX_OF_0_1 + digest(self.key, users)
        try:
            # An embedding service may fail on the blank text before the server refuses it.
            with contextlib.suppress(InvalidRequestError, ServerError):
                await self.collection.create(self.body | _INVALID_FIELDS[self._kind], key=operation)
        except ConflictError:
            # All users whom only a proxy knew had one operation id, so another may have used it.
            if operation not in [await self._creating_operation(raw["id"]) for raw in namesakes]:
                return operation
        return None

    async def _replay_as_shared_skill(self) -> Written | None:
        """Replay this operation if Go or 0.2 has run it. Those give a user's skill no owner."""
        for raw in await live_with_key(self.collection, self.key, None):
            if raw["user_id"] is None and raw["metadata"].get("created_by") == self.owner:
                with contextlib.suppress(ConflictError):
                    taken_by = await self._creating_operation(raw["id"])
                    return await attrs.evolve(self, owner=None)._replay(taken_by)
        return None

    async def _replay(self, taken_by: str) -> Written:
        """Return what this operation did before, or raise if another operation took the key."""
        for body in self._bodies_sent_as(taken_by):
            with contextlib.suppress(ConflictError):
                return await self.collection.create(body, key=taken_by)
        detail = f"{self._kind} {self.key!r} exists, or was deleted and can be restored"
        raise ConflictError(None, detail, "POST", self.collection.route)

    def _bodies_sent_as(self, operation: str) -> list[Json]:
        """Return each body that this create may have had, if it was sent as `operation`."""
        if any(stands_for(operation, ours) for ours in (self.operation, self._fallback_operation)):
            bodies = [self._full_body]
            if "refinement_metadata" in self.body and "metadata" not in self.body:
                # Go takes a lone `metadata` in an edit for the memory's own.
                as_go = {"metadata": self.body["refinement_metadata"], "refinement_metadata": {}}
                bodies.append(self._full_body | as_go)
            return bodies
        if operation.startswith(_PREFIX_OF_0_1):
            metadata = {**self.body.get("metadata", {}), CREATE_MARK: self.operation}
            return [self.body | {"metadata": metadata}]
        return []
