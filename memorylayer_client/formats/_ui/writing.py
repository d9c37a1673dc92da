"""Stored messages as what a browser may see of them."""

from collections.abc import Iterable
from typing import Any

import attrs

from ..._core.ids import text_list
from ..._core.jsonable import jsonable
from ..._messages.message import ChatMessage
from ..._messages.unfinished import EXPIRY_KEY, STATUS_KEY, is_draft
from ..._transcript.rows.revisions import revision_for
from .._reading import Json, chat_messages
from .layout import METADATA_KEY, Layout, Share, digest_of, without_servers_keys, write_layout
from .parts import OURS, without
from .shares import divide
from .tools import ToolUse, write_tool
from .turns import Member, Turn, status_of, turns_of, uses_in


def to_ui_messages(messages: Iterable[ChatMessage], *, meta: Iterable[str] = ()) -> list[Any]:
    """Return the conversation as `UIMessage`s that are safe to send to its user's browser.

    A reply is one message, with its calls and results. System messages, summaries and feedback
    are left out, and so is `meta`, except for the keys that you name. Reasoning is sent, and so are
    tools' arguments, results and errors.

    A draft's text has the state "streaming". `metadata.reply_status` is "streaming", "stopped",
    "failed" or "cancelled" for a reply that is not complete, and "failed" for an expired draft. A
    call that can no longer get a result has the state "output-error".

    A `DynamicPart` of the kind `x` becomes `data-x`. A to-do list, a subagent, a request for
    approval that has no call, and an attachment that a browser cannot fetch become
    `data-memorylayer`. A message has the id of its first step; `from_ui_messages([it])` gives all.
    """
    keys = text_list("meta", meta)
    return [write_turn(turn, keys) for turn in turns_of(chat_messages(messages))]


def write_turn(turn: Turn, keys: list[str]) -> Json:
    parts = [_write_item(item, member) for member in turn.members for item in member.items]
    first = turn.members[0].message
    ours = _servers_metadata(turn, keys)
    theirs = jsonable(first.meta.get(METADATA_KEY), "meta")
    if isinstance(theirs, dict):
        theirs = without_servers_keys(theirs, keys) or None
    layout = Layout(_shares(turn, parts, theirs), list(ours))
    metadata = theirs
    if layout != Layout([Share(first.id, len(parts))]):
        beside = theirs if isinstance(theirs, dict) else without({METADATA_KEY: theirs})
        metadata = beside | ours | {OURS: write_layout(layout)}
    return without({"id": first.id, "role": turn.role, "parts": parts, "metadata": metadata})


def _write_item(item: Json | ToolUse, member: Member) -> Json:
    if isinstance(item, ToolUse):
        return write_tool(item)
    if member.has_added_steps and item["type"] in ("text", "reasoning"):
        is_growing = status_of(member.message) == "streaming"
        return item | {"state": "streaming" if is_growing else "done"}
    return item


def _servers_metadata(turn: Turn, keys: list[str]) -> Json:
    speakers = [member.message for member in turn.members if not member.answered]
    named = {key: one.meta[key] for one in speakers for key in keys if key in one.meta}
    expiry = speakers[-1].meta.get(EXPIRY_KEY) if turn.status == "streaming" else None
    shown: Json = jsonable(named | without({STATUS_KEY: turn.status, EXPIRY_KEY: expiry}), "meta")
    return shown


def _shares(turn: Turn, parts: list[Json], metadata: Any) -> list[Share]:
    """Read the parts back as a browser would return them, to see what that gives of each."""
    numbers = {use: number for number, use in enumerate(uses_in(*turn.members))}
    shares = [
        Share(
            member.message.id,
            len(member.items),
            results=[numbers[use] for use in member.answered],
            after=member.after,
            has_added_steps=member.has_added_steps,
            is_draft=is_draft(member.message),
        )
        for member in turn.members
    ]
    pieces = divide(turn.role, parts, metadata, shares)
    for member, share, (returned, _) in zip(turn.members, shares, pieces, strict=True):
        stored = member.message
        share.is_partial = returned != attrs.evolve(stored, created_at=None)
        if share.is_partial:
            share.awaits = {str(numbers[use]): use.awaits for use in uses_in(member) if use.awaits}
        else:
            share.created_at = stored.created_at
        if share.is_partial or stored.revision:
            share.digest = digest_of(returned)
            # The stored message's own would let a browser test guesses at what it was not shown.
            share.revision = revision_for(returned, stored.revision)
    return shares
