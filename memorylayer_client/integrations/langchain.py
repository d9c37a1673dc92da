"""Agent middleware for LangChain. Needs the `[langchain]` extra."""

from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Annotated, Any, NotRequired

import attrs

from .._core.retry import logger, summary
from .._errors import MemoryLayerError
from .._extras import needs_extra
from .._store import Store
from ._blocking import block_on

with needs_extra("langchain"):
    from langchain.agents.middleware.types import (
        AgentMiddleware,
        AgentState,
        ExtendedModelResponse,
        ModelRequest,
        ModelResponse,
        PrivateStateAttr,
        ToolCallRequest,
    )
    from langchain_core.messages import ToolMessage
    from langgraph.checkpoint.serde.base import SerializerProtocol
    from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
    from langgraph.config import get_config
    from langgraph.types import Command, Overwrite

    from ._langchain.ledger import Ledger
    from ._langchain.messages import unanswered_calls, with_calls_closed
    from ._langchain.mirror import Messages, Mirror
    from ._langchain.run_end import at_end_of_run

__all__ = ["MemoryLayerMiddleware"]

_LEDGER = "memorylayer_ledger"

_Request = ModelRequest[Any]
_Response = ModelResponse[Any]
_ToolResult = ToolMessage | Command[Any]


class _State(AgentState[Any]):
    memorylayer_ledger: NotRequired[Annotated[Ledger, PrivateStateAttr]]


@attrs.define
class _Step:
    """A hook's work: the ledger that it began with, and the result of its tool if it ran one."""

    mirror: Mirror
    messages: Messages
    ledger: Ledger | None
    result: _ToolResult | None = None


class MemoryLayerMiddleware(AgentMiddleware[_State, Any]):
    """Gives an agent a thread's history, and stores each step of its run in the thread.

    The thread is `thread_id`, or else the `thread_id` in the run's `configurable`. `serde` stores
    whatever in a message is not JSON. The default builds only the types that LangGraph lists as
    safe, since anyone who can write to the thread decides what it is given.
    """

    state_schema = _State

    def __init__(
        self, store: Store, thread_id: str | None = None, *, serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__()
        self._store = store
        self._thread_id = thread_id
        self._serde = serde or JsonPlusSerializer(allowed_msgpack_modules=None)

    async def abefore_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        """Bring the thread's messages into the state."""
        if (mirror := self._mirror()) is None:
            return None
        messages, ledger = await mirror.open(state["messages"], _ledger_in(state, mirror))
        if list(map(id, messages)) == list(map(id, state["messages"])):
            return {_LEDGER: ledger}
        # A plain list would be streamed to the caller as if it had just been said.
        return {"messages": Overwrite(messages), _LEDGER: ledger}

    async def awrap_model_call(
        self, request: _Request, handler: Callable[[_Request], Awaitable[_Response]]
    ) -> ExtendedModelResponse[Any]:
        """Store what the model is about to see, and close for it any call that has no result."""
        update = await self._save(request.state)
        response = await handler(request.override(messages=with_calls_closed(request.messages)))
        return ExtendedModelResponse(response, Command(update=update))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_ToolResult]]
    ) -> _ToolResult:
        """Store the call before the tool runs."""
        step = await self._begin_tool(request)
        result = await handler(request)
        if step:
            step.result = result
        return result

    async def aafter_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        """Store the reply."""
        update = await self._save(state)
        # A guardrail may have rewritten the reply in place, which a checkpointer misses unless the
        # channel is written to. The next run would then take the old text for an edit.
        return update and update | {"messages": []}

    def before_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        """The synchronous `abefore_agent`."""
        return block_on(self.abefore_agent(state, runtime))

    def wrap_model_call(
        self, request: _Request, handler: Callable[[_Request], _Response]
    ) -> ExtendedModelResponse[Any]:
        """The synchronous `awrap_model_call`."""
        update = block_on(self._save(request.state))
        response = handler(request.override(messages=with_calls_closed(request.messages)))
        return ExtendedModelResponse(response, Command(update=update))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _ToolResult]
    ) -> _ToolResult:
        """The synchronous `awrap_tool_call`."""
        step = block_on(self._begin_tool(request))
        result = handler(request)
        if step:
            step.result = result
        return result

    def after_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        """The synchronous `aafter_agent`."""
        return block_on(self.aafter_agent(state, runtime))

    def _mirror(self) -> Mirror | None:
        config = get_config()
        place = config.get("configurable", {})
        callers = place.get("checkpoint_ns", "").split("|")[:-1]
        if not self._thread_id and any(caller.startswith("tools:") for caller in callers):
            # An agent that a tool calls inherits the thread id, but it is not talking to the user.
            return None
        if (thread_id := self._thread_id or place.get("thread_id")) is None:
            raise ValueError("give a thread_id, to the middleware or in the run's configurable")
        # A graph that runs inside another inherits its metadata, and so the id of its checkpoint.
        given = config.get("metadata", {})
        is_fork = bool(given.get("checkpoint_id")) and not given.get("checkpoint_ns")
        return Mirror(self._store, str(thread_id), self._serde, is_fork, is_nested=bool(callers))

    def _begin(self, state: Any) -> _Step | None:
        if (mirror := self._mirror()) is None:
            return None
        messages = list(state["messages"])
        if messages:
            # A copy, to tell later whether a guardrail has rewritten it in place.
            last = messages.pop()
            messages.append(last.model_copy(update={"content": deepcopy(last.content)}))
        step = _Step(mirror, messages, _ledger_in(state, mirror))
        at_end_of_run(self._finish, step)
        return step

    async def _save(self, state: Any) -> dict[str, Any] | None:
        if (step := self._begin(state)) is None:
            return None
        ledger = await step.mirror.save(step.messages, step.ledger)
        # A run that skipped `before_agent` has not loaded the thread, so the next one must.
        return {_LEDGER: ledger} if step.ledger else None

    async def _begin_tool(self, request: ToolCallRequest) -> _Step | None:
        step = self._begin(request.state)
        # Of tools that run at once, the first saves for all.
        if step and unanswered_calls(step.messages)[:1] == [request.tool_call["id"]]:
            await step.mirror.save(step.messages, step.ledger)
        return step

    async def _finish(self, steps: list[_Step], output: Any) -> None:
        """Store what happened after the last hook: a guardrail, a pause, or tools and a failure."""
        last = steps[-1]
        has_failed = not (isinstance(output, dict) and "messages" in output)
        messages = list(last.messages if has_failed else output["messages"])
        results = [step.result for step in steps if step.messages == last.messages]
        answers = {one.tool_call_id: one for one in results if isinstance(one, ToolMessage)}
        messages += [answers[call] for call in unanswered_calls(messages) if call in answers]
        if messages == last.messages and not unanswered_calls(messages):
            return
        try:
            await last.mirror.save(messages, last.ledger)
        except MemoryLayerError as error:
            if not has_failed:
                raise
            # The caller is about to get the run's own error, which this one must not replace.
            logger.warning("the last step of a failed run was not stored: %s", summary(error))


def _ledger_in(state: Any, mirror: Mirror) -> Ledger | None:
    # Checkpoints that were copied to another thread say nothing about its transcript.
    ledger: Ledger | None = state.get(_LEDGER)
    return ledger if ledger and ledger["thread_id"] == mirror.thread_id else None
