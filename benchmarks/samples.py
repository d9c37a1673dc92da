"""The conversations that the benchmarks store, in the messaging spec's JSON."""

import uuid
from datetime import UTC, datetime
from typing import Any

Json = dict[str, Any]

THREAD_LENGTH = 1000

_SENTENCE = "The parcel left the depot on Tuesday and should reach the customer by Friday. "
TEXT = (_SENTENCE * 9)[:650]


def _message(role: str, *parts: Json) -> Json:
    now = datetime.now(UTC).isoformat()
    return {"id": uuid.uuid4().hex, "role": role, "created_at": now, "content": list(parts)}


def exchange() -> list[Json]:
    """Return a question and its answer."""
    return [_message(role, {"type": "text", "text": TEXT}) for role in ("user", "assistant")]


def tool_exchange() -> list[Json]:
    """Return a question, a tool call, the tool's result and the answer."""
    question, answer = exchange()
    call_id = uuid.uuid4().hex
    arguments = {"order": 42, "fields": ["status", "eta"]}
    call = {"type": "tool_call", "id": call_id, "name": "track_parcel", "args": arguments}
    output = {"status": "shipped", "stops": [{"city": "Oslo", "day": 2}], "note": _SENTENCE * 6}
    return [
        question,
        _message("assistant", {"type": "text", "text": _SENTENCE * 6}, call),
        _message("tool", {"type": "tool_result", "call_id": call_id, "output": output}),
        answer,
    ]
