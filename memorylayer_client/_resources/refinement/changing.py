"""Replacing, deleting or restoring a resource, if it is still at the revision that the edit names.

The server decides that by the ETag, and replays an operation that it has already run. This module
adds what the server leaves out: it checks the resource's owner and key, and it finds the revision
that came before the edit, also for a replay.
"""

import functools
import re

import attrs

from ..._core.ids import digest
from ..._core.quirks import is_spent_idempotency_key
from ..._core.revisions import Collection, Json, Written
from ..._errors import ConflictError, NotFoundError, PermissionDeniedError
from ..ownership import writing_user
from ..views.claims import note_holder
from .kinds import KindRules
from .models import Edit


@attrs.frozen
class ResourceChange:
    """One operation that changes an existing resource. `operation` is its idempotency key."""

    collection: Collection
    kind: KindRules
    edit: Edit
    body: Json | None
    operation: str

    def __attrs_post_init__(self) -> None:
        etag = self.edit.expected_etag
        if not self.edit.resource_id or not etag:
            raise ValueError(f"a {self.edit.action} needs resource_id and expected_etag")
        if not isinstance(etag, str) or not re.fullmatch(r"[ -~]+", etag):
            raise ValueError(f"expected_etag {etag!r:.80} is not an ETag")

    async def run(self) -> tuple[Json, Written]:
        """Return the resource as the edit found it, and the result of the write."""
        kind, edit = self.kind, self.edit
        head = await self.collection.get(self._id)
        await self._check_owner_and_key(head)
        # No list shows a deleted memory or skill, and other clients delete skills too.
        if edit.resource_kind == "skill" or (kind.has_owner and edit.action == "delete"):
            await note_holder(self.collection.api, kind.envelope, edit.resource_key, head)
        try:
            written = await self._send()
        except NotFoundError:
            # The server does not replay the replace of a memory that has been deleted since.
            if (made := await self._revision_made_earlier()) is None:
                raise
            written = Written(made, replayed=True)
        if head["etag"] == edit.expected_etag:
            return head, written
        # A delete that a rollback tore apart has another ETag in the history, so go by the number.
        before = await self._revision_with(revision=written.resource["revision"] - 1)
        if before is None:
            raise ConflictError(None, "the expected revision is not in its history", *self._target)
        return before | {"etag": edit.expected_etag}, written

    @property
    def _id(self) -> str:
        return str(self.edit.resource_id)

    @property
    def _method_and_suffix(self) -> tuple[str, str]:
        return {
            "replace": ("PUT", self.kind.replace_suffix),
            "delete": self.kind.delete,
            "restore": ("POST", "/restore"),
        }[self.edit.action]

    @property
    def _target(self) -> tuple[str, str]:
        """The method and the path that an error names."""
        return self._method_and_suffix[0], f"{self.kind.route}/{self._id}"

    @property
    def _idempotency_keys(self) -> list[str]:
        """The keys to try in turn. The Go package knows only the first.

        The second serves if the same operation id created the memory or the skill. The third
        serves if another user has had both, since all users share one set of keys.
        """
        if not self.kind.has_owner:
            return [self.operation]
        second, third = digest(self.operation, "edit"), digest(self.operation, "edit", self._id)
        return [self.operation, f"digest-{second}", f"digest-{third}"]

    async def _check_owner_and_key(self, head: Json) -> None:
        name = self.kind.envelope
        # The server lets anyone change anyone's memories and skills.
        if self.kind.has_owner and head["user_id"] != await writing_user(self.collection.api):
            if head["user_id"] is not None:
                raise NotFoundError(None, f"the caller has no such {name}", *self._target)
            detail = f"this {name} is shared, so only an editor with no user may change it"
            raise PermissionDeniedError(None, detail, *self._target)
        if (key := head.get(self.kind.key_field)) != self.edit.resource_key:
            detail = f"its key is {key!r}, not {self.edit.resource_key!r}"
            raise ConflictError(None, detail, *self._target)

    async def _send(self) -> Written:
        method, suffix = self._method_and_suffix
        change = functools.partial(
            self.collection.change,
            method,
            self._id,
            suffix,
            etag=self.edit.expected_etag,
            body=self.body,
        )
        *first_keys, last_key = self._idempotency_keys
        for key in first_keys:
            try:
                return await change(key=key)
            except ConflictError as error:
                if not is_spent_idempotency_key(error):
                    raise
                # The caller must not give one operation id to two edits of one resource.
                made = await self._revision_with(operation_id=key)
                if made is not None and made["action"] != "create":
                    raise
        return await change(key=last_key)

    async def _revision_made_earlier(self) -> Json | None:
        for key in self._idempotency_keys:
            if made := await self._revision_with(operation_id=key, action=self.edit.action):
                return made
        return None

    async def _revision_with(self, **fields: object) -> Json | None:
        async for revision in self.collection.revisions(self._id):
            if all(revision[name] == value for name, value in fields.items()):
                return revision
        return None
