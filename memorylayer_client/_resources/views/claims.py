"""Small records that lead to what the server cannot list, kept as the observations of one view.

The server cannot say whether a deleted memory or skill holds a key, and a create under a taken key
rolls back other clients' writes. An observation has an ETag and is read by its name, so each key
gets one, called its claim. A claim's metadata is in one of three states:

- `{}`: the key is free.
- `{"operation": id}`: that operation is creating the key, and others must not.
- `{"holder": id}`: that resource has the key, even if it has been deleted since.

The same view keeps leads, as `{"lead": id}`. A lead is the id of one user's thread or memory that
no list will show, so that erasing the user can still find it.
"""

import contextlib
import uuid
from datetime import UTC, datetime, timedelta

import attrs

from ..._core.api import Api
from ..._core.ids import digest
from ..._core.revisions import Json, retry_on_conflict
from ..._errors import NotFoundError, PermissionDeniedError
from .routes import observations, views

VIEW_ID = "memorylayer-client.claims"
# After this long, an operation that has not finished its create is taken to have died.
_LEASE = timedelta(minutes=5)


@attrs.define
class Claim:
    """One key's claim as it was read. A write raises `ConflictError` if it has changed since."""

    api: Api
    name: str
    record: Json | None

    @classmethod
    async def read(cls, api: Api, kind: str, key: str, user_id: str | None) -> "Claim":
        claim = cls(api, digest(kind, key, user_id), None)
        with contextlib.suppress(PermissionDeniedError):
            claim.record = await observations(api, VIEW_ID).find(claim.name)
        return claim

    @property
    def state(self) -> Json:
        return self.record["metadata"] if self.record else {}

    async def write(self, **state: str) -> None:
        body = {"generation": uuid.uuid4().hex, "sequence": 0, "metadata": state}
        body["observed_at"] = datetime.now(UTC).isoformat()
        etag = self.record["etag"] if self.record else None
        claims = observations(self.api, VIEW_ID)
        # A caller who may not write views can still create resources, though with no claim.
        with contextlib.suppress(PermissionDeniedError):
            try:
                written = await claims.change("PUT", self.name, etag=etag, body=body)
            except NotFoundError:
                await views(self.api).create({"view_id": VIEW_ID, "kind": "overlay"}, key=VIEW_ID)
                written = await claims.change("PUT", self.name, etag=etag, body=body)
            self.record = written.resource

    async def release(self) -> None:
        """Say that the key is free again, after a create that was refused."""
        await self.write()

    def is_held_against(self, operation: str) -> bool:
        """Whether another operation is creating the key, and its lease has not run out."""
        if self.record is None or self.state.get("operation", operation) == operation:
            return False
        return datetime.now(UTC) - datetime.fromisoformat(self.record["observed_at"]) < _LEASE


async def note_holder(api: Api, kind: str, key: str, resource: Json) -> None:
    """Record which resource holds a key, so that it can be found once it is deleted."""

    async def attempt() -> None:
        claim = await Claim.read(api, kind, key, resource["user_id"])
        if claim.state.get("holder") != resource["id"]:
            await claim.write(holder=resource["id"])

    await retry_on_conflict(api, f"noting the holder of {kind} {key!r}", attempt)


async def holders(api: Api) -> list[str]:
    """Return the ids of the memories and skills that hold a key, which may be deleted or erased."""
    return [
        raw["metadata"]["holder"] for raw in await _all_claims(api) if "holder" in raw["metadata"]
    ]


async def note_lead(api: Api, kind: str, item_id: str, user_id: str) -> bool:
    """Record a lead to a user's thread or memory. Return False if the caller may not write it."""

    async def attempt() -> bool:
        claim = await Claim.read(api, f"lead to {kind}", item_id, user_id)
        if claim.record is None:
            await claim.write(lead=item_id)
        return claim.record is not None

    return await retry_on_conflict(api, f"noting {kind} {item_id}", attempt)


async def leads(api: Api, kind: str, user_id: str) -> list[str]:
    """Return the ids in a user's leads of one kind."""
    # A lead does not store its user, but its name is a digest that includes the user.
    noted = {raw["observer_id"]: raw["metadata"].get("lead") for raw in await _all_claims(api)}
    return [
        lead for name, lead in noted.items() if name == digest(f"lead to {kind}", lead, user_id)
    ]


async def _all_claims(api: Api) -> list[Json]:
    try:
        return await observations(api, VIEW_ID).heads(None)
    except NotFoundError:
        return []
