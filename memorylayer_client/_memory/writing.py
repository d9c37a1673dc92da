"""Storing a memory once, and changing one without undoing another writer's change.

A plain write would overwrite any similar memory, even another user's, and could not be repeated. So
a memory is stored under a key that is a digest of its fields. That is its idempotency key as well,
so the server turns a duplicate away before the insert, whose failure would roll back other clients'
writes.

A key is *spent* once its memory has been changed or rolled back, or another user has taken it. The
writer then searches for the memory, and otherwise goes on to the next of a fixed series of keys.
Identical calls that overlap during rollbacks can end on different keys and store the text twice. A
create that is half undone can leave its metadata in a revision that no request reaches.
"""

import contextlib
import re
import time
import uuid

from .._core.api import Api
from .._core.identity import calling_user, has_user
from .._core.ids import digest
from .._core.quirks import is_spent_idempotency_key
from .._core.replies import ignore
from .._core.revisions import MAX_PAGE, Json, retry_on_conflict
from .._core.rollbacks import RolledBackError, until_kept
from .._core.torn_writes import MEMORY_FIELDS
from .._errors import ConflictError
from . import marks
from .lineage import Lineage
from .marks import KEY_PREFIX
from .requests import ROUTE, UNRANKED, Search, memories, stored_user
from .unconditional import overwrite

_SENTENCE_END = re.compile(r"[.;?!](?:\s|$)")
_DERIVED_METADATA = {"entities", "entity_types", "speaker", "tier_method", "tier_source_spans"}
# Decay archives no memory that has been used this often.
_USES_TO_STAY = 4


async def store(api: Api, fields: Json, *, pinned: bool) -> Json:
    """Return the one live memory with these fields, creating or restoring it if need be."""

    async def attempt() -> Json:
        head = await until_kept(api, "remembering", lambda: _find_or_create(api, fields))
        home = Lineage(api).api_for(head)  # The server may have filed it in the user's global one.
        stays_pinned = head["pinned"] and not head["deleted_at"]
        if head["deleted_at"]:
            written = await memories(home).change("POST", head["id"], "/restore", etag=head["etag"])
            head = written.resource
        if head["importance"] < fields["importance"]:
            # The server's decay has lowered it.
            await overwrite(home, head["id"], {"importance": fields["importance"]})
            head["importance"] = fields["importance"]
        await _prevent_archiving(home, head)
        changes = {"type": fields["type"], "pinned": pinned or stays_pinned}
        if head["content"] != fields["content"]:
            # It has its placeholder, or a text that the server has merged in.
            changes |= marks.sealed(head, fields["content"]) | {"tags": fields["tags"]}
        return await revise(home, head, **changes)

    return await retry_on_conflict(api, "remembering", attempt)


async def _prevent_archiving(api: Api, head: Json) -> None:
    """Use a memory so often that the server never archives it. An empty update is one use.

    No list shows an archived memory, and the search of a user or an agent finds no shared one.
    """
    if (missing := _USES_TO_STAY - head["access_count"]) > 0:
        body = {"operations": [{"op": "update", "memory_id": head["id"]}] * missing}
        await api.call(api.request("POST", f"{ROUTE}/batch", body=body), ignore)


async def _find_or_create(api: Api, fields: Json) -> Json:
    """Return the memory for these fields. It may lack its text, be overwritten or be hidden."""
    for variant in _key_variants():
        key, head, may_be_there = KEY_PREFIX + digest(fields, variant), None, False
        try:
            written, head = await memories(api).create_once(_creation_body(fields, key), key)
        except ConflictError as error:
            # The memory may be there under this key, if a rollback took only the key's record.
            may_be_there = not is_spent_idempotency_key(error)
            head = None if may_be_there else await _stored_by_earlier_release(api, fields, key)
        else:
            if not written.replayed and head is None:
                raise RolledBackError(api.request("POST", ROUTE))
        if head and not await _is_usable_for(api, head, fields["content"]):
            head = None
        if may_be_there or (variant == 0 and (head is None or head["deleted_at"])):
            head = await _search_for(api, fields) or head
        if head is not None:
            return head
    key = KEY_PREFIX + uuid.uuid4().hex
    return (await memories(api).create(_creation_body(fields, key), key=key)).resource


