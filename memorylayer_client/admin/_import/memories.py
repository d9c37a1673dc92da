"""Restoring memories, which have no key to be found by, without doubling any."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import attrs

from ..._distilled.notices import RESTORED_PREFIX, restored_tag
from ..._memory.hits import MemoryHit
from ..._memory.unconditional import overwrite
from .._access import WorkspaceAccess
from .._records import MemoryRecord
from .._report import Tally
from .owners import Owners


async def remember(access: WorkspaceAccess, record: MemoryRecord) -> MemoryHit:
    kind: Any = record.type  # The call checks it.
    return await access.recaller().remember(
        record.content,
        type=kind,
        tags=record.tags,
        user_id=record.user_id,
        importance=record.importance,
        metadata=record.metadata,
        pinned=record.pinned,
    )


def _fingerprint(memory: MemoryHit | MemoryRecord, owner: str | None) -> str:
    """Return what identifies a memory. Importance and metadata are left out, since they drift."""
    return json.dumps([owner, memory.content.strip(), memory.type, sorted(_own_tags(memory))])


def _own_tags(memory: MemoryHit | MemoryRecord) -> list[str]:
    return [tag for tag in memory.tags if not tag.startswith(RESTORED_PREFIX)]


def _tied_to_its_thread(record: MemoryRecord, new_ids: Mapping[str, str]) -> MemoryRecord:
    """Tag a distilled memory, so that it still goes when its thread's text is deleted."""
    match record.user_id, record.metadata:
        case None, {"source": "chat_history", "thread_id": str(old_id)}:
            thread_id = new_ids.get(old_id, old_id)
            tags = [*_own_tags(record), restored_tag(thread_id)]
            return attrs.evolve(
                record, tags=tags, metadata=record.metadata | {"thread_id": thread_id}
            )
    return record


@attrs.define
class MemoryRestorer:
    """Matches each memory in the file with an equal one in the workspace, or else stores it."""

    owners: Owners
    tally: Tally
    new_ids: dict[str, str]
    _listed: set[str | None] = attrs.Factory(set)
    _fingerprint_by_id: dict[str, str] = attrs.Factory(dict)
    _unmatched: defaultdict[str, list[MemoryHit]] = attrs.Factory(lambda: defaultdict(list))
    _revived: int = 0

    async def restore(self, record: MemoryRecord) -> None:
        access = self.owners.accesses[record.user_id]
        await self._list(access, record.user_id)
        as_exported = _fingerprint(record, record.user_id)
        if self._fingerprint_by_id.get(record.id, as_exported) != as_exported:
            self.tally.leave_out(
                record.user_id, f"memory {record.id!r} has been edited since, and stays so"
            )
            return
        record = attrs.evolve(record, metadata=with_new_skill(record.metadata, self.new_ids))
        if (hit := self._take_match(record)) is None:
            hit = await remember(access, _tied_to_its_thread(record, self.tally.new_thread_ids))
            if self._is_new(hit):
                self.tally.counts[record.kind] += 1
                self._revived += record.archived
        self.new_ids[record.id] = hit.id
        if record.subtype and hit.subtype is None:
            await overwrite(access.api, hit.id, {"subtype": record.subtype})

    async def _list(self, access: WorkspaceAccess, owner: str | None) -> None:
        if owner not in self._listed:
            self._listed.add(owner)
            recaller = access.recaller()
            async for hit in recaller.memories(user_id=owner, include_shared=True, max_items=None):
                if self._is_new(hit):
                    self._unmatched[_fingerprint(hit, hit.user_id)].append(hit)

    def _take_match(self, record: MemoryRecord) -> MemoryHit | None:
        for owner in (record.user_id, record.user_id or self.owners.caller):
            alike = self._unmatched[_fingerprint(record, owner)]
            for hit in sorted(alike, key=lambda hit: hit.pinned):
                is_for_the_skill = hit.metadata.get("skill_id") == record.metadata.get("skill_id")
                if hit.pinned >= record.pinned and is_for_the_skill:
                    alike.remove(hit)
                    return hit
        return None

    def _is_new(self, hit: MemoryHit) -> bool:
        is_new = hit.id not in self._fingerprint_by_id
        self._fingerprint_by_id[hit.id] = _fingerprint(hit, hit.user_id)
        return is_new

    def finish(self) -> None:
        if self._revived:
            self.tally.notes.append(f"archived memories that are active again: {self._revived}")


def with_new_skill(metadata: dict[str, Any], new_ids: Mapping[str, str]) -> dict[str, Any]:
    """Return a memory's metadata with the new id of the skill that it is an addendum to."""
    skill_id = metadata.get("skill_id")
    is_renamed = isinstance(skill_id, str) and skill_id in new_ids
    return metadata | {"skill_id": new_ids[metadata["skill_id"]]} if is_renamed else metadata
