"""Storing a memory once, and changing one without undoing another writer's change.

A plain write would overwrite any similar memory, even another user's, and could not be repeated.
So a memory is stored under a key made from its fields, which is its idempotency key as well: the
server then turns a duplicate away before the insert, whose failure would roll back other clients'
writes.
"""

import re
import time
import uuid

from .._core.api import Api
from .._core.confirming import RolledBackError, until_kept
from .._core.identity import has_user
from .._core.ids import digest
from .._core.journaled import MEMORY_FIELDS
from .._core.quirks import is_spent_idempotency_key
from .._core.revisions import MAX_PAGE, Json, contend
from .._errors import ConflictError
from .requests import ROUTE, UNRANKED, Search, memories, passed_user_filter, stored_user
from .unconditional import overwrite

KEY_PREFIX = "remember/"

_SENTENCE_END = re.compile(r"[.;?!](?:\s|$)")
_DERIVED_METADATA = {"entities", "entity_types", "speaker", "tier_method", "tier_source_spans"}


async def store(api: Api, fields: Json, *, pinned: bool) -> Json:
    """Return the one live memory with these fields, creating or restoring it if need be."""

    async def attempt() -> Json:
        head = await until_kept(api, "remembering", lambda: _place(api, fields))
        stays_pinned = head["pinned"] and not head["deleted_at"]
        if head["deleted_at"]:
            written = await memories(api).change("POST", head["id"], "/restore", etag=head["etag"])
            head = written.resource
        if head["importance"] < fields["importance"]:
            # Decay has been at work, and would otherwise archive it within days.
            await overwrite(api, head["id"], {"importance": fields["importance"]})
            head["importance"] = fields["importance"]
        return await revise(api, head, type=fields["type"], pinned=pinned or stays_pinned)

    return await contend(api, "remembering", attempt)


async def _place(api: Api, fields: Json) -> Json:
    """Return a memory with this text that is not archived, but may have been forgotten."""
    # With an LLM the server splits a text of several sentences, and merges the facts into other
    # users' memories. It spares a working memory, and does not look again when the type changes.
    is_splittable = len(_SENTENCE_END.findall(fields["content"])) > 1
    body = fields | {"type": "working"} if is_splittable else fields
    collection = memories(api)
    for variant in _variants():
        key, head, may_be_there = KEY_PREFIX + digest(fields, variant), None, False
        try:
            written, head = await collection.create_once(body | {"logical_key": key}, key)
        except ConflictError as error:
            # The memory may be there under this key, if a rollback took only the key's record.
            may_be_there = not is_spent_idempotency_key(error)
        else:
            if not written.replayed:
                if head is None:
                    raise RolledBackError(api.request("POST", ROUTE))
                return written.resource
        # A key is spent once its memory is archived, changed or rolled back, or another user has
        # taken it.
        if head and (head["content"] != fields["content"] or head["status"] != "active"):
            head = None
        if may_be_there or (variant == 0 and (head is None or head["deleted_at"])):
            head = await _search_for(api, fields) or head
        if head is not None:
            return head
    key = KEY_PREFIX + uuid.uuid4().hex
    return (await collection.create(body | {"logical_key": key}, key=key)).resource


def _variants() -> list[object]:
    # Racers agree on the hour, and nobody walks through the keys that earlier hours spent.
    hour = int(time.time() // 3600)
    return [0, 1, 2, *([hour, number] for number in range(10))]


async def _search_for(api: Api, fields: Json) -> Json | None:
    """Return a live memory with these fields, whatever its key."""
    user_id = fields["user_id"]
    options = {"query": fields["content"] + " .", "user_id": user_id, "recency_weight": 0}
    for raw in await Search(api, options | {"min_relevance": 0}).more(5):
        metadata = {
            name: value
            for name, value in raw["metadata"].items()
            if name in fields["metadata"] or name not in _DERIVED_METADATA
        }
        found = raw | {"metadata": metadata}
        same = all(found[name] == fields[name] for name in ("content", "type", "tags", "metadata"))
        if same and passed_user_filter(raw) and await _is_callers(api, raw, user_id):
            await memories(api).confirm(raw["id"], raw)
            return raw | UNRANKED
    return None


async def _is_callers(api: Api, raw: Json, user_id: str | None) -> bool:
    if user_id is None and await has_user(api):
        # Only a proxy knows them. The search has left out other users, but perhaps not the shared.
        return raw["user_id"] is not None
    return bool(raw["user_id"] == stored_user(user_id))


def is_remembered(head: Json) -> bool:
    """Whether `store` made it."""
    return str(head["logical_key"]).startswith(KEY_PREFIX)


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


async def reword(api: Api, head: Json, content: str) -> Json:
    """Return the memory with a new text, where remembering that text will find it.

    The write spends the key that `store` would try first, which makes that search for the text.
    """
    if head["content"] != content and is_remembered(head):
        fields = await as_remembered(api, head, content)
        try:
            return await revise(api, head, key=KEY_PREFIX + digest(fields, 0), content=content)
        except ConflictError as error:
            if not is_spent_idempotency_key(error):
                raise
    return await revise(api, head, content=content)


async def revise(api: Api, head: Json, *, key: str | None = None, **changes: object) -> Json:
    """Return the memory with some fields changed, or raise `ConflictError` if `head` is old."""
    if all(head[name] == value for name, value in changes.items()):
        return head
    if head["logical_key"] is None:
        # The server has no conditional write for these, but this one touches nothing else.
        return await overwrite(api, head["id"], changes)
    body = {name: head[name] for name in MEMORY_FIELDS} | changes
    written = await memories(api).change(
        "PUT", head["id"], "/semantic", etag=head["etag"], key=key, body=body
    )
    return written.resource
