"""A tool's part, which holds a call, its approval and its result, in both directions."""

import json

import attrs

from ..._core.ids import digest
from ..._messages.message import ChatMessage
from .._pairing import INTERRUPTED, denial
from .._reading import Json
from .parts import NAME, kept, without

_KEYS = ("type", "toolName", "toolCallId", "state", "input", "output", "errorText", "approval")
_OPEN_STATES = ("input-streaming", "input-available", "approval-requested", "approval-responded")


@attrs.define(eq=False)
class ToolUse:
    """The spec's JSON of the parts that a UI shows as one."""

    call: Json
    approval: Json | None = None
    result: Json | None = None
    is_given_up: bool = False
    """Whether the conversation has gone on or been stopped without waiting for a result."""

    @property
    def decision(self) -> str | None:
        """The status of its approval, if it needs one."""
        return self.approval["status"] if self.approval else None

    @property
    def awaits(self) -> str | None:
        """What a browser may add: an "approval", a "result" or nothing."""
        if self.result or self.is_given_up:
            return None
        return {"pending": "approval", "approved": "result", None: "result"}.get(self.decision)


def write_tool(use: ToolUse) -> Json:
    call, own = use.call, dict(use.call.get(NAME, {}))
    data = {"type": f"tool-{call['name']}", "toolCallId": call["id"], "input": call["args"]}
    if own.pop("wrapped", False):
        data["input"] = call["args"].get("input")
    if own.pop("no_input", False):
        del data["input"]
    if own.get("type") == "dynamic-tool":
        data["toolName"] = call["name"]
    return data | {"state": "input-available"} | own | _write_progress(use)


def _write_progress(use: ToolUse) -> Json:
    """The AI SDK allows a result only beside no approval, or beside one that was granted."""
    has_ended, progress = use.result or use.is_given_up, {}
    if approval := use.approval:
        asked = {"id": approval["id"], **approval.get(NAME, {})}
        if use.decision != "pending":
            answer = {"approved": use.decision == "approved", "reason": approval.get("reason")}
            progress = {"state": "approval-responded", "approval": asked | without(answer)}
        elif not has_ended:
            progress = {"state": "approval-requested", "approval": asked}
    if not has_ended:
        return progress
    if use.decision not in (None, "pending", "approved"):
        return progress | {"state": "output-denied"}
    if use.result is None:
        return progress | {"state": "output-error", "errorText": INTERRUPTED}
    return progress | _write_result(use.result)


def _write_result(result: Json) -> Json:
    error, output = result.get("error", {}), result.get("output", result.get("output_text"))
    if result["is_error"] or error:
        text = output if isinstance(output, str | None) else json.dumps(output, ensure_ascii=False)
        return {"state": "output-error", "errorText": error.get("message") or text or ""}
    return {"state": "output-available", "output": output}


def read_tool(data: Json) -> ToolUse:
    call_id, args, own = data["toolCallId"], data.get("input"), without(data, *_KEYS)
    name = data["type"].removeprefix("tool-")
    if data["type"] == "dynamic-tool":
        name, own["type"] = data["toolName"], data["type"]
    if data["state"] == "input-streaming":
        own["state"] = data["state"]
    if "input" not in data:
        args, own["no_input"] = {}, True
    elif not isinstance(args, dict):
        args, own["wrapped"] = {"input": args}, True
    call = {"type": "tool_call", "id": call_id, "name": name, "args": args}
    approval = data.get("approval")
    return ToolUse(
        call | ({NAME: own} if own else {}),
        _read_approval(approval) | {"tool": name, "call_id": call_id} if approval else None,
        None if data["state"] in _OPEN_STATES else _read_result(data),
    )


def _read_approval(approval: Json) -> Json:
    approved = approval.get("approved")
    if not isinstance(approved, bool | None):
        raise ValueError(f"approved must be true or false, not {approved!r:.40}")
    status = {None: "pending", True: "approved", False: "denied"}[approved]
    part = {"type": "approval_request", "id": approval["id"], "status": status}
    return part | {"reason": approval.get("reason")} | kept(approval, "id", "approved", "reason")


def _read_result(data: Json) -> Json:
    state, result = data["state"], {"type": "tool_result", "call_id": data["toolCallId"]}
    if state == "output-available":
        return result | {"output": data.get("output")}
    if state == "output-error":
        return result | {"is_error": True, "error": {"message": data["errorText"]}}
    if state == "output-denied":
        reason = (data.get("approval") or {}).get("reason") or denial(None)
        return result | {"is_error": True, "error": {"type": "denied", "message": reason}}
    raise ValueError(f"a tool's part cannot have the state {state!r:.40}")


def answers(posted: ToolUse, awaited: str | None, message_id: str) -> list[ChatMessage]:
    """Return, as messages of their own, what a browser has added to the call in that message.

    Their ids are derived, so that a repeat is stored once and of two tabs the first wins.
    """
    found: list[Json] = []
    if awaited == "approval" and posted.approval and posted.decision != "pending":
        request_id, reason = posted.approval["id"], posted.approval["reason"]
        if not isinstance(reason, str | None):
            raise ValueError("an approval's reason must be text")
        kind, awaited = ("approve", "result") if posted.decision == "approved" else ("deny", None)
        part = {"type": "control", "kind": kind, "request_id": request_id}
        part["payload"] = {"reason": reason} if reason else None
        found.append({"id": f"decision-{request_id}", "role": "user", "content": [part]})
    if awaited == "result" and posted.result:
        name = f"result-{digest(message_id, posted.call['id'])}"
        found.append({"id": name, "role": "tool", "content": [posted.result]})
    return list(map(ChatMessage.from_dict, found))
