"""How a thread and a graph's messages stay in step, when either can change.

The graph's state carries a `Ledger` of the messages as they were when the two last agreed. It is
checkpointed, and so forks, with them. Comparing with it tells who did what:

- In the state and not in the ledger: new, so it is stored. Different from the ledger: edited.
- In the ledger and not in the state: trimmed or summarised. People still see it, and a later
  message names it as hidden from the model.
- In the ledger and not in the thread: removed through the Store, so it leaves the state too.
- In the thread alone: another writer's, so it joins the state. But if it has the ledger's own
  lineage and follows all that the ledger knows, then this graph wrote it on a branch that time
  travel has abandoned. An empty system message takes its place, and names it as shelved.
- In the state and shelved: time travel has returned to it, so it is stored again. Nothing else is
  ever brought back. A clear takes the shelf along, and what someone has edited is never put on it.

A run's input and its replies wait for the guardrails, and the last is stored when the state can no
longer change. So the ledger lists them as `waiting`. The run that they belong to stores them, also
once it is resumed. A later run counts them as seen: if the thread lacks them, they were blocked or
removed, and they leave the state.

A run that resumes or replays has no step in which its state could catch up. So its model is given
what the state would become, and the next run with new input changes the state itself.
"""

from typing import Any, NotRequired, TypedDict

from langchain_core.messages import BaseMessage

from .._conversation import SUMMARY_KEY, digest

LEDGER = "memorylayer_ledger"  # Its key in the state.
# Keys of a stored message's `meta`. They and the ledger are stored formats.
LINEAGE = "langchain_lineage"
# On a summary: the last row that it covers, and the first message that the state kept after it.
THROUGH, FIRST_KEPT = SUMMARY_KEY, "langchain_first_kept"
# On a shelf: the ids of the messages that time travel took out of the thread.
SHELVED = "langchain_shelved"

# A graph's messages by id.
State = dict[str, BaseMessage]


class Ledger(TypedDict):
    """The graph's messages as they were when the state and the thread last agreed."""

    thread_id: str
    # A random id that the graph puts on every row that it stores, to know them on any branch.
    lineage: str
    # The thread's last message before the lineage began.
    floor: str | None
    # A fingerprint of each message, by id, in the state's order.
    seen: dict[str, str]
    # Likewise for the messages that the guardrails have yet to pass.
    waiting: NotRequired[dict[str, str]]
    # The messages that left the state most recently. They still belong to this branch.
    dropped: NotRequired[list[str]]
    # The messages made from other writers' rows, which are never saved back.
    borrowed: list[str]
    # For a summary or a piece of a row, the last row that it stands for.
    ends: dict[str, str]


def own_names(ledger: Ledger) -> set[str]:
    """Return the ids of the messages that the graph itself has stored."""
    return ledger["seen"].keys() - ledger["borrowed"]


def fingerprint(native: dict[str, Any]) -> str:
    return digest(native)[:16]
