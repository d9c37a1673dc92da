"""The Vercel AI SDK's `UIMessage`.

A UI hands its whole list back to be saved, so neither direction may lose anything. What only the
UI knows is stored under "ui" in a part's `extra`. What the UI has no field for travels under
"memorylayer" in a part's provider metadata, or in a message's metadata.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from .._messages.message import ChatMessage
from ._parts import others
from ._reading import Json, chat_messages, read_each

_NAME, _OURS = "ui", "memorylayer"
_OTHER_PART = f"data-{_OURS}"
_BARE_METADATA = "ui_metadata"
_DENIED = "The user denied this tool call."
_TOOL_KEYS = ("type", "toolName", "toolCallId", "state", "input", "output", "errorText", "approval")


def to_ui_messages(messages: Iterable[ChatMessage]) -> list[Any]:
    """Return `UIMessage`s with the messages' ids, and with `meta` as their metadata.

    A result or an approval is shown in the part of its call, so a `tool` message has no entry.
    """
    stored = [message.to_dict() for message in chat_messages(messages)]
    tools: dict[str, Json] = {}
    before = [None, *(message["id"] for message in stored)]
    shown = [_gather_tools(message, before[n], tools) for n, message in enumerate(stored)]
    return [
        _write(message, parts)
        for message, parts in zip(stored, shown, strict=True)
        if parts or not message["content"]
    ]


def from_ui_messages(messages: Iterable[Any]) -> list[ChatMessage]:
    """Return `UIMessage`s, dicts or Pydantic models, as messages that keep their ids.

    Save them with `update=True`, since a reply that goes on after an approval keeps its id.
    """
    merged: dict[str, ChatMessage] = {}
    # For each `tool` message that was shown in another, the id of the message stored before it.
    follows: dict[str, str] = {}

    def read(data: Json) -> Iterator[ChatMessage]:
        for fields, after in _read(data):
            name = fields["id"]
            if name in merged:
                if name not in follows:
                    raise ValueError(f"an earlier message has its id, {name!r}")
                fields |= {"content": merged[name].to_dict()["content"] + fields["content"]}
            if after is not None:
                follows[name] = after
            merged[name] = ChatMessage.from_dict(fields)
            yield merged[name]

    read_each(messages, "a UIMessage", read)
    return [merged[name] for name in _in_stored_order(list(merged), follows)]


def _in_stored_order(names: list[str], follows: dict[str, str]) -> list[str]:
    present = set(names)
    next_after = {after: name for name, after in follows.items() if after in present}
    moved, order = set(next_after.values()), []
    for name in (name for name in names if name not in moved):
        order.append(name)
        while order[-1] in next_after:
            order.append(next_after.pop(order[-1]))
    return order + list(next_after.values())


def _gather_tools(message: Json, after: str | None, tools: dict[str, Json]) -> list[Json]:
    """Return the parts to show, with each call as a record that its later parts are put into."""
    shown = []
    for part in message["content"]:
        kind = part["type"]
        if kind == "tool_call":
            tools[part["id"]] = tool = {"type": "tool_call", "call": part, "in": message["id"]}
            shown.append(tool)
            continue
        call_id = part.get("call_id")
        tool = tools.get(call_id, {}) if isinstance(call_id, str) else {}
        is_beside = tool.get("in") == message["id"]
        if kind == "tool_result" and tool and "result" not in tool:
            tool["result"] = part
            if not is_beside:
                tool["carrier"] = {"message": others(message, "content"), "after": after}
        elif kind == "approval_request" and is_beside and "approval" not in tool:
            tool["approval"] = part
        else:
            shown.append(part)
    return shown


def _write(message: Json, parts: list[Json]) -> Json:
    role = message["role"] if message["role"] in ("user", "system") else "assistant"
    data = {"id": message["id"], "role": role, "parts": list(map(_write_part, parts))}
    meta = message["meta"]
    rest = _unsaid(others(message, "content", "meta"), _envelope(data))
    if meta.keys() == {_BARE_METADATA} and not others(rest, "revision"):
        return data | {"metadata": meta[_BARE_METADATA]}
    metadata = meta | ({_OURS: rest} if rest else {})
    return data | ({"metadata": metadata} if metadata else {})


def _write_part(part: Json) -> Json:
    kind, kept = part["type"], part.get(_NAME, {})
    if kind == "tool_call":
        return _write_tool(part)
    url = part.get("data_uri") or part.get("uri")
    if kind in ("text", "reasoning"):
        data = {"type": kind, "text": part["text"]}
    elif kind in ("image", "file") and url:
        mime = part.get("mime") or ("image/*" if kind == "image" else "application/octet-stream")
        data = {"type": "file", "mediaType": mime, "url": url, "filename": part.get("file_name")}
    elif kind == "citation" and part.get("source"):
        data = {"type": "source-url", "sourceId": part.get("id", part["source"])}
        data |= {"url": part["source"], "title": part.get("title")}
    else:
        # These have no provider metadata, so they hold all of the part or none of it.
        data = kept
        if kind == "dynamic":
            data = {"type": f"data-{part['kind']}", "data": part.get("payload")} | kept
        is_whole = "type" in data and not _unsaid(part, _read_part(data))
        return data if is_whole else {"type": _OTHER_PART, "data": part}
    data = others(data) | kept
    return _carrying(data, "providerMetadata", _unsaid(part, _read_part(data)))


def _write_tool(tool: Json) -> Json:
    call, approval, result = tool["call"], tool.get("approval"), tool.get("result")
    data = {"type": f"tool-{call['name']}", "toolCallId": call["id"], "input": call["args"]}
    data["state"] = "input-available"
    if approval:
        data["approval"] = others({"id": approval["id"], "reason": approval.get("reason")})
        if approval["status"] == "pending":
            data |= {"state": "approval-requested", "approval": {"id": approval["id"]}}
        else:
            data["state"] = "approval-responded"
            data["approval"]["approved"] = approval["status"] == "approved"
        data["approval"] |= approval.get(_NAME, {})
    kept = dict(call.get(_NAME, {}))
    if kept.pop("wrapped", False):
        data["input"] = call["args"].get("input")
    if kept.pop("no_input", False):
        del data["input"]
    data |= kept | ({"toolName": call["name"]} if kept.get("type") == "dynamic-tool" else {})
    if result:
        data |= _write_outcome(result)
    read = _read_tool(data)
    rest = {name: _unsaid(tool[name], read[name]) for name in read if name in tool}
    rest = {name: fields for name, fields in rest.items() if fields}
    return _carrying(data, "callProviderMetadata", rest | others({"carrier": tool.get("carrier")}))


def _write_outcome(result: Json) -> Json:
    error, output = result.get("error", {}), result.get("output", result.get("output_text"))
    if error.get("type") == "denied":
        return {"state": "output-denied"}
    if result["is_error"] or error:
        text = output if isinstance(output, str | None) else json.dumps(output, ensure_ascii=False)
        return {"state": "output-error", "errorText": error.get("message") or text or ""}
    return {"state": "output-available", "output": output}


def _unsaid(stored: Json, read_back: Json) -> Json:
    """Return the fields that would come back otherwise, with None for those that are to go."""
    return {
        key: stored.get(key) for key in stored | read_back if stored.get(key) != read_back.get(key)
    }


def _restored(read: Json, unsaid: Json) -> Json:
    gone = [key for key, value in unsaid.items() if value is None]
    return {key: value for key, value in (read | unsaid).items() if key not in gone}


def _carrying(data: Json, key: str, unsaid: Json) -> Json:
    return data | {key: data.get(key, {}) | {_OURS: unsaid}} if unsaid else data


def _take_carried(data: Json, key: str) -> Json:
    carried: Json = (data.get(key) or {}).pop(_OURS, {})
    if carried and not data[key]:
        del data[key]
    return carried


def _envelope(data: Json) -> Json:
    return {"id": data["id"], "role": data["role"], "addr": {}, "schema_version": "1.0"}


def _read(data: Json) -> list[tuple[Json, str | None]]:
    """Return the message's JSON, then each `tool` message shown in it and the id before that."""
    if not data["id"]:
        raise ValueError("its id is empty; give the AI SDK's stream a generateMessageId")
    if data["role"] not in ("user", "assistant", "system"):
        raise ValueError(f"its role is {data['role']!r}")
    content: list[Json] = []
    results: list[Json] = []
    carriers: list[tuple[Json, str | None]] = []
    for part in data["parts"]:
        if part["type"] == "dynamic-tool" or part["type"].startswith("tool-"):
            carried = _take_carried(part, "callProviderMetadata")
            tool = {k: _restored(v, carried.get(k, {})) for k, v in _read_tool(part).items()}
            content += [tool[name] for name in ("call", "approval") if name in tool]
            if "result" in tool and (carrier := carried.get("carrier")):
                fields = carrier["message"] | {"content": [tool["result"]]}
                carriers.append((fields, carrier["after"]))
            elif "result" in tool:
                results.append(tool["result"])
        else:
            # Calls in a row were made together, so their results follow the last of them.
            carried = _take_carried(part, "providerMetadata")
            content += [*results, _restored(_read_part(part), carried)]
            results = []
    meta, carried = data.get("metadata"), {}
    if isinstance(meta, dict):
        carried = meta.pop(_OURS, {})
    elif meta is not None:
        meta = {_BARE_METADATA: meta}
    message = _restored(_envelope(data), carried) | {"content": content + results, "meta": meta}
    return [(message, None), *carriers]


