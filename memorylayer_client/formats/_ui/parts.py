"""One part that is no tool call, in both directions.

What only the UI knows is stored under "ui" in the part's `extra`, which no model is given.
"""

from urllib.parse import urlsplit

from .._reading import Json

NAME, OURS = "ui", "memorylayer"
STEP_START = {"type": "step-start"}

# Shows a part that the UI has no type for. It is never read back.
_OTHER_PART = f"data-{OURS}"
_OTHER_FIELDS = {
    "image": ("mime", "alt_text"),
    "file": ("mime", "file_name", "size_bytes"),
    "citation": ("id", "title", "snippet"),
    "todo": ("id", "title", "items"),
    "subagent": ("id", "name", "thread_id", "status", "summary"),
    "approval_request": ("id", "tool", "summary", "args", "options", "status", "reason"),
}
# The adapters keep their books in dynamic parts of these kinds.
_RESERVED = (_OTHER_PART, "data-pydantic_ai.")
_PROVIDER_METADATA = ("providerMetadata", "callProviderMetadata", "resultProviderMetadata")


def without(data: Json, *names: str) -> Json:
    """Return the other keys that have a value."""
    return {key: value for key, value in data.items() if key not in names and value is not None}


def kept(data: Json, *taken: str) -> Json:
    """Return the `extra` that keeps the rest of a UI's part."""
    rest = without(data, "type", *taken)
    return {NAME: rest} if rest else {}


def is_tool(data: Json) -> bool:
    return bool(data["type"] == "dynamic-tool" or data["type"].startswith("tool-"))


def _is_for_a_browser(url: str) -> bool:
    """An address such as `s3:` or `file:` would be opened with the application's own rights."""
    try:
        return urlsplit(url[:200]).scheme in ("", "data", "http", "https")
    except ValueError:
        return False


def _may_say(role: str, kind: str) -> bool:
    return role == "assistant" or kind in ("text", "file") or kind.startswith("data-")


def check_part(data: Json, role: str, *, was_shown: bool) -> None:
    """Refuse a part that a browser may not post."""
    kind = data["type"]
    if not _may_say(role, kind):
        raise ValueError(f"a user's message cannot hold a part of type {kind!r:.80}")
    if kind.startswith(_RESERVED) and not (was_shown and kind == _OTHER_PART):
        raise ValueError(f"a browser may not make a part of type {kind!r:.80}")
    if kind == "file" and not _is_for_a_browser(data["url"]):
        raise ValueError("a file's url must be a data: URL, a web address or a path")
    if kind in ("text", "reasoning") and data.get("state") not in (None, "streaming", "done"):
        raise ValueError(f"the state of a {kind} part must be 'streaming' or 'done'")
    for name in _PROVIDER_METADATA:
        providers = data.get(name) or {}
        if not (isinstance(providers, dict) and all(type(v) is dict for v in providers.values())):
            raise ValueError(f"{name} must hold an object for each provider")
        if OURS in providers:
            raise ValueError(f"a browser may not set {name}.{OURS}; load the messages again")


def write_part(part: Json, role: str) -> Json | None:
    """Return None for a part that is not for people to see."""
    data = _as_a_ui_part(part)
    if data is not None:
        is_shown = _may_say(role, data["type"]) and not data["type"].startswith(_RESERVED)
        return data if is_shown else None
    if names := _OTHER_FIELDS.get(part["type"]):
        fields = {name: part[name] for name in ("type", *names) if name in part}
        return {"type": _OTHER_PART, "data": fields}
    return None


def _as_a_ui_part(part: Json) -> Json | None:
    kind, own = part["type"], part.get(NAME, {})
    url = part.get("data_uri") or part.get("uri")
    if kind == "text" or (kind == "reasoning" and (part["text"] or own)):
        data = {"type": kind, "text": part["text"]}
    elif kind in ("image", "file") and url and _is_for_a_browser(url):
        mime = part.get("mime") or ("image/*" if kind == "image" else "application/octet-stream")
        data = {"type": "file", "mediaType": mime, "url": url, "filename": part.get("file_name")}
    elif kind == "citation" and part.get("source"):
        data = {"type": "source-url", "sourceId": part.get("id", part["source"])}
        data |= {"url": part["source"], "title": part.get("title")}
    elif kind == "dynamic":
        return {"type": f"data-{part['kind']}", "data": part.get("payload"), **own}
    else:
        return own if kind == NAME and "type" in own else None
    return {**without(data), **own}


def read_part(data: Json) -> Json | None:
    kind = data["type"]
    if kind == _OTHER_PART:
        return None
    if kind in ("text", "reasoning"):
        return {"type": kind, "text": data["text"]} | kept(data, "text")
    if kind == "file":
        url, mime = data["url"], data["mediaType"]
        if mime.startswith("image/"):
            part = {"type": "image", "data_uri" if url.startswith("data:") else "uri": url}
            return part | {"mime": mime} | kept(data, "url", "mediaType")
        part = {"type": "file", "uri": url, "mime": mime, "file_name": data.get("filename")}
        return part | kept(data, "url", "mediaType", "filename")
    if kind == "source-url":
        part = {"id": data["sourceId"], "source": data["url"], "title": data.get("title")}
        return {"type": "citation"} | part | kept(data, "sourceId", "url", "title")
    if kind.startswith("data-"):
        part = {"type": "dynamic", "kind": kind.removeprefix("data-"), "payload": data.get("data")}
        return part | kept(data, "data")
    return {"type": NAME, NAME: without(data)}
