"""What an entry of a transcript says. Its shape is the program's own, so none of it is relied on.

An entry that is not understood here is still stored whole, and only shows nothing.
"""

import re
from typing import Any

Entry = dict[str, Any]

# The program writes its own notices as if the user had said them.
_NOTICE = re.compile(
    r"<(local-command-\w+|task-notification|session-start-hook|tick|goal)>"
    r"|\[Request interrupted by user"
)
_COMMAND = re.compile(r"<command-(name|args)>(.*?)</command-\1>", re.DOTALL)


def text_field(entry: Entry, name: str) -> str | None:
    value = entry.get(name)
    return value if isinstance(value, str) and value else None


def api_message(entry: Entry) -> dict[str, Any] | None:
    """Return what the user, the model or a tool said, as a message of Anthropic's API."""
    role, message, attachment = entry.get("type"), entry.get("message"), entry.get("attachment")
    if isinstance(attachment, dict) and attachment.get("type") == "queued_command":
        # A prompt that came in the middle of a turn.
        role, message = "user", {"content": attachment.get("prompt")}
        entry = entry | attachment
    if role not in ("user", "assistant") or not isinstance(message, dict):
        return None
    if entry.get("isMeta") or message.get("model") == "<synthetic>":
        return None
    content = message.get("content")
    if role == "user" and (opening := next(iter(_texts(content)), None)):
        if _NOTICE.match(opening):
            return None
        if opening.startswith("<command-"):
            typed = dict(_COMMAND.findall(opening))
            content = f"{typed.get('name', '')} {typed.get('args', '')}".strip() or content
    return {"role": role, "content": content} if content else None


def prompt_texts(entry: Entry) -> list[str]:
    """Return the texts that the user typed, if the entry is a prompt or a command."""
    message = api_message(entry)
    if message is None or message["role"] != "user" or entry.get("isCompactSummary"):
        return []
    return _texts(message["content"])


def is_prompt(entry: Entry) -> bool:
    """Whether it opens a turn and is no command. A listing names the first and last of those."""
    texts = prompt_texts(entry) if entry.get("type") == "user" else []
    return bool(texts) and not texts[0].startswith("/")


def _texts(content: object) -> list[str]:
    if isinstance(content, str):
        return [content]
    blocks = content if isinstance(content, list) else []
    texts = (text_field(block, "text") for block in blocks if isinstance(block, dict))
    return [text for text in texts if text]
