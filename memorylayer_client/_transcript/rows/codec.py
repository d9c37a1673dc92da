"""Messages as the server's rows, in the layout that the spec's own codec reads and writes."""

import json
from typing import Any

import attrs

from ..._core.jsonable import dump
from ..._messages.decoding import decode
from ..._messages.encoding import encode
from ..._messages.message import ChatMessage
from .marks import UNMARKED, Mark, decode_mark, encode_mark, parse_time
from .row import Row

MAX_MESSAGE_BYTES = 32 * 1024 * 1024

_ROLES = ("user", "assistant", "system", "tool")
_NAMESPACE = "scitrera"
_ORIGIN = "app_workspace"
# Our additions to the namespace: unknown top-level keys, a sign that _ORIGIN is ours, and the mark.
_EXTRA, _ADDED_ORIGIN, _MARK = "extra_fields", "added_app_workspace", "memorylayer_client_mark"
_SPECS_KEYS = {"schema_version", "message_id", "created_at", "addr", "ref"}
_RESERVED = {*_SPECS_KEYS, _EXTRA, _ADDED_ORIGIN, _MARK}
_FIELDS = attrs.fields_dict(ChatMessage).keys() - {"extra"}


def encode_row(
    message: ChatMessage,
    row_id: str,
    mark: Mark = UNMARKED,
    *,
    origin: str | None = None,
    strict: bool = True,
) -> bytes:
    """Return the row for a message, or raise `ValueError` if any reader could choke on it.

    `origin` is the caller's workspace, for a thread that is kept outside it. Without `strict`, it
    takes the roles and choices that the spec does not list, to copy what another client stored.
    """
    try:
        data = encode(message, strict=strict)
        if data["id"] != message.id:
            raise ValueError("its id holds a lone surrogate")
        if strict and data["role"] not in _ROLES:
            raise ValueError(f"its role must be one of {_ROLES}")
        blocks, metadata = [_block(part) for part in data["content"]], _metadata(data, origin)
        if mark is not UNMARKED:
            metadata[_NAMESPACE][_MARK] = encode_mark(mark, row_id)
        body = dump({"id": row_id, "role": data["role"], "content": blocks, "metadata": metadata})
    except ValueError as error:
        raise ValueError(f"message {message.id!r:.80}: {error}") from None
    if len(body) > MAX_MESSAGE_BYTES:
        advice = f"is larger than {MAX_MESSAGE_BYTES} bytes; store a reference"
        raise ValueError(f"message {message.id!r:.80} {advice}")
    return body


def with_id(body: bytes, row_id: str) -> bytes:
    """Return an unmarked row that was encoded with an empty id, with this one."""
    return b'{"id":"%s%s' % (row_id.encode(), body.removeprefix(b'{"id":"'))


def as_stored(message: ChatMessage) -> ChatMessage:
    """Return the message as a load would give it back: with dates as text, for example."""
    raw = json.loads(encode_row(message, "", strict=False))
    return decode_row(raw | {"message_index": 0, "created_at": "2000-01-01"}).message or message


def _block(part: dict[str, Any]) -> dict[str, Any]:
    data = dict(part)
    block = {"type": data.pop("type")}
    if block["type"] == "text":
        block["text"] = data.pop("text", "")
    return block | {"data": data} if data or block["type"] != "text" else block


def _metadata(data: dict[str, Any], origin: str | None) -> dict[str, Any]:
    meta, addr = data.get("meta", {}), data.get("addr", {})
    callers = meta.get(_NAMESPACE, {})
    if not isinstance(callers, dict) or not _RESERVED.isdisjoint(callers):
        raise ValueError(f"meta[{_NAMESPACE!r}] must be a dict without {sorted(_RESERVED)}")
    own = {**callers, "message_id": data["id"]}
    own |= {name: data[name] for name in ("schema_version", "created_at", "ref") if name in data}
    if addr:
        own["addr"] = addr
    if extra := {name: value for name, value in data.items() if name not in _FIELDS}:
        own[_EXTRA] = extra
    metadata = {**meta, _NAMESPACE: own}
    if addr.get("workspace_id"):
        metadata.setdefault(_ORIGIN, addr["workspace_id"])
    elif origin and _ORIGIN not in metadata:
        metadata[_ORIGIN], own[_ADDED_ORIGIN] = origin, True
    return metadata


def decode_row(raw: dict[str, Any]) -> Row:
    """Return the row for the server's JSON, which it takes apart."""
    own_id, index, created_at = raw["id"], raw["message_index"], raw["created_at"]
    if type(own_id) is not str or type(index) is not int or type(created_at) is not str:
        raise ValueError("a row's id, index or time has the wrong type")
    meta = raw["metadata"] or {}
    own = meta[_NAMESPACE] if type(meta.get(_NAMESPACE)) is dict else {}
    message_id = own.pop("message_id", None)
    if not message_id or type(message_id) is not str:
        # Not written through the spec, so the row's own id and time are all that it has.
        message_id = own_id
        own.setdefault("created_at", created_at)
    row = Row(own_id, index, parse_time(created_at), message_id, None)
    try:
        if _MARK in own:
            row.mark = decode_mark(own.pop(_MARK), own_id)
        data = _spec_fields(meta, own)
        data["id"], data["role"], data["content"] = message_id, raw["role"], _parts(raw["content"])
        row.message = decode(data, ChatMessage)
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        row.problem = str(error)
    return row


def _parts(content: Any) -> list[dict[str, Any]]:
    if type(content) is str:
        return [{"type": "text", "text": content}] if content else []
    parts = []
    for block in content:
        part = block.get("data") or {}
        part.setdefault("type", block["type"])
        if (text := block.get("text")) is not None:
            part.setdefault("text", text)
        parts.append(part)
    return parts


def _spec_fields(meta: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Take the spec's fields out of the namespace, which leaves `meta` as the caller gave it."""
    data = dict(own.pop(_EXTRA, ()))
    data["created_at"], data["ref"] = own.pop("created_at", None), own.pop("ref", None)
    data["schema_version"] = own.pop("schema_version", None) or None
    data["addr"] = addr = own.pop("addr", None) or None
    workspace = addr.get("workspace_id") if type(addr) is dict else None
    if own.pop(_ADDED_ORIGIN, None) or (workspace and meta.get(_ORIGIN) == workspace):
        meta.pop(_ORIGIN, None)
    if not own and meta.get(_NAMESPACE) is own:
        del meta[_NAMESPACE]
    data["meta"] = meta
    return data
