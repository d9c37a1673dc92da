"""Restoring notes, specifications, skills and keyed memories, whose keys outlast a delete."""

import attrs

from ..._core.api import Api
from ..._core.create_mark import without_create_mark
from ..._core.ids import digest, is_addressable
from ..._core.revisions import Collection, Json
from ..._core.torn_writes import MEMORY_FIELDS
from ..._memory.listing import list_all
from ..._memory.requests import stored_user
from ..._resources.refinement.kinds import KINDS
from ..._resources.views.claims import Claim, note_holder
from .. import _collections, _skill_files
from .._records import KeyedMemory, Resource, SkillRecord
from .._report import Tally
from .memories import with_new_skill
from .owners import Owners

# The server writes these into a skill's metadata.
_STAMPS = "created_by", "updated_by"


@attrs.define
class EditableRestorer:
    """Restores keyed resources, and notes in `new_ids` what each id and ETag has become."""

    owners: Owners
    tally: Tally
    new_ids: dict[str, str]
    _listed: dict[tuple[str, str | None], dict[tuple[str | None, str], Json]] = attrs.Factory(dict)

    async def restore(self, record: Resource) -> None:
        api, owner = self.owners.accesses[record.user_id].api, record.user_id
        kind = "memory" if isinstance(record, KeyedMemory) else record.kind
        if isinstance(record, KeyedMemory):
            owner = owner or stored_user(self.owners.caller)
            metadata = with_new_skill(record.content["metadata"], self.new_ids)
            record = attrs.evolve(record, content=record.content | {"metadata": metadata})
        item = _Item(_collections.editable(api, kind), kind, record)
        head = await self._find(item, record.user_id) or await self._find(item, owner)
        self.tally.counts[record.kind] += head is None or head["deleted_at"] is not None
        head = await item.bring_back(head)
        self.new_ids[record.id] = head["id"]
        if item.differs_from(head):
            self.tally.leave_out(owner, f"{record.label} has been changed since, and stays so")
            return
        if isinstance(record, SkillRecord):
            await self._restore_files(api, head["id"], record)
            head = await item.collection.get(head["id"])
        if record.etag:
            self.new_ids[record.etag] = head["etag"]

    async def _find(self, item: "_Item", owner: str | None) -> Json | None:
        """Return the key's holder, which may be deleted.

        A create that finds the key taken would roll back other clients' writes.
        """
        api, key, key_field = item.collection.api, item.record.key, KINDS[item.kind].key_field
        if (listing := (item.kind, owner if item.kind == "memory" else None)) not in self._listed:
            heads = await _list(item.collection, item.kind, owner)
            self._listed[listing] = {(raw.get("user_id"), raw[key_field]): raw for raw in heads}
        if (head := self._listed[listing].get((owner, key))) or item.kind not in (
            "memory",
            "skill",
        ):
            return head
        # No list shows a deleted resource. Its claim has its id, and so may the file.
        holder = (await Claim.read(api, item.kind, key, owner)).state.get("holder")
        for item_id in filter(is_addressable, [holder or "", item.record.id]):
            head = await item.collection.find(item_id)
            if head and (head["user_id"], head[key_field]) == (owner, key):
                return head
        return None

    async def _restore_files(self, api: Api, skill_id: str, record: SkillRecord) -> None:
        existing = await _skill_files.list_files(api, skill_id)
        for file in record.files:
            if (path := file["path"]) not in existing:
                await _skill_files.write_file(api, skill_id, file)
            elif existing[path]["content_hash"] != _skill_files.content_hash(file):
                reason = f"file {path!r} of {record.label} has been changed since, and stays so"
                self.tally.leave_out(record.user_id, reason)


async def _list(collection: Collection, kind: str, owner: str | None) -> list[Json]:
    if kind == "memory":
        return await list_all(collection.api, [owner]).collect()
    if kind == "skill":
        return await _collections.list_skills(collection.api)
    return await _collections.all_heads(collection, include_deleted=True)


@attrs.frozen
class _Item:
    """One record, and the writes that bring it back."""

    collection: Collection
    kind: str
    record: Resource

    @property
    def _operation(self) -> str:
        """The start of each write's idempotency key, by which a later import recognises it."""
        return f"import-{digest(self.record.user_id, self.record.key, self.record.content)}"

    @property
    def _replaceable(self) -> Json:
        fields = MEMORY_FIELDS if self.kind == "memory" else self.record.FIELDS
        return {name: self.record.content[name] for name in fields}

    def differs_from(self, head: Json) -> bool:
        return any(
            _plain(name, head[name]) != _plain(name, value)
            for name, value in self._replaceable.items()
        )

    async def bring_back(self, head: Json | None) -> Json:
        """Create or undelete the resource and return it, without undoing others' changes."""
        was_gone = head is None or head["deleted_at"]
        if head is None:
            head = await self._create()
        elif head["deleted_at"]:
            head = await self._change(head, "POST", "/restore", None)
        # It was deleted in another state than the file's, or is a skill that must be disabled.
        if self.differs_from(head) and (was_gone or await self._wrote_last(head)):
            suffix = KINDS[self.kind].replace_suffix
            head = await self._change(head, "PUT", suffix, self._replaceable)
        return head

    async def _create(self) -> Json:
        body = self.record.content | {KINDS[self.kind].key_field: self.record.key}
        has_owner = self.kind in ("memory", "skill")
        if has_owner:
            body["user_id"] = self.record.user_id
        if self.kind == "skill":
            del body["enabled"]  # The server creates every skill enabled.
        head = (await self.collection.create(body, key=self._operation)).resource
        if has_owner:
            await note_holder(self.collection.api, self.kind, self.record.key, head)
        return head

    async def _change(self, head: Json, method: str, suffix: str, body: Json | None) -> Json:
        etag, key = head["etag"], f"{self._operation}-{digest(head['etag'])}"
        change = self.collection.change(method, head["id"], suffix, etag=etag, key=key, body=body)
        return (await change).resource

    async def _wrote_last(self, head: Json) -> bool:
        newest = (await self.collection.revisions(head["id"], page_size=1).page()).items
        return any(state["operation_id"].startswith(self._operation) for state in newest)


def _plain(name: str, value: object) -> object:
    if name != "metadata" or not isinstance(value, dict):
        return value
    return {key: one for key, one in without_create_mark(value).items() if key not in _STAMPS}
