"""Applying a refinement's edits, each checked against the revision that it was made for."""

import functools
import re

import attrs

from ..._core.api import Client
from ..._core.ids import digest
from ..._core.journaled import Journaled
from ..._core.quirks import is_spent_idempotency_key
from ..._core.revisions import Collection, Json, Written, idempotency_key
from ..._errors import ConflictError, NotFoundError
from ..views.claims import note_holder
from .creation import Creation
from .kinds import KINDS, Kind
from .models import Action, Edit, Mutation, ResourceKind
from .rules import check_choice, check_key

_CLAIMED = ("memory", "skill")
_SKILL_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")


class RefinementResourceEditor(Client):
    """Creates, replaces, deletes and restores notes, memories, specifications and skills."""

    async def apply(self, operation_id: str, edit: Edit) -> Mutation:
        """Carry out an edit once, however often it is given with this `operation_id`.

        A stale `expected_etag` raises `PreconditionFailedError`, and a taken or mismatched key
        raises its parent, `ConflictError`. A replace is total: fields left out go to defaults.
        """
        key = idempotency_key(operation_id)
        check_choice("action", edit.action, Action)
        kind = KINDS[check_choice("resource_kind", edit.resource_kind, ResourceKind)]
        body = kind.body(edit) if edit.action in ("create", "replace") else None
        collection_type = Journaled if edit.resource_kind in _CLAIMED else Collection
        collection = collection_type(self._api, kind.route, kind.envelope)
        if edit.action == "create":
            old, written = None, await self._create(collection, kind, edit, body or {}, key)
        else:
            old, written = await self._change(collection, kind, edit, body, key)
        before, after = kind.snapshot(old) if old else None, kind.snapshot(written.resource)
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

    async def _create(
        self, collection: Collection, kind: Kind, edit: Edit, body: Json, key: str
    ) -> Written:
        name = edit.resource_key
        check_key("resource_key", name)
        body[kind.key_field] = name
        if edit.resource_kind == "memory":
            body["user_id"] = self._api.user_id
            return await Creation(collection, name, body, key).carry_out()
        if edit.resource_kind != "skill":
            return await collection.create(body, key=key)
        if not _SKILL_NAME.fullmatch(name):
            raise ValueError(
                f"skill name {name!r} must be up to 64 lower-case letters, digits and inner hyphens"
            )
        if body.pop("enabled", True) is False:
            raise ValueError("the server creates every skill enabled; disable it with a replace")
        return await Creation(collection, name, body, key).carry_out()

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
        if head.get(kind.key_field) != edit.resource_key:
            detail = f"its key is {head.get(kind.key_field)!r}, not {edit.resource_key!r}"
            raise ConflictError(None, detail, method, path)
        if edit.action == "delete" and edit.resource_kind in _CLAIMED:
            await note_holder(self._api, kind.envelope, edit.resource_key, head)
        # The id that created a memory or a skill may serve one edit as well, under this key.
        second_key = f"digest-{digest(key, 'edit')}"
        send = functools.partial(collection.change, method, item_id, suffix, etag=etag, body=body)
        try:
            try:
                written = await send(key=key)
            except ConflictError as error:
                if edit.resource_kind not in _CLAIMED or not is_spent_idempotency_key(error):
                    raise
                spender = await _revision(collection, item_id, operation_id=key)
                if spender is not None and spender["action"] != "create":
                    raise
                written = await send(key=second_key)
        except NotFoundError:
            # The server does not replay the replace of a memory that has been deleted since.
            find = functools.partial(_revision, collection, item_id, action=edit.action)
            past = await find(operation_id=key) or await find(operation_id=second_key)
            if past is None:
                raise
            written = Written(past, replayed=True)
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
