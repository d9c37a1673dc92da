"""Messages as the server's rows, in the layout that the spec's own codec reads and writes."""

import json
import os
from typing import Any

from ..._core.jsonable import dump
from ..._messages.decoding import decode, decode_parts
from ..._messages.encoding import encode, field_types
from ..._messages.message import NO_ADDRESS, ChatMessage, MessageAddress, MessageRef
from ..._messages.parts import NO_KEYS, Part
from .exact import protect, restore, unordered
from .marks import UNMARKED, Mark, decode_mark, encode_mark, parse_time
from .row import Row

MAX_MESSAGE_BYTES = 32 * 1024 * 1024

_ROLES = ("user", "assistant", "system", "tool")
_NAMESPACE = "scitrera"
_ORIGIN = "app_workspace"
_SPECS_KEYS = ("schema_version", "message_id", "created_at", "addr", "ref")
# Our additions to the namespace: unknown top-level keys, a sign that _ORIGIN is ours, the mark,
# and the hints of `exact.py`.
_EXTRA, _ADDED_ORIGIN = "extra_fields", "added_app_workspace"
_MARK, _HINTS = "memorylayer_client_mark", "memorylayer_client_exact"
_RESERVED = {*_SPECS_KEYS, _EXTRA, _ADDED_ORIGIN}
_FIELDS = field_types(ChatMessage).keys()
_BLANK = os.urandom(16).hex()  # Stands for a mark that is filled in later.


def encode_row(
    message: ChatMessage,
    row_id: str,
    mark: Mark | None = UNMARKED,
    *,
    origin: str | None = None,
    strict: bool = True,
    exposed: bool = True,
) -> bytes:
    """Return the row for a message, or raise `ValueError` if any reader could choke on it.

    `origin` is the caller's workspace, for a thread that is kept outside it. Without `strict`, it
    takes the roles and choices that the spec does not list, to copy what another client stored.
    Unless it is `exposed`, its text goes where the spec's codecs read it, and the server's LLM does
    not. A row with no id and no mark is for `filled_in`.
    """
    try:
        data = encode(message, strict=strict)
        if data["id"] != message.id:
            raise ValueError("its id holds a lone surrogate")
        if strict and data["role"] not in _ROLES:
            raise ValueError(f"its role must be one of {_ROLES}")
        metadata = _metadata(data, origin, _BLANK if mark is None else _mark_json(mark, row_id))
        blocks = [
            _block(*pair, exposed) for pair in zip(message.content, data["content"], strict=True)
        ]
        row = {"id": row_id, "role": data["role"], "content": blocks, "metadata": metadata}
        if hints := protect(row):
            row["metadata"][_NAMESPACE][_HINTS] = hints
        body = dump(row)
    except ValueError as error:
        raise ValueError(f"message {message.id!r:.80}: {error}") from None
    if len(body) > MAX_MESSAGE_BYTES:
        advice = f"is larger than {MAX_MESSAGE_BYTES} bytes; store a reference"
        raise ValueError(f"message {message.id!r:.80} {advice}")
    return body


def filled_in(body: bytes, row_id: str, mark: Mark) -> bytes:
    """Return a row that was encoded without them, with an id and a mark that changes nothing."""
    rest = body.removeprefix(b'{"id":"').replace(dump(_BLANK), dump(_mark_json(mark, row_id)))
    return b'{"id":"%s%s' % (row_id.encode(), rest)


def _mark_json(mark: Mark, row_id: str) -> dict[str, Any] | None:
    if mark is UNMARKED:
        return None
    data = encode_mark(mark, row_id)
    if "retires" in data:
        data["retires"] = unordered(data["retires"])
    return unordered(data)


def as_stored(message: ChatMessage) -> ChatMessage:
    """Return the message as a load would give it back: with dates as text, for example."""
    raw = json.loads(encode_row(message, "", strict=False))
    return decode_row(raw | {"message_index": 0, "created_at": "2000-01-01"}).message or message


def _block(part: Part, data: dict[str, Any], exposed: bool) -> dict[str, Any]:
    block = {"type": data.pop("type")}
    if block["type"] == "text":
        (block if exposed else data)["text"] = data.pop("text", "")
    if data or block["type"] != "text":
        block["data"] = data if len(part.extra) > 1 else unordered(data)
    return block


