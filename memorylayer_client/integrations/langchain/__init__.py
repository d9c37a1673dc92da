"""Agent middleware for LangChain. Needs the `[langchain]` extra."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..._store import Store
from .._blocking import block_on
from .._conversation import needs_extra

with needs_extra("langchain"):
    from langchain.agents.middleware.types import (
        AgentMiddleware,
        ExtendedModelResponse,
        ModelRequest,
        ModelResponse,
        ToolCallRequest,
    )
    from langchain_core.messages import ToolMessage
    from langgraph.checkpoint.serde.base import SerializerProtocol
    from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
    from langgraph.types import Command, Overwrite

    from ._codec import LangChainCodec, with_calls_closed
    from ._hooks import RunHooks
    from ._ledger import LEDGER
    from ._mirror import Mirror
    from ._replay import replayed_input

__all__ = ["MemoryLayerMiddleware"]

_Request = ModelRequest[Any]
_Response = ModelResponse[Any]
_ToolResult = ToolMessage | Command[Any]


class MemoryLayerMiddleware(AgentMiddleware[Any, Any]):
    """Gives an agent a thread's history, and stores each step of its run in the thread.

    The thread is `thread_id`, or else the `thread_id` in the run's `configurable`. It must be a
    valid thread id. Agents that are nodes of one graph share the thread, and an agent that a tool
    calls stores nothing unless its middleware has a `thread_id` of its own.

    `serde` stores whatever in a message is not JSON. The default builds only the types that
    LangGraph lists as safe, since anyone who can write to the thread decides what it is given. For
    a class of your own, pass `JsonPlusSerializer(allowed_msgpack_modules=[YourClass])`.

    **What the model gets.** A run starts from the latest summary and at most the Store's `window`
    of messages. Summarising, trimming and `RemoveMessage` hide messages from the model, and erase
    nothing. A tool call that has no result is closed as interrupted, for the model only.

    **What is stored.** Each step is stored once the guardrails have seen it, and the answer as the
    run returns. Input that never reached the model is not stored, nor is the answer of a run that
    failed or was cancelled. Tool results before a failure are stored, as are calls that wait for an
    approval. If the thread is cleared or deleted during a run, the run logs a warning and goes on
    without storing any more.

    **With a checkpointer.** New input first brings the state up to date with the thread, and an
    edit made with `update_state` reaches the thread. Runs on one thread must not overlap.

    - What a failed or paused run did not store is stored when you resume that run. If you send new
      input instead, it leaves the state.
    - A run that resumes or replays gives its model the thread as it is now. Its state, which tools
      and other middleware read, catches up at the next new input. If all its messages have been
      erased, it raises `StaleHistoryError` before it calls a model or a tool.
    - After time travel the thread shows the branch that ran last, and the other branch is stored
      again if you return to it. What was removed, cleared or edited through the Store never comes
      back, so an edited message is lost with the branch that it is on.
    - List this middleware before any `after_agent` guardrail whose trace policy omits its input.
      Otherwise a run that resumes in that guardrail cannot store its answer.

    The middleware adds the keys `memorylayer_ledger` and `memorylayer_hooks` to the state.
    Importing its module registers two LangChain callback handlers, which hear how its runs end.
    """

    def __init__(
        self, store: Store, thread_id: str | None = None, *, serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__()
        self._store = store
        self._thread_id = thread_id
        self._codec = LangChainCodec(serde or JsonPlusSerializer(allowed_msgpack_modules=None))
        self._runs = RunHooks(self._new_mirror)
        self.state_schema = self._runs.state_schema

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        """Bring the thread's messages into the state."""
        if (mirror := self._runs.mirror(state)) is None:
            return None
        replayed = await replayed_input() if mirror.is_fork else set()
        messages = await mirror.open(state["messages"], replayed)
        update = {LEDGER: mirror.ledger_for(messages)}
        if list(map(id, messages)) == list(map(id, state["messages"])):
            return update
        # A plain list would be streamed to the caller as if it had just been said.
        return {"messages": Overwrite(messages), **update}

    async def awrap_model_call(
        self, request: _Request, handler: Callable[[_Request], Awaitable[_Response]]
    ) -> ExtendedModelResponse[Any]:
        """Store what the model is about to see, and close for it any call that has no result."""
        mirror = await self._save(request.state)
        response = await handler(await _for_model(mirror, request))
        update = _ledger_update(mirror, request.state, *response.result)
        return ExtendedModelResponse(response, Command(update=update))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_ToolResult]]
    ) -> _ToolResult:
        """Store the call before the tool runs."""
        return _keep_result(await self._save(request.state), request, await handler(request))

    async def aafter_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        """Note the reply. It is stored as the run returns, when every guardrail has seen it."""
        if mirror := self._runs.mirror(state):
            mirror.final = list(state["messages"])
        update = _ledger_update(mirror, state)
        # A guardrail may have rewritten the reply in place, which a checkpointer misses unless the
        # channel is written to. The next run would then take the old text for an edit.
        return update and update | {"messages": []}

    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        """The synchronous `abefore_agent`."""
        return block_on(self.abefore_agent(state, runtime))

    def wrap_model_call(
        self, request: _Request, handler: Callable[[_Request], _Response]
    ) -> ExtendedModelResponse[Any]:
        """The synchronous `awrap_model_call`."""
        mirror = block_on(self._save(request.state))
        response = handler(block_on(_for_model(mirror, request)))
        update = _ledger_update(mirror, request.state, *response.result)
        return ExtendedModelResponse(response, Command(update=update))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _ToolResult]
    ) -> _ToolResult:
        """The synchronous `awrap_tool_call`."""
        return _keep_result(block_on(self._save(request.state)), request, handler(request))

    def after_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        """The synchronous `aafter_agent`."""
        return block_on(self.aafter_agent(state, runtime))

    async def _save(self, state: Any) -> Mirror | None:
        if mirror := self._runs.mirror(state):
            await mirror.save(state["messages"], goes_on=True)
        return mirror

    def _new_mirror(self, state: Any, place: Mapping[str, Any]) -> Mirror | None:
        """Return a mirror for a run, or None if it stores nothing. `place` is a node's metadata."""
        callers = place.get("langgraph_checkpoint_ns", "").split("|")[:-1]
        if not self._thread_id and any(caller.startswith("tools:") for caller in callers):
            # An agent that a tool calls inherits the thread id, but it is not talking to the user.
            return None
        if (thread_id := self._thread_id or place.get("thread_id")) is None:
            raise ValueError("give a thread_id, to the middleware or in the run's configurable")
        # A graph that runs inside another inherits its metadata, and so the id of its checkpoint.
        is_fork = bool(place.get("checkpoint_id")) and not place.get("checkpoint_ns")
        ledger, is_nested = state.get(LEDGER), bool(callers)
        return Mirror(self._store, str(thread_id), self._codec, ledger, is_fork, is_nested)


async def _for_model(mirror: Mirror | None, request: _Request) -> _Request:
    messages = await mirror.for_model(request.messages) if mirror else request.messages
    return request.override(messages=with_calls_closed(messages))


def _ledger_update(mirror: Mirror | None, state: Any, *replies: Any) -> dict[str, Any] | None:
    # A run that skipped `before_agent` has not loaded the thread, so the next one must.
    if mirror is None or not mirror.has_loaded:
        return None
    return {LEDGER: mirror.ledger_for([*state["messages"], *replies])}


def _keep_result(
    mirror: Mirror | None, request: ToolCallRequest, result: _ToolResult
) -> _ToolResult:
    """Give the mirror a tool's result, to be stored even if the run fails before its next step."""
    is_the_answer = request.tool and request.tool.return_direct  # Guardrails have yet to see it.
    if mirror and isinstance(result, ToolMessage) and not is_the_answer:
        mirror.results[result.tool_call_id] = result
    return result