def _read_part(data: Json) -> Json:
    kind = data["type"]
    if kind == _OTHER_PART:
        return dict(data["data"])
    if kind in ("text", "reasoning"):
        part = {"type": kind, "text": data["text"]} | (
            {} if kind == "text" else {"redacted": False}
        )
        return part | _kept(data, "text")
    if kind == "file":
        url, mime = data["url"], data["mediaType"]
        if mime.startswith("image/"):
            part = {"type": "image", "data_uri" if url.startswith("data:") else "uri": url}
            return part | {"mime": mime} | _kept(data, "url", "mediaType")
        part = {"type": "file", "uri": url, "mime": mime, "file_name": data.get("filename")}
        return others(part) | _kept(data, "url", "mediaType", "filename")
    if kind == "source-url":
        part = {"id": data["sourceId"], "source": data["url"], "title": data.get("title")}
        return {"type": "citation"} | others(part) | _kept(data, "sourceId", "url", "title")
    if kind.startswith("data-"):
        part = {"type": "dynamic", "kind": kind.removeprefix("data-"), "interactive": False}
        return part | others({"payload": data.get("data")}) | _kept(data, "data")
    return {"type": _NAME, _NAME: data}


def _read_tool(data: Json) -> dict[str, Json]:
    """Return the call, and its approval and its result if it has them."""
    call_id, state, args = data["toolCallId"], data["state"], data.get("input")
    kept = others(data, *_TOOL_KEYS)
    name = data["type"].removeprefix("tool-")
    if data["type"] == "dynamic-tool":
        name, kept["type"] = data["toolName"], data["type"]
    if state == "input-streaming":
        kept["state"] = state
    if "input" not in data:
        args, kept["no_input"] = {}, True
    elif not isinstance(args, dict):
        args, kept["wrapped"] = {"input": args}, True
    call = {"type": "tool_call", "id": call_id, "name": name, "args": args, "status": "pending"}
    tool = {"call": call | others({_NAME: kept or None})}
    if approval := data.get("approval"):
        tool["approval"] = _read_approval(approval) | {"tool": name, "call_id": call_id}
    result = {"type": "tool_result", "call_id": call_id, "is_error": state != "output-available"}
    if state == "output-available":
        tool["result"] = result | others({"output": data.get("output")})
    elif state == "output-error":
        tool["result"] = result | {"error": {"message": data["errorText"]}}
    elif state == "output-denied":
        reason = (approval or {}).get("reason") or _DENIED
        tool["result"] = result | {"error": {"type": "denied", "message": reason}}
    return tool


def _read_approval(approval: Json) -> Json:
    approved = approval.get("approved")
    if not isinstance(approved, bool | None):
        raise ValueError(f"approved must be true or false, not {approved!r}")
    status = {None: "pending", True: "approved", False: "denied"}[approved]
    part = {"type": "approval_request", "id": approval["id"], "options": [], "status": status}
    rest = _kept(approval, "id", "approved", "reason")
    return part | others({"reason": approval.get("reason")}) | rest


def _kept(data: Json, *taken: str) -> Json:
    rest = others(data, "type", *taken)
    return {_NAME: rest} if rest else {}
