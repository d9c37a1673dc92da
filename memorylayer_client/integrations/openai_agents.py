"""A `Session` for the OpenAI Agents SDK. Needs the `[openai-agents]` extra."""

import json
from typing import Any

from .._extras import needs_extra
from .._messages.message import ChatMessage
from .._messages.parts import Part, ReasoningPart, TextPart, ToolResultPart
from .._store import Store
from .._threads.records import check_thread_id
from . import _native

with needs_extra("openai-agents"):
    from agents.items import TResponseInputItem
    from agents.memory import (
        SessionABC,
        SessionSettings,
        await_session_mutation,
        resolve_session_limit,
    )

__all__ = ["MemoryLayerSession"]

_FRAMEWORK = "openai_agents"
# A window may come back short, since it does not open with a tool result.
_SLACK = 16


class MemoryLayerSession(SessionABC):
    """Keeps a session's items in the thread `session_id`, one message to an item."""

    def __init__(
        self, store: Store, session_id: str, *, session_settings: SessionSettings | None = None
    ) -> None:
        self._store = store
        self.session_id = check_thread_id(session_id)
        self.session_settings = session_settings

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """Return the newest `limit` items, oldest first, or all of them."""
        limit = resolve_session_limit(limit, self.session_settings)
        if limit is None or limit < 0:
            return [item for _, item in await self._load(None)]
        return [item for _, item in (await self._load(limit))[-limit:]] if limit else []

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Append the items, repeats and all. A cancellation waits for the write to finish."""
        messages = [_to_message(item) for item in items]
        await await_session_mutation(self._store.append_messages(self.session_id, messages))

    async def pop_item(self) -> TResponseInputItem | None:
        """Remove and return the newest item, or None if there is none."""
        return await await_session_mutation(self._pop())

    async def clear_session(self) -> None:
        """Remove every item, and keep the thread."""
        await await_session_mutation(self._store.delete_history(self.session_id))

    async def _load(self, enough: int | None) -> list[tuple[str, Any]]:
        for window in dict.fromkeys((enough and enough + _SLACK, None)):
            messages = await self._store.load_history(self.session_id, window=window)
            items = [(message.id, item) for message in messages for item in _to_items(message)]
            if enough and len(items) >= enough:
                break
        return items

    async def _pop(self) -> TResponseInputItem | None:
        while items := await self._load(1):
            newest = items[-1][0]
            if await self._store.remove_messages(self.session_id, [newest]):
                # A frontend's message can stand for several items, and only the last is taken.
                *rest, popped = [item for message_id, item in items if message_id == newest]
                await self._store.append_messages(self.session_id, map(_to_message, rest))
                item: TResponseInputItem = popped
                return item
        return None


def _to_message(item: Any) -> ChatMessage:
    kind, call_id = str(item.get("type") or "message"), str(item.get("call_id") or "")
    role = "assistant"
    parts: list[Part] = []
    if kind == "message":
        role = item["role"] if item.get("role") in ("user", "assistant") else "system"
        parts = _content_parts(item.get("content"))
    elif kind == "reasoning":
        summary = _content_parts(item.get("summary"))
        parts = [ReasoningPart(part.text) for part in summary if isinstance(part, TextPart)]
    elif call_id and kind.endswith("_output"):
        role = "tool"
        parts = [ToolResultPart(call_id=call_id, output=_native.showable(item.get("output")))]
    elif call_id:
        arguments = item.get("arguments") or item.get("input") or item.get("action")
        parts = [_native.call_part(call_id, str(item.get("name") or kind), arguments)]
    return _native.wrap(_FRAMEWORK, _native.to_json(item), role, parts)


def _content_parts(content: Any) -> list[Part]:
    if isinstance(content, str):
        return [TextPart(content)]
    parts: list[Part] = []
    for block in content or ():
        if isinstance(text := block.get("text", block.get("refusal")), str):
            parts.append(TextPart(text))
        elif isinstance(url := block.get("image_url"), str):
            parts.append(_native.image_part(url))
    return parts


def _to_items(message: ChatMessage) -> list[Any]:
    if (native := _native.unwrap(_FRAMEWORK, message)) is not None:
        return [native]
    items: list[Any] = []
    role = message.role if message.role in ("assistant", "system") else "user"
    if role == "user" and (images := _native.images_in(message)):
        blocks = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in images]
        items.append(
            {"role": role, "content": [{"type": "input_text", "text": message.text}, *blocks]}
        )
    elif message.text:
        items.append({"role": role, "content": message.text})
    for call in _native.calls_in(message):
        fields = {"call_id": call.id, "name": call.name, "arguments": json.dumps(call.args)}
        items.append({"type": "function_call", **fields})
    for result in _native.results_in(message):
        output = _native.result_text(result)
        items.append({"type": "function_call_output", "call_id": result.call_id, "output": output})
    return items
