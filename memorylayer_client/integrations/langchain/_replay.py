"""Telling a replayed input from a new one, which look alike until the ledger has noted them."""

import asyncio
import itertools
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER, START

from .._blocking import is_blocking_call


async def replayed_input() -> set[str]:
    """Return the ids of the unanswered messages in the checkpoint that the run was given."""
    config: Any = get_config()
    given = config["configurable"]
    if not (saver := given.get(CONFIG_KEY_CHECKPOINTER)):
        return set()
    place = {"checkpoint_ns": "", "checkpoint_id": config["metadata"]["checkpoint_id"]}
    named = {"configurable": {"thread_id": given["thread_id"], **place}}
    if is_blocking_call():
        saved = await asyncio.to_thread(saver.get_tuple, named)
    else:
        saved = await saver.aget_tuple(named)
    if saved is None or saved.metadata.get("source") == "update":
        return set()  # What `update_state` has put there is new.
    values = saved.checkpoint["channel_values"]
    messages = _messages_in(values) + _messages_in(values.get(START))
    unanswered = itertools.takewhile(lambda one: not isinstance(one, AIMessage), reversed(messages))
    return {name for one in unanswered if (name := getattr(one, "id", None))}


def _messages_in(values: object) -> list[Any]:
    messages = values.get("messages", []) if isinstance(values, dict) else []
    return messages if isinstance(messages, list) else [messages]
