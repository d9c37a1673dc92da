"""Agent middleware for LangChain. Needs the `[langchain]` extra."""

from typing import Annotated, Any, NotRequired

from .._extras import needs_extra
from .._messages.message import ChatMessage
from .._messages.parts import Part, ReasoningPart, TextPart, ToolResultPart
from .._store import Store
from . import _native

with needs_extra("langchain"):
    from langchain.agents.middleware.types import AgentMiddleware, AgentState, PrivateStateAttr
    from langchain_core import messages as lc
    from langgraph.config import get_config
    from langgraph.graph.message import REMOVE_ALL_MESSAGES

__all__ = ["MemoryLayerMiddleware"]

_FRAMEWORK = "langchain"


class _State(AgentState[Any]):
    # The messages made from other writers' rows, which must not be saved back as new ones.
    memorylayer_borrowed: NotRequired[Annotated[list[str], PrivateStateAttr]]


class MemoryLayerMiddleware(AgentMiddleware[_State, Any]):
    """Puts the thread's window before a run's input, and saves the run's messages after it.

    The thread is `thread_id`, or else the `thread_id` in the run's `configurable`. It works with
    `ainvoke` and `astream`.
    """

    state_schema = _State

    def __init__(self, store: Store, thread_id: str | None = None) -> None:
        super().__init__()
        self._store = store
        self._thread_id = thread_id

    def _thread(self) -> str:
        thread_id = self._thread_id or get_config().get("configurable", {}).get("thread_id")
        if thread_id is None:
            raise ValueError("give a thread_id, to the middleware or in the run's configurable")
        return str(thread_id)

    async def abefore_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        """Load the thread."""
        history: dict[str | None, lc.BaseMessage] = {}
        borrowed = list(state.get("memorylayer_borrowed", []))
        for stored in await self._store.load_history(self._thread()):
            if (native := _native.unwrap(_FRAMEWORK, stored)) is not None:
                history[stored.id] = lc.messages_from_dict([native])[0]
                continue
            for number, message in enumerate(_from_parts(stored)):
                message.id = f"{stored.id}#{number}" if number else stored.id
                history[message.id] = message
                borrowed.append(message.id)
        # With a checkpointer the input holds earlier turns too, some from before the window.
        given = state["messages"]
        start = next((at for at, message in enumerate(given) if message.id in history), 0)
        merged = [*given[:start], *(history | {m.id: m for m in given[start:]}).values()]
        return {
            "messages": [lc.RemoveMessage(id=REMOVE_ALL_MESSAGES), *merged],
            "memorylayer_borrowed": list(dict.fromkeys(borrowed)),
        }

    async def aafter_agent(self, state: _State, runtime: Any) -> None:
        """Save what the thread lacks."""
        borrowed = set(state.get("memorylayer_borrowed", []))
        own = [_to_message(message) for message in state["messages"] if message.id not in borrowed]
        await self._store.save_history(self._thread(), own)


def _to_message(message: lc.BaseMessage) -> ChatMessage:
    role = {"ai": "assistant", "system": "system", "tool": "tool"}.get(message.type, "user")
    parts: list[Part] = []
    if isinstance(message, lc.ToolMessage):
        output, failed = _native.showable(message.content), message.status == "error"
        call_id = message.tool_call_id
        parts = [ToolResultPart(call_id=call_id, name=message.name, output=output, is_error=failed)]
    else:
        blocks: list[Any] = message.content_blocks
        for block in blocks:
            if block["type"] == "text":
                parts.append(TextPart(block["text"]))
            elif block["type"] == "reasoning":
                parts.append(ReasoningPart(block.get("reasoning", "")))
            elif block["type"] == "image" and block.get("url"):
                parts.append(_native.image_part(block["url"]))
    if isinstance(message, lc.AIMessage):
        role = "assistant"
        parts += [
            _native.call_part(c["id"] or "", c["name"], c["args"]) for c in message.tool_calls
        ]
    native = _native.to_json(lc.message_to_dict(message))
    return _native.wrap(_FRAMEWORK, native, role, parts, message.id)


def _from_parts(message: ChatMessage) -> list[lc.BaseMessage]:
    made: list[lc.BaseMessage] = []
    calls = [{"id": c.id, "name": c.name, "args": c.args} for c in _native.calls_in(message)]
    if calls or (message.role == "assistant" and message.text):
        made.append(lc.AIMessage(message.text, tool_calls=calls))
    elif message.role == "user" and (images := _native.images_in(message)):
        blocks = [{"type": "image_url", "image_url": {"url": url}} for url in images]
        made.append(lc.HumanMessage([{"type": "text", "text": message.text}, *blocks]))
    elif message.text:
        made.append(
            (lc.SystemMessage if message.role == "system" else lc.HumanMessage)(message.text)
        )
    for result in _native.results_in(message):
        status = "error" if result.is_error else "success"
        text = _native.result_text(result)
        made.append(
            lc.ToolMessage(text, tool_call_id=result.call_id, name=result.name, status=status)
        )
    return made
