"""Messages as the server's rows, in the layout that the spec's own codec reads and writes."""

from datetime import UTC, datetime
from typing import Any

import attrs

from .._core.ids import digest
from .._core.jsonable import dump
from .._messages.codec import assemble, decode_part, decoder, encode
from .._messages.message import ChatMessage, MessageAddress, MessageRef, content_digest
from .._messages.parts import Part, TextPart

MAX_MESSAGE_BYTES = 32 * 1024 * 1024
OWNED_ID_PREFIX = "mlo1_"
_ID_PREFIX = "mlr1_"

_ROLES = ("user", "assistant", "system", "tool")
_NAMESPACE = "scitrera"
_ORIGIN = "app_workspace"
# Our two additions to the namespace: unknown top-level keys, and a mark that _ORIGIN is ours.
_EXTRA, _ADDED_ORIGIN = "extra_fields", "added_app_workspace"
_RESERVED = {"schema_version", "message_id", "created_at", "addr", "ref", _EXTRA, _ADDED_ORIGIN}
_FIELDS = attrs.fields_dict(ChatMessage).keys() - {"extra"}

Owner = tuple[str, str | None]


def row_id(workspace: str, thread_id: str, message_id: str, owner: Owner | None = None) -> str:
    """Return the id under which every client of this package stores a message. A stored format.

    Row ids are unique across the whole server, so it refuses a second copy. `owner`, a tenant and
    a user, is for a thread whose ids another user's thread of the same name has taken.
    """
    if owner is None:
        return _ID_PREFIX + digest(workspace, thread_id, message_id)
    return OWNED_ID_PREFIX + digest(workspace, thread_id, message_id, *owner)


@attrs.define
class Row:
    """A stored row. `message` is None if it cannot be decoded, and then `problem` says why.

    Of a row that the server itself cannot return, not even the ids are known: they are empty.
    """

    id: str
    index: int
    created_at: str
    message_id: str
    message: ChatMessage | None
    problem: str = ""

    @property
    def has_derived_id(self) -> bool:
        return self.id.startswith((_ID_PREFIX, OWNED_ID_PREFIX))

    @property
    def order(self) -> tuple[datetime, int]:
        """Its place in the thread. A batch shares one time, so this keeps each batch together."""
        time = datetime.fromisoformat(self.created_at)
        return time if time.tzinfo else time.replace(tzinfo=UTC), self.index


@attrs.frozen
class Outgoing:
    """A checked message, and its row's JSON without the row id."""

    message: ChatMessage
    body: bytes

    def with_id(self, row_id: str) -> bytes:
        return b'{"id":"%s",%s' % (row_id.encode(), self.body[1:])


def encode_row(message: ChatMessage, origin: str | None) -> Outgoing:
    """Return the row for a message, or raise `ValueError` if any reader could choke on it.

    `origin` is the caller's workspace, for a thread that is kept outside it.
    """
    name = f"message {message.id!r:.80}"
    try:
        data = encode(message, strict=True)
        if data["id"] != message.id:
            raise ValueError("its id holds a lone surrogate")
        if data["role"] not in _ROLES:
            raise ValueError(f"its role must be one of {_ROLES}")
        blocks = [_block(part) for part in data["content"]]
        body = dump({"role": data["role"], "content": blocks, "metadata": _metadata(data, origin)})
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if len(body) > MAX_MESSAGE_BYTES:
        raise ValueError(f"{name} is larger than {MAX_MESSAGE_BYTES} bytes; store a reference")
    vars(message)["_digest"] = content_digest(data)  # Saves converting it again for that.
    return Outgoing(message, body)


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
    own = meta.pop(_NAMESPACE) if type(meta.get(_NAMESPACE)) is dict else {}
    message_id = own.pop("message_id", None)
    if not message_id or type(message_id) is not str:
        # Not written through the spec, so the row's own id and time are all that it has.
        message_id = own_id
        own.setdefault("created_at", created_at)
    try:
        time, version = own.pop("created_at", None), own.pop("schema_version", None) or "1.0"
        if type(version) is not str or not (time is None or type(time) is str):
            raise ValueError("its created_at and schema_version must be text")
        values = {
            "id": message_id,
            "role": raw["role"],
            "content": _parts(raw["content"]),
            "created_at": time,
            "meta": meta,
            "schema_version": version,
        }
        if own:
            values |= _rare_fields(own, meta)
    except (ValueError, TypeError, AttributeError) as error:
        return Row(own_id, index, created_at, message_id, None, str(error))
    return Row(own_id, index, created_at, message_id, assemble(ChatMessage, values))


def _parts(content: Any) -> tuple[Part, ...]:
    if type(content) is str:
        return (TextPart(content),) if content else ()
    parts: list[Part] = []
    for block in content:
        kind, text, data = block["type"], block.get("text"), block.get("data")
        if not data and kind == "text" and type(text) is str:
            parts.append(assemble(TextPart, {"text": text}))
            continue
        data = data or {}
        if text is not None:
            data.setdefault("text", text)
        parts.append(decode_part(data.pop("type", kind), data))
    return tuple(parts)


def _rare_fields(own: dict[str, Any], meta: dict[str, Any]) -> dict[str, Any]:
    """Return what else the namespace holds, and put `meta` back as the caller gave it."""
    addr, ref = decoder(MessageAddress)(own.pop("addr", None) or {}), own.pop("ref", None)
    extra = dict(own.pop(_EXTRA, ()))
    if own.pop(_ADDED_ORIGIN, None) or (
        addr.workspace_id and meta.get(_ORIGIN) == addr.workspace_id
    ):
        meta.pop(_ORIGIN, None)
    if own:
        meta[_NAMESPACE] = own
    return {"addr": addr, "ref": None if ref is None else decoder(MessageRef)(ref), "extra": extra}
