"""Hearing how a graph's run ends, which no middleware hook does.

Another middleware's `after_agent` may run after ours, and no hook runs on a failure or a pause.
Callbacks do hear all three, but a node cannot add one to its own graph. So two handlers are
registered for the whole process. They ignore every event except the end of a run that asked.
"""

from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any
from uuid import UUID

import attrs
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.tracers.context import register_configure_hook
from langgraph.config import get_config

from .._blocking import block_on, is_blocking_call

# Is given its notes, oldest first, and the graph's output, which is None after a failure.
Finish = Callable[[list[Any], Any], Coroutine[Any, Any, None]]
_Notes = list[tuple[Finish, Any]]


def at_end_of_run(finish: Finish, note: object) -> None:
    """From inside a node, have `finish` awaited once before the graph returns or raises."""
    node = get_config().get("callbacks")
    if isinstance(node, BaseCallbackManager) and node.parent_run_id:
        listener = _SYNC if is_blocking_call() else _ASYNC
        if listener in node.handlers:
            listener.of_nodes.setdefault(node.parent_run_id, []).append((finish, note))


@attrs.define(eq=False)
class _Listener(BaseCallbackHandler):
    of_nodes: dict[UUID, _Notes] = attrs.Factory(dict)
    of_graphs: dict[UUID | None, _Notes] = attrs.Factory(dict)

    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = True
    ignore_retry = ignore_custom_event = True

    @property
    def ignore_chain(self) -> bool:
        return not (self.of_nodes or self.of_graphs)

    def due(self, run_id: UUID, parent_run_id: UUID | None) -> dict[Finish, list[Any]]:
        """Hand an ended node's notes to its graph, or return those of an ended graph."""
        if run_id in self.of_nodes:
            self.of_graphs.setdefault(parent_run_id, []).extend(self.of_nodes.pop(run_id))
        due: dict[Finish, list[Any]] = {}
        for finish, note in self.of_graphs.pop(run_id, ()):
            due.setdefault(finish, []).append(note)
        return due


class _SyncListener(_Listener):
    def on_chain_end(self, outputs: Any, **run: Any) -> None:
        for finish, notes in self.due(run["run_id"], run["parent_run_id"]).items():
            block_on(finish(notes, outputs))

    def on_chain_error(self, error: BaseException, **run: Any) -> None:
        self.on_chain_end(None, **run)


class _AsyncListener(_Listener):
    async def on_chain_end(self, outputs: Any, **run: Any) -> None:
        for finish, notes in self.due(run["run_id"], run["parent_run_id"]).items():
            await finish(notes, outputs)

    async def on_chain_error(self, error: BaseException, **run: Any) -> None:
        await self.on_chain_end(None, **run)


_SYNC, _ASYNC = _SyncListener(), _AsyncListener()
for _listener in (_SYNC, _ASYNC):
    register_configure_hook(ContextVar("memorylayer", default=_listener), inheritable=True)
