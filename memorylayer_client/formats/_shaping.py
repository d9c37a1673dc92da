"""Makes any stored thread a history that a model accepts.

Messages are cut into pieces of one role, and the pieces are gathered into steps. A step is what
was said in one go, followed by the results of the calls in it, wherever those were stored.
"""

import json
from collections.abc import Callable, Iterable, Iterator

import attrs

from .._core.ids import digest
from .._core.jsonable import jsonable
from .._messages.message import ChatMessage
from .._messages.parts import (
    FilePart,
    ImagePart,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    UnknownPart,
)
from ._reading import chat_messages

INTERRUPTED = "The tool call was interrupted and gave no result. It may or may not have run."

_ROLES = {"assistant": "assistant", "system": "system", "developer": "system", "tool": "tool"}


@attrs.define(eq=False)
class _Call:
    part: ToolCallPart
    step: "_Step"
    id: str
    """The id that the model sees, which no other call in the history has."""
    result: ChatMessage | None = None


@attrs.define(eq=False)
class _Step:
    number: int
    kept: bool
    said: list[ChatMessage] = attrs.field(factory=list)
    calls: list[_Call] = attrs.field(factory=list)
    results: list[ChatMessage] = attrs.field(factory=list)
    follows_calls: bool = False
    """Whether it came straight after a piece that made calls, before any result."""


def for_model(
    messages: Iterable[ChatMessage], *, keep: Callable[[ChatMessage], bool] | None = None
) -> list[ChatMessage]:
    """Return the messages as a history that obeys every provider's rules. Never save it.

    Each call has an id of its own and is followed by one `tool` message, which opens with its
    result, has `output_text` set, and reports an interruption if no result was stored. Results
    without a call, blank text and parts that only people or programs read are left out.

    Messages that `keep` accepts, such as a framework's own, come back as the same objects. Their
    results are moved, and their calls closed, only where another writer's message is in the way.
    """
    return shape(messages, keep=keep)


def shape(
    messages: Iterable[ChatMessage],
    *,
    keep: Callable[[ChatMessage], bool] | None = None,
    id_fits: Callable[[ToolCallPart], bool] = lambda call: True,
) -> list[ChatMessage]:
    """`for_model`, with new ids for the calls whose own a provider would refuse."""
    steps = _Steps(id_fits)
    for message in chat_messages(messages):
        if keep and keep(message):
            steps.add_kept(message)
        else:
            for piece in _pieces(message):
                steps.add(piece)
    return steps.history()


class _Steps:
    def __init__(self, id_fits: Callable[[ToolCallPart], bool]) -> None:
        self._id_fits = id_fits
        self._steps: list[_Step] = []
        self._waiting: dict[str, list[_Call]] = {}
        self._used_ids = {""}
        self._just_called = False
        # The last step after which another writer's message stands.
        self._last_break = -1

    def add(self, piece: ChatMessage) -> None:
        result = piece.content[0]
        if isinstance(result, ToolResultPart):
            if call := self._answered_by(result):
                result = attrs.evolve(
                    result,
                    call_id=call.id,
                    name=result.name or call.part.name,
                    output_text=_result_text(result),
                    is_error=result.is_error or result.error is not None,
                )
                call.result = attrs.evolve(piece, content=[result, *piece.content[1:]])
                call.step.results.append(call.result)
                self._last_break = len(self._steps) - 1
            self._just_called = False
            return
        step = _Step(len(self._steps), kept=False, follows_calls=self._just_called)
        parts = [self._open(p, step) if isinstance(p, ToolCallPart) else p for p in piece.content]
        step.said.append(attrs.evolve(piece, content=parts))
        self._steps.append(step)
        self._just_called, self._last_break = bool(step.calls), step.number

    def add_kept(self, message: ChatMessage) -> None:
        self._just_called = False
        if message.role == "user" or not self._steps or self._steps[-1].number <= self._last_break:
            self._steps.append(_Step(len(self._steps), kept=True))
        step = self._steps[-1]
        home = step.said
        for part in message.content:
            if isinstance(part, ToolCallPart):
                self._open(part, step)
            elif isinstance(part, ToolResultPart) and (call := self._answered_by(part)):
                call.result = message
                if call.step.number <= self._last_break:
                    home = call.step.results
        home.append(message)

    def _open(self, part: ToolCallPart, step: _Step) -> ToolCallPart:
        shown = part.id
        if not step.kept and (shown in self._used_ids or not self._id_fits(part)):
            shown = f"call_{digest(part.id, len(self._used_ids))}"
        self._used_ids.add(shown)
        step.calls.append(call := _Call(part, step, shown))
        # A result answers the latest message that used its id, and that message's calls in order.
        earlier = self._waiting.get(part.id, [])
        self._waiting[part.id] = [*(one for one in earlier if one.step is step), call]
        return part if shown == part.id else attrs.evolve(part, id=shown)

    def _answered_by(self, result: ToolResultPart) -> _Call | None:
        waiting = self._waiting.get(result.call_id)
        return waiting.pop(0) if waiting else None

    def history(self) -> list[ChatMessage]:
        history: list[ChatMessage] = []
        results: list[ChatMessage] = []
        for step, following in zip(self._steps, [*self._steps[1:], None], strict=False):
            unanswered = [call for call in step.calls if call.result is None]
            if results:
                # Parallel calls that were stored one to a message are one message again.
                parts = history[-1].content + step.said[0].content
                history[-1] = attrs.evolve(history[-1], content=parts)
            else:
                history += step.said
            results += step.results
            if following and following.follows_calls and following.calls and not unanswered:
                continue
            if not step.kept or step.results or (following and not following.kept):
                results += map(_interrupted, unanswered)
            history += results
            results = []
        return history


def _pieces(message: ChatMessage) -> Iterator[ChatMessage]:
    """Yield the message's parts in order, cut wherever the speaker changes."""
    own_role = _ROLES.get(message.role, "user")
    runs: list[tuple[str, list[Part]]] = []
    for part in filter(_is_for_models, message.content):
        role = "assistant" if isinstance(part, ToolCallPart | ReasoningPart) else own_role
        if isinstance(part, ToolResultPart):
            runs.append(("tool", [part]))
        elif runs and runs[-1][0] == role:
            runs[-1][1].append(part)
        elif role != "tool":
            runs.append((role, [part]))
    for number, (role, parts) in enumerate(runs):
        piece_id = f"{message.id}#{number}" if number else message.id
        yield attrs.evolve(message, id=piece_id, role=role, content=parts)


def _is_for_models(part: Part) -> bool:
    if isinstance(part, TextPart):
        return bool(part.text.strip())
    if isinstance(part, UnknownPart):
        return part.type in ("openai", "responses", "anthropic")
    return isinstance(part, ImagePart | FilePart | ReasoningPart | ToolCallPart | ToolResultPart)


def _result_text(result: ToolResultPart) -> str:
    if result.output is None:
        return result.output_text or (result.error.message if result.error else "")
    if isinstance(result.output, str):
        return result.output
    return json.dumps(jsonable(result.output, "output"), ensure_ascii=False)


def _interrupted(call: _Call) -> ChatMessage:
    result = ToolResultPart(
        call_id=call.id, name=call.part.name, output_text=INTERRUPTED, is_error=True
    )
    return ChatMessage(id=f"{call.id}#interrupted", role="tool", content=[result])