def _metadata(data: dict[str, Any], origin: str | None, mark: object) -> dict[str, Any]:
    meta, addr = data.get("meta", {}), data.get("addr", {})
    callers = meta.get(_NAMESPACE, {})
    if not isinstance(callers, dict) or not _RESERVED.isdisjoint(callers):
        raise ValueError(f"meta[{_NAMESPACE!r}] must be a dict without {sorted(_RESERVED)}")
    # A message that another client read from one of our rows has that row's hints and mark.
    callers.pop(_HINTS, None)
    callers.pop(_MARK, None)
    own = {**callers, "message_id": data["id"]}
    own |= {name: data[name] for name in ("schema_version", "created_at") if name in data}
    if "ref" in data:
        own["ref"] = unordered(data["ref"])
    if addr:
        own["addr"] = unordered(addr)
    if extra := {name: value for name, value in data.items() if name not in _FIELDS}:
        own[_EXTRA] = extra
    if mark:
        own[_MARK] = mark
    metadata = dict(meta)
    if addr.get("workspace_id"):
        metadata.setdefault(_ORIGIN, addr["workspace_id"])
    elif origin and _ORIGIN not in metadata:
        metadata[_ORIGIN], own[_ADDED_ORIGIN] = origin, True
    metadata[_NAMESPACE] = own if len(callers) > 1 else unordered(own)
    return metadata if len(meta) > 1 else unordered(metadata)


def decode_row(raw: dict[str, Any]) -> Row:
    """Return the row for the server's JSON, which it takes apart."""
    own_id, index, created_at = raw["id"], raw["message_index"], raw["created_at"]
    if type(own_id) is not str or type(index) is not int or type(created_at) is not str:
        raise ValueError("a row's id, index or time has the wrong type")
    own = _namespace(raw)
    if _HINTS in own:
        restore(raw, own.pop(_HINTS))
        own = _namespace(raw)
    message_id = own.pop("message_id", None)
    if not message_id or type(message_id) is not str:
        # Not written through the spec, so the row's own id and time are all that it has.
        message_id = own_id
        own.setdefault("created_at", created_at)
    row = Row(own_id, index, parse_time(created_at), message_id, None)
    try:
        row.is_exposed = raw["role"] != "system" and _has_plain_text(raw["content"])
        if _MARK in own:
            row.mark = decode_mark(own.pop(_MARK), own_id)
        row.message = _message(message_id, raw, own)
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        row.problem = str(error)
    return row


def _has_plain_text(content: Any) -> bool:
    return type(content) is str or any(block.get("text") for block in content)


def _namespace(raw: dict[str, Any]) -> dict[str, Any]:
    own = (raw["metadata"] or {}).get(_NAMESPACE)
    return own if type(own) is dict else {}


def _parts(content: Any) -> list[dict[str, Any]]:
    if type(content) is str:
        return [{"type": "text", "text": content}] if content else []
    parts = []
    for block in content:
        part = block.get("data") or {}
        if "type" not in part:
            part["type"] = block["type"]
        if (text := block.get("text")) is not None and "text" not in part:
            part["text"] = text
        parts.append(part)
    return parts


def _message(message_id: str, raw: dict[str, Any], own: dict[str, Any]) -> ChatMessage:
    """Take the spec's fields out of the namespace, which leaves `meta` as the caller gave it."""
    role, meta = raw["role"], raw["metadata"] or {}
    time, version = own.pop("created_at", None), own.pop("schema_version", None) or "1.0"
    if type(role) is not str or type(version) is not str or not (time is None or type(time) is str):
        raise ValueError("its role, created_at and schema_version must be text")
    addr, ref, extra = own.pop("addr", None), own.pop("ref", None), own.pop(_EXTRA, None)
    addr = decode(addr, MessageAddress) if addr else NO_ADDRESS
    repeats_addr = addr.workspace_id and meta.get(_ORIGIN) == addr.workspace_id
    if own.pop(_ADDED_ORIGIN, None) or repeats_addr:
        meta.pop(_ORIGIN, None)
    if not own and meta.get(_NAMESPACE) is own:
        del meta[_NAMESPACE]
    return ChatMessage(
        id=message_id,
        role=role,
        content=decode_parts(_parts(raw["content"])),
        created_at=time,
        addr=addr,
        meta=meta,
        ref=None if ref is None else decode(ref, MessageRef),
        schema_version=version,
        extra=dict(extra) if extra else NO_KEYS,
    )