def _creation_body(fields: Json, key: str) -> Json:
    """Return the body that creates a memory. `marks` says why the text is not in it."""
    return fields | {"logical_key": key, "content": marks.placeholder(key), "tags": []}


async def _stored_by_earlier_release(api: Api, fields: Json, key: str) -> Json | None:
    """Return the memory that 0.1 or 0.2 stored under a spent key, by replaying their request."""
    # To keep the server from splitting a text of several sentences, 0.2 sent it as this type.
    is_splittable = len(_SENTENCE_END.findall(fields["content"])) > 1
    body = fields | {"logical_key": key} | ({"type": "working"} if is_splittable else {})
    with contextlib.suppress(ConflictError):
        return (await memories(api).create_once(body, key))[1]
    return None


async def _is_usable_for(api: Api, head: Json, content: str) -> bool:
    """Whether a memory has this text or is waiting for it, and the caller can recall it."""
    if head["status"] != "active" and head["user_id"] is None and await has_user(api):
        return False
    return (
        marks.has_placeholder(head) or (await Lineage(api).as_written(head))["content"] == content
    )


def _key_variants() -> list[object]:
    # With the hour in them, racing writers agree on keys, and skip those that were spent earlier.
    hour = int(time.time() // 3600)
    return [0, 1, 2, *([hour, number] for number in range(10))]


async def _search_for(api: Api, fields: Json) -> Json | None:
    """Return a live memory with these fields, whatever its key."""
    owner = stored_user(fields["user_id"] or await calling_user(api))
    options = {"query": fields["content"] + " .", "user_id": owner, "recency_weight": 0}
    for raw in await Search(api, options | {"min_relevance": 0, "include_archived": True}).more(5):
        if raw["user_id"] != owner or not (raw["status"] == "active" or marks.is_remembered(raw)):
            continue
        metadata = {
            name: value
            for name, value in raw["metadata"].items()
            if name in fields["metadata"] or name not in _DERIVED_METADATA
        }
        found = await Lineage(api).as_written(raw) | {"metadata": metadata}
        if all(found[name] == fields[name] for name in ("content", "type", "tags", "metadata")):
            await memories(api).confirm(raw["id"], raw)
            return raw | UNRANKED
    return None


async def as_remembered(api: Api, head: Json, content: str) -> Json:
    """Return the fields with which `store` would have made this memory, had it had that text."""
    # Recalls and decay move the importance, and the server adds to the metadata.
    history = await memories(api).revisions(head["id"], page_size=MAX_PAGE).collect()
    first = history[-1] if history else head  # A rollback can take the revision alone.
    return {
        "content": content,
        "type": head["type"],
        "tags": head["tags"],
        "user_id": api.user_id or (None if await has_user(api) else head["user_id"]),
        "importance": first["importance"],
        "metadata": {k: v for k, v in first["metadata"].items() if k not in _DERIVED_METADATA},
    }


async def replace_text(api: Api, head: Json, content: str) -> Json:
    """Return the memory with a new text, where remembering that text will find it.

    The write spends the key that `store` would try first, which makes that search for the text.
    """
    written = await Lineage(api).as_written(head)
    if head["content"] == written["content"] == content:
        return head
    changes: Json = {"content": content}
    # If the server has merged this very text in, only a seal shows that it is now meant.
    if marks.is_remembered(head) or head["content"] == content:
        changes = marks.sealed(head, content)
    if written["tags"] != head["tags"]:
        changes["tags"] = written["tags"]
    if marks.is_remembered(head):
        fields = await as_remembered(api, written, content)
        try:
            return await revise(api, head, key=KEY_PREFIX + digest(fields, 0), **changes)
        except ConflictError as error:
            if not is_spent_idempotency_key(error):
                raise
    return await revise(api, head, **changes)


async def revise(api: Api, head: Json, *, key: str | None = None, **changes: object) -> Json:
    """Return the memory with some fields changed, or raise `ConflictError` if `head` is old."""
    if key is None and all(head[name] == value for name, value in changes.items()):
        return head
    if head["logical_key"] is None:
        # The server has no conditional write for these, but this one touches nothing else.
        return await overwrite(api, head["id"], changes)
    body = {name: head[name] for name in MEMORY_FIELDS} | changes
    written = await memories(api).change(
        "PUT", head["id"], "/semantic", etag=head["etag"], key=key, body=body
    )
    return written.resource
