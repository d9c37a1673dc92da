"""The client that applies a refinement's edits."""

import re

import attrs

from ..._core.api import Client
from ..._core.revisions import Json, Written, idempotency_key
from ..._memory.lineage import Lineage
from ..ownership import writing_user
from .changing import ResourceChange
from .creation import Creation
from .finding import find_owned, find_shared
from .kinds import KINDS, KindRules
from .models import Action, Edit, Mutation, ResourceKind, ResourceSnapshot
from .rules import check_choice, check_key

_SKILL_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")


class RefinementResourceEditor(Client):
    """Creates, replaces, deletes and restores notes, memories, specifications and skills.

    Notes and specifications belong to the workspace. A memory or a skill belongs to the user whose
    editor created it, so each user has their own keys. An editor with no user creates and changes
    the shared ones. A program whose id starts with `sv::` or `ag::` counts as no user.
    """

    async def get(self, kind: ResourceKind, key: str) -> ResourceSnapshot | None:
        """Return the caller's resource with this key, even a disabled or deleted one, or None.

        Its `resource_id` and `etag` are what a replace, a delete or a restore needs. To publish a
        resource on every deploy, create it if this returns None. Otherwise restore it if it is
        deleted, and then replace it.
        """
        rules = KINDS[check_choice("kind", kind, ResourceKind)]
        check_key("key", key)
        collection = rules.collection(self._api)
        if rules.has_owner:
            head = await find_owned(collection, key, await writing_user(self._api))
        else:
            head = await find_shared(collection, key)
        return None if head is None else await self._snapshot(rules, head)

    async def apply(self, operation_id: str, edit: Edit) -> Mutation:
        """Carry out an edit once, however often it is given with this `operation_id`.

        Give each edit an operation id of its own. The Go package can repeat the operation too, if
        the id is up to 200 ASCII characters with no space. Creating a memory lists the workspace's
        memories, to make sure that the key is free.

        Raises:
            PreconditionFailedError: The resource has changed since `expected_etag`.
            ConflictError: The key is taken, perhaps by a deleted resource, or it is not the key
                of `resource_id`. A create whose process died holds its key for five minutes,
                during which only the same operation can create it.
            NotFoundError: The resource does not exist, or is another user's.
            PermissionDeniedError: A user tried to change a shared memory or skill.
            ValueError: The content lacks a field or has an unknown one, or it is a specification
                that `AgentSpecificationProvider` could not load. Nothing was sent.
        """
        operation = idempotency_key(operation_id)
        check_choice("action", edit.action, Action)
        rules = KINDS[check_choice("resource_kind", edit.resource_kind, ResourceKind)]
        body = rules.body(edit) if edit.action in ("create", "replace") else None
        if edit.action == "create":
            before, written = None, await self._create(rules, edit, body or {}, operation)
        else:
            change = ResourceChange(rules.collection(self._api), rules, edit, body, operation)
            found, written = await change.run()
            before = await self._snapshot(rules, found)
        if body is None:  # A delete or a restore keeps the text that it found.
            after = await self._snapshot(rules, written.resource)
        else:
            after = rules.snapshot(written.resource)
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

    async def _snapshot(self, rules: KindRules, raw: Json) -> ResourceSnapshot:
        """Return a snapshot without the text that the server has merged in from other memories."""
        is_memory = rules.envelope == "memory"
        return rules.snapshot(await Lineage(self._api).as_written(raw) if is_memory else raw)

    async def _create(self, rules: KindRules, edit: Edit, body: Json, operation: str) -> Written:
        collection, key = rules.collection(self._api), edit.resource_key
        check_key("resource_key", key)
        body[rules.key_field] = key
        if not rules.has_owner:
            return await collection.create(body, key=operation)
        if edit.resource_kind == "memory":
            body["user_id"] = self._api.user_id
        elif not _SKILL_NAME.fullmatch(key):
            raise ValueError(
                f"skill name {key!r} must be up to 64 lower-case letters, digits and inner hyphens"
            )
        elif body.pop("enabled", True) is False:
            raise ValueError("the server creates every skill enabled; disable it with a replace")
        return await Creation(collection, key, body, operation, await writing_user(self._api)).run()
