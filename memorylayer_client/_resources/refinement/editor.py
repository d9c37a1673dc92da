"""Applying a refinement's edits, each checked against the revision that it was made for."""

import functools
import re

import attrs

from ..._core.api import Client
from ..._core.identity import calling_user
from ..._core.ids import digest
from ..._core.journaled import Journaled
from ..._core.quirks import is_spent_idempotency_key
from ..._core.revisions import Collection, Json, Written, idempotency_key
from ..._errors import ConflictError, NotFoundError, PermissionDeniedError
from ..._memory.lineage import Lineage
from ..._memory.requests import stored_user
from ..views.claims import note_holder
from .creation import Creation
from .finding import find_owned, find_shared
from .kinds import KINDS, Kind
from .models import Action, Edit, Mutation, ResourceKind, ResourceSnapshot
from .rules import check_choice, check_key

_SKILL_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")


class RefinementResourceEditor(Client):
    """Creates, replaces, deletes and restores notes, memories, specifications and skills.

    A user edits their own memories and skills, and a caller with no user the shared ones.
    """

    async def get(self, kind: ResourceKind, key: str) -> ResourceSnapshot | None:
        """Return the caller's resource with this key, even a disabled or deleted one, or None.

        Its `resource_id` and `etag` are what a replace, a delete or a restore needs.
        """
        chosen = KINDS[check_choice("kind", kind, ResourceKind)]
        check_key("key", key)
        collection = self._collection(chosen)
        if chosen.has_owner:
            head = await find_owned(collection, key, await self._owner())
        else:
            head = await find_shared(collection, key)
        return None if head is None else await self._snapshot(chosen, head)

    async def apply(self, operation_id: str, edit: Edit) -> Mutation:
        """Carry out an edit once, however often it is given with this `operation_id`.

        A stale `expected_etag` raises `PreconditionFailedError`, and a taken or mismatched key
        raises its parent, `ConflictError`. A replace is total: fields left out go to defaults.
        """
        key = idempotency_key(operation_id)
        check_choice("action", edit.action, Action)
        kind = KINDS[check_choice("resource_kind", edit.resource_kind, ResourceKind)]
        body = kind.body(edit) if edit.action in ("create", "replace") else None
        collection = self._collection(kind)
        if edit.action == "create":
            old, written = None, await self._create(collection, kind, edit, body or {}, key)
        else:
            old, written = await self._change(collection, kind, edit, body, key)
        before = await self._snapshot(kind, old) if old else None
        after = kind.snapshot(written.resource)
        if body is None:  # A delete or a restore keeps the text that it found.
            after = await self._snapshot(kind, written.resource)
        done = attrs.evolve(
            edit,
            resource_id=after.resource_id,
            applied=True,
            before=before,
            after=after,
            before_etag=before.etag if before else None,
            after_etag=after.etag,
        )
        return Mutation(edit=done, before=before, after=after, replayed=written.replayed)

    def _collection(self, kind: Kind) -> Collection:
        return (Journaled if kind.has_owner else Collection)(self._api, kind.route, kind.envelope)

    async def _snapshot(self, kind: Kind, raw: Json) -> ResourceSnapshot:
        """Leave out what the server has merged into a memory, which may be another user's."""
        is_memory = kind.envelope == "memory"
        return kind.snapshot(await Lineage(self._api).as_written(raw) if is_memory else raw)

    async def _owner(self) -> str | None:
        return stored_user(await calling_user(self._api))

    async def _check_owner(self, kind: Kind, head: Json, method: str, path: str) -> None:
        """Refuse what is not the caller's. The server lets anyone change anyone's."""
        if head["user_id"] == await self._owner():
            return
        if head["user_id"] is not None:
            raise NotFoundError(None, f"the caller has no such {kind.envelope}", method, path)
        detail = f"this {kind.envelope} is shared, so only an editor with no user may change it"
        raise PermissionDeniedError(None, detail, method, path)

    async def _create(
        self, collection: Collection, kind: Kind, edit: Edit, body: Json, key: str
    ) -> Written:
        name = edit.resource_key
        check_key("resource_key", name)
        body[kind.key_field] = name
        if edit.resource_kind == "memory":
            body["user_id"] = self._api.user_id
            return await Creation(collection, name, body, key, await self._owner()).carry_out()
        if edit.resource_kind != "skill":
            return await collection.create(body, key=key)
        if not _SKILL_NAME.fullmatch(name):
            raise ValueError(
                f"skill name {name!r} must be up to 64 lower-case letters, digits and inner hyphens"
            )
        if body.pop("enabled", True) is False:
            raise ValueError("the server creates every skill enabled; disable it with a replace")
        return await Creation(collection, name, body, key, await self._owner()).carry_out()

    async def _change(
        self, collection: Collection, kind: Kind, edit: Edit, body: Json | None, key: str
    ) -> tuple[Json, Written]:
        item_id, etag = edit.resource_id, edit.expected_etag
        if not item_id or not etag:
            raise ValueError(f"a {edit.action} needs resource_id and expected_etag")
        if not isinstance(etag, str) or not re.fullmatch(r"[ -~]+", etag):
            raise ValueError(f"expected_etag {etag!r:.80} is not an ETag")
        method, suffix = {
            "replace": ("PUT", kind.replace_suffix),
            "delete": kind.delete,
            "restore": ("POST", "/restore"),
        }[edit.action]
        path = f"{kind.route}/{item_id}"
        head = await collection.get(item_id)
        if kind.has_owner:
            await self._check_owner(kind, head, method, path)
        if head.get(kind.key_field) != edit.resource_key:
            detail = f"its key is {head.get(kind.key_field)!r}, not {edit.resource_key!r}"
            raise ConflictError(None, detail, method, path)
        # Other clients make and delete skills too, and no list shows a deleted one.
        if edit.resource_kind == "skill" or (kind.has_owner and edit.action == "delete"):
            await note_holder(self._api, kind.envelope, edit.resource_key, head)
        # The id that created a memory or a skill may serve one edit as well, under the second key.
        # All users' operations share one set of keys, so the third is for this resource alone.
        keys = [key]
        if kind.has_owner:
            keys += [f"digest-{digest(key, 'edit')}", f"digest-{digest(key, 'edit', item_id)}"]

        async def send() -> Written:
            change = functools.partial(collection.change, method, item_id, suffix, etag=etag)
            for used in keys[:-1]:
                try:
                    return await change(key=used, body=body)
                except ConflictError as error:
                    if not is_spent_idempotency_key(error):
                        raise
                    spender = await _revision(collection, item_id, operation_id=used)
                    if spender is not None and spender["action"] != "create":
                        raise
            return await change(key=keys[-1], body=body)

        try:
            written = await send()
        except NotFoundError:
            # The server does not replay the replace of a memory that has been deleted since.
            find = functools.partial(_revision, collection, item_id, action=edit.action)
            past = [state for used in keys if (state := await find(operation_id=used))]
            if not past:
                raise
            written = Written(past[0], replayed=True)
        if head["etag"] == etag:
            return head, written
        # By number, since a delete that had to be mended has another ETag in the history.
        before = await _revision(collection, item_id, revision=written.resource["revision"] - 1)
        if before is None:
            raise ConflictError(None, "the expected revision is not in its history", method, path)
        return before | {"etag": etag}, written


async def _revision(collection: Collection, item_id: str, **wanted: object) -> Json | None:
    async for state in collection.revisions(item_id):
        if all(state[field] == value for field, value in wanted.items()):
            return state
    return None
