"""MemoryLayerSaver beside LangGraph's own PostgreSQL saver, as one conversation grows."""

import functools
import random
import string
from collections.abc import Callable

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.state import CompiledStateGraph

from memorylayer_client import HttpTransport
from memorylayer_client.integrations.langgraph import MemoryLayerSaver
from tests.postgresql.cluster import run_sql, running_cluster

from .options import Options
from .servers import WORKSPACE, Sqlite
from .tables import beside, figure, print_table
from .timing import Timing, race

TURNS, MESSAGES_A_TURN = 200, 4
TIMED_ROUNDS = 20
CONFIG = {"configurable": {"thread_id": "conversation"}}
THEIRS, OURS = "`AsyncPostgresSaver`", "`MemoryLayerSaver`"


def _text() -> str:
    """Return text that does not repeat, which would flatter a saver that compresses."""
    return "".join(random.choices(string.ascii_lowercase + " ", k=400))


def _agent(saver: BaseCheckpointSaver) -> CompiledStateGraph:
    """Return a graph that answers a question with a tool call, its result and a reply."""

    async def call(state: MessagesState) -> dict[str, object]:
        return {"messages": AIMessage("", tool_calls=[{"name": "search", "args": {}, "id": "c"}])}

    async def search(state: MessagesState) -> dict[str, object]:
        return {"messages": ToolMessage(_text(), tool_call_id="c")}

    async def answer(state: MessagesState) -> dict[str, object]:
        return {"messages": AIMessage(_text())}

    builder = StateGraph(MessagesState).add_sequence([call, search, answer])
    return builder.add_edge(START, "call").compile(checkpointer=saver)


async def _turn(agent: CompiledStateGraph) -> None:
    await agent.ainvoke({"messages": _text()}, CONFIG)


async def _resume(new_saver: Callable[[], BaseCheckpointSaver], turns: int) -> None:
    latest = await new_saver().aget_tuple(CONFIG)
    assert len(latest.checkpoint["channel_values"]["messages"]) == turns * MESSAGES_A_TURN


async def _timings(
    new_savers: dict[str, Callable[[], BaseCheckpointSaver]], options: Options
) -> dict[str, dict[str, Timing]]:
    turns, rounds = max(options.scaled(TURNS), 3), options.scaled(TIMED_ROUNDS)
    jobs = {name: functools.partial(_turn, _agent(new())) for name, new in new_savers.items()}
    early = await race(jobs, rounds)
    await race(jobs, turns - 2 * rounds)
    late = await race(jobs, rounds)
    resumes = {name: functools.partial(_resume, new, turns) for name, new in new_savers.items()}
    return {
        f"Turns 1 to {rounds}": early,
        f"Turns {turns - rounds + 1} to {turns}": late,
        "Resuming on a new saver": await race(resumes, rounds),
    }


def _postgresql_bytes(url: str) -> int:
    query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
    return int(run_sql(url, query)[0][0])


async def measure(options: Options) -> None:
    random.seed(0)
    with Sqlite(options.server_python) as server, running_cluster() as database_url:
        async with (
            HttpTransport(server.url) as transport,
            AsyncPostgresSaver.from_conn_string(database_url) as postgres,
        ):
            await postgres.setup()
            theirs_empty, ours_empty = _postgresql_bytes(database_url), server.database_bytes()
            new_savers = {
                THEIRS: lambda: AsyncPostgresSaver(postgres.conn),
                OURS: lambda: MemoryLayerSaver(transport, workspace=WORKSPACE),
            }
            timings = await _timings(new_savers, options)
        theirs_mb = (_postgresql_bytes(database_url) - theirs_empty) / 1e6
        ours_mb = (server.database_bytes() - ours_empty) / 1e6
    rows = [(f"{work}, ms", one[THEIRS].wall, one[OURS].wall) for work, one in timings.items()]
    rows.append(("Growth of the database, MB", theirs_mb, ours_mb))
    print_table(
        ["A LangGraph conversation", THEIRS, OURS],
        [[label, figure(theirs), beside(ours, theirs)] for label, theirs, ours in rows],
    )
