"""Following a graph's run to its end, which no middleware hook does.

Another middleware's `after_agent` may run after ours, and no hook runs on a failure or a pause.
Callbacks hear all three, but a node cannot add one to its own graph. So two handlers are registered
for the whole process. They act only on the runs of agents that have the middleware.
This relies on how LangGraph names its nodes and runs, which is why its version is capped.
"""

import asyncio
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Annotated, Any, NamedTuple, NotRequired

import attrs
from langchain.agents.middleware.types import AgentState, PrivateStateAttr
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from langgraph.config import get_config
from langgraph.managed.base import ManagedValue

from .._blocking import block_on, is_blocking_call
from ._ledger import LEDGER, Ledger
from ._mirror import Mirror


class _Node(NamedTuple):
    graph: uuid.UUID  # The id of its graph's run.
    name: str
    namespace: str


@attrs.define
class _GraphRun:
    mirror: Mirror
    last_node: str = ""  # The one that ended last, unless it failed or paused.
    own_last_node: str = ""  # The last in which the middleware had a hook.

    async def finish(self, output: Any) -> None:
        messages = output.get("messages") if isinstance(output, dict) else None
        if not self.last_node.endswith(".after_agent"):
            await (self.mirror.fail() if messages is None else self.mirror.pause(messages))
        elif messages is not None or self.last_node == self.own_last_node:
            await self.mirror.save(self.mirror.final if messages is None else messages)
        else:
            raise ValueError(
                "the reply was not stored, as what the last guardrail made of it is not known; "
                "list MemoryLayerMiddleware first, or put 'messages' in a list of output_keys"
            )


# All by the id of a run. What runs inside a node counts as that node.
_nodes: dict[uuid.UUID, _Node] = {}
_blocking_runs: dict[uuid.UUID, _GraphRun] = {}
_async_runs: dict[uuid.UUID, _GraphRun] = {}

_by_token: weakref.WeakValueDictionary[str, "RunHooks"] = weakref.WeakValueDictionary()


class RunHooks:
    """Gives each run of a middleware's agents one `Mirror`, and has it store the run's end."""

    def __init__(self, new_mirror: Callable[[Any, Mapping[str, Any]], Mirror | None]) -> None:
        self.new_mirror, token = new_mirror, uuid.uuid4().hex
        _by_token[token] = self

        # A run that resumes in the last guardrail meets no hook, so its state leads here instead.
        # LangGraph computes a managed value for each node, and puts it in no checkpoint.
        class HooksToken(ManagedValue[str]):
            @staticmethod
            def get(scratchpad: object) -> str:
                return token

        class MiddlewareState(AgentState[Any]):
            memorylayer_ledger: NotRequired[Annotated[Ledger, PrivateStateAttr]]
            memorylayer_hooks: NotRequired[Annotated[str, PrivateStateAttr, HooksToken]]

        self.state_schema = MiddlewareState

    def mirror(self, state: Any) -> Mirror | None:
        """Return the mirror of the run that this hook is part of, if it stores anything."""
        config: Any = get_config()
        node = _nodes[config["callbacks"].parent_run_id]
        if not (run := _run_of(node)):
            place = config["metadata"] | {"thread_id": config["configurable"].get("thread_id")}
            if not (mirror := self.new_mirror(state, place)):
                return None
            run = _follow(node, mirror, is_blocking=is_blocking_call())
        run.own_last_node = node.name
        return run.mirror


def _run_of(node: _Node) -> _GraphRun | None:
    return _blocking_runs.get(node.graph) or _async_runs.get(node.graph)


def _follow(node: _Node, mirror: Mirror, *, is_blocking: bool) -> _GraphRun:
    return (_blocking_runs if is_blocking else _async_runs).setdefault(
        node.graph, _GraphRun(mirror)
    )


def _follow_if_resumed(node: _Node, state: Any, place: Mapping[str, Any]) -> None:
    hooks = _by_token.get(state.get("memorylayer_hooks", "")) if isinstance(state, dict) else None
    mirror = hooks.new_mirror(state, place) if hooks and LEDGER in state else None
    if mirror and mirror.has_loaded:
        _follow(node, mirror, is_blocking=not _has_a_loop())


def _has_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class _Listener(BaseCallbackHandler):
    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = True
    ignore_retry = ignore_custom_event = True


class _SyncListener(_Listener):
    def on_chain_start(self, serialized: Any, inputs: Any, **run: Any) -> None:
        place, parent = run.get("metadata") or {}, run.get("parent_run_id")
        if parent and (namespace := place.get("langgraph_checkpoint_ns")):
            node = _nodes.get(parent)
            if node is None or node.namespace != namespace:
                node = _Node(parent, place.get("langgraph_node", ""), namespace)
            _nodes[run["run_id"]] = node
            if node.name.endswith(".after_agent") and not _run_of(node):
                _follow_if_resumed(node, inputs, place)

    def on_chain_end(self, outputs: Any, **run: Any) -> None:
        if (node := _nodes.pop(run["run_id"], None)) and (graph := _run_of(node)):
            graph.last_node = node.name
        if ended := _blocking_runs.pop(run["run_id"], None):
            block_on(ended.finish(outputs))

    def on_chain_error(self, error: BaseException, **run: Any) -> None:
        if (node := _nodes.pop(run["run_id"], None)) and (graph := _run_of(node)):
            graph.last_node = ""
        if ended := _blocking_runs.pop(run["run_id"], None):
            block_on(ended.mirror.fail())


class _AsyncListener(_Listener):
    @property
    def ignore_chain(self) -> bool:
        return not _async_runs  # A synchronous run would start a loop for each event.

    async def on_chain_end(self, outputs: Any, **run: Any) -> None:
        if ended := _async_runs.pop(run["run_id"], None):
            await ended.finish(outputs)

    async def on_chain_error(self, error: BaseException, **run: Any) -> None:
        if ended := _async_runs.pop(run["run_id"], None):
            await ended.mirror.fail()


for _listener in (_SyncListener(), _AsyncListener()):
    register_configure_hook(ContextVar("memorylayer", default=_listener), inheritable=True)
