"""Makes any stored thread a history that a model accepts.

Messages are cut into pieces of one role, and the pieces are gathered into steps. A step is what
was said in one go, followed by the results of the calls in it, wherever those were stored.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator

import attrs

from .._core.ids import digest
from .._core.jsonable import jsonable
from .._messages.message import ChatMessage
from .._messages.parts import (
    ApprovalRequestPart,
    ControlPart,
    FilePart,
    ImagePart,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    UnknownPart,
)
from .._messages.unfinished import is_draft
from ._pairing import INTERRUPTED, Pairing, denial, reason_in
from ._parts import is_interim
from ._reading import chat_messages

_EXPIRED = "The tool call did not run, because nobody approved it in time."
_ROLES = {"assistant": "assistant", "system": "system", "developer": "system", "tool": "tool"}


@attrs.define(eq=False)
class _Call:
    part: ToolCallPart
    step: "_Step"
    id: str
    """The id that the model sees, which no other call in the history has."""
    can_wait: bool = False
    """Whether the provider lets the conversation go on, and takes its results where they come."""
    is_answered: bool = False
    closing: str = INTERRUPTED
    """What the model is told if it has no result."""


@attrs.define(eq=False)
class _Step:
    number: int
    kept: bool
    said: list[ChatMessage] = attrs.field(factory=list)
    calls: list[_Call] = attrs.field(factory=list)
    results: dict[_Call, ChatMessage] = attrs.field(factory=dict)
    follows_calls: bool = False
    """Whether it came straight after a piece that made calls, before any result."""


def for_model(
    messages: Iterable[ChatMessage], *, keep: Callable[[ChatMessage], bool] | None = None
) -> list[ChatMessage]:
    """Return the messages as a history that every provider accepts, for a model and not for a save.

    Each call has an id of its own and is followed by one `tool` message, which opens with its
    result, has `output_text` set, and reports an interruption or a denial if no result was stored.
    Drafts, results without a call and parts that only people or programs read are left out. Blank
    text joins the text beside it. A role that the spec does not list becomes `user`, except that
    `developer` becomes `system`.

    A request for approval belongs to the call that its `extra["call_id"]` or its `id` names, or
    else to the latest call with its `tool` and `args`. The first decision on it counts.

    Messages that `keep` accepts, such as a framework's own, come back as the same objects. Their
    results are moved, and their calls closed, only where another writer's message is in the way.
    """
    return shape(messages, keep=keep)


def shape(
    messages: Iterable[ChatMessage],
    *,
    keep: Callable[[ChatMessage], bool] | None = None,
    id_fits: Callable[[ToolCallPart], bool] = lambda call: True,
    can_wait: Callable[[Part], bool] = lambda part: False,
) -> list[ChatMessage]:
    """`for_model`, with new ids for the calls whose own a provider would refuse.

    From the call or result that `can_wait` accepts on, that call is not closed, and its results
    stay where they are.
    """
    finished = [message for message in chat_messages(messages) if not is_draft(message)]
    steps = _Steps(id_fits, can_wait)
    for number, message in enumerate(finished):
        if keep and keep(message):
            steps.add_kept(message, number)
        else:
            for piece in _pieces(message):
                steps.add(piece, number)
        steps.note_approvals(message)
    return steps.history()


@attrs.define
class _Steps:
    _id_fits: Callable[[ToolCallPart], bool]
    _can_wait: Callable[[Part], bool]
    _steps: list[_Step] = attrs.field(factory=list)
    _pairing: Pairing[_Call] = attrs.field(factory=Pairing)
    _used_ids: set[str] = attrs.field(factory=lambda: {""})
    _just_called: bool = False
    _last_break: int = -1
    """The last step after which another writer's message stands."""

    def add(self, piece: ChatMessage, number: int) -> None:
        """Add a piece of the message with that number."""
        if isinstance(result := piece.content[0], ToolResultPart):
            self._just_called = False
            if call := self._answered_by(result):
                self._add_result(piece, result, call)
            return
        step = self._new_step()
        parts = [
            self._open(part, step, number) if isinstance(part, ToolCallPart) else part
            for part in piece.content
        ]
        step.said.append(attrs.evolve(piece, content=parts))
        self._just_called, self._last_break = bool(step.calls), step.number

    def _add_result(self, piece: ChatMessage, result: ToolResultPart, call: _Call) -> None:
        result = attrs.evolve(
            result,
            call_id=call.id,
            name=result.name or call.part.name,
            output_text=_result_text(result),
            is_error=result.is_error or result.error is not None,
        )
        piece = attrs.evolve(piece, content=[result, *piece.content[1:]])
        if call.can_wait and (call.is_answered or call.step is not self._steps[-1]):
            self._new_step().said.append(piece)
        else:
            call.step.results[call] = piece  # It replaces any interim result.
        call.is_answered, call.can_wait = True, call.can_wait or self._can_wait(result)
        self._last_break = len(self._steps) - 1

    def add_kept(self, message: ChatMessage, number: int) -> None:
        self._just_called = False
        if message.role == "user" or not self._steps or self._steps[-1].number <= self._last_break:
            self._new_step(kept=True)
        step, overtaken = self._steps[-1], None
        for part in message.content:
            if isinstance(part, ToolCallPart):
                self._open(part, step, number)
            elif isinstance(part, ToolResultPart) and (call := self._answered_by(part)):
                call.is_answered = True
                if call.step.number <= self._last_break:
                    overtaken = call
        if overtaken:
            overtaken.step.results[overtaken] = message
        else:
            step.said.append(message)

    def _new_step(self, *, kept: bool = False) -> _Step:
        self._steps.append(_Step(len(self._steps), kept, follows_calls=self._just_called))
        return self._steps[-1]

    def _open(self, part: ToolCallPart, step: _Step, number: int) -> ToolCallPart:
        shown = part.id
        if not step.kept and (shown in self._used_ids or not self._id_fits(part)):
            shown = f"call_{digest(part.id, len(self._used_ids))}"
        self._used_ids.add(shown)
        step.calls.append(call := _Call(part, step, shown, self._can_wait(part)))
        self._pairing.add_call(part, number, call)
        return part if shown == part.id else attrs.evolve(part, id=shown)

    def _answered_by(self, result: ToolResultPart) -> _Call | None:
        return self._pairing.call_answered_by(result.call_id, is_interim=is_interim(result))

    def note_approvals(self, message: ChatMessage) -> None:
        """A call that was denied, or whose request has expired, is closed with those words."""
        pairing = self._pairing
        for part in message.content:
            if isinstance(part, ApprovalRequestPart) and (call := pairing.call_asked_about(part)):
                pairing.add_request(part, call)
                closings = {"denied": denial(part.reason), "expired": _EXPIRED}
                call.closing = closings.get(part.status, INTERRUPTED)
            elif isinstance(part, ControlPart) and (call := pairing.call_decided_by(part)):
                call.closing = denial(reason_in(part)) if part.kind == "deny" else INTERRUPTED

    def history(self) -> list[ChatMessage]:
        history: list[ChatMessage] = []
        said: list[ChatMessage] = []
        results: list[ChatMessage] = []
        for step, following in zip(self._steps, [*self._steps[1:], None], strict=False):
            unanswered = [call for call in step.calls if not (call.is_answered or call.can_wait)]
            said += step.said
            results += step.results.values()
            if following and following.follows_calls and following.calls and not unanswered:
                continue
            if not step.kept or step.results or (following and not following.kept):
                results += map(_closed, unanswered)
            if not step.kept and len(said) > 1:
                # Parallel calls that were stored one to a message are one message again.
                said = [attrs.evolve(said[0], content=[p for one in said for p in one.content])]
            history += said + results
            said, results = [], []
        return history


def _pieces(message: ChatMessage) -> Iterator[ChatMessage]:
    """Yield the message's parts in order, cut wherever the speaker changes."""
    own_role = _ROLES.get(message.role, "user")
    runs: list[tuple[str, list[Part]]] = []
    for part in _without_blanks(filter(_is_for_models, message.content)):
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


def _without_blanks(parts: Iterable[Part]) -> Iterator[Part]:
    """Providers refuse a blank block, but it may be all that parts two words."""
    for are_texts, run in itertools.groupby(parts, lambda part: isinstance(part, TextPart)):
        if are_texts:
            yield from _with_blanks_joined([part for part in run if isinstance(part, TextPart)])
        else:
            yield from run


def _with_blanks_joined(texts: list[TextPart]) -> Iterator[TextPart]:
    filled = [at for at, part in enumerate(texts) if part.text.strip()]
    for at, end in itertools.pairwise([*filled, len(texts)]):
        # Annotations count characters from the start, so nothing is put before those.
        start = 0 if at == filled[0] and not texts[at].annotations else at
        text = "".join(part.text for part in texts[start:end])
        yield texts[at] if end - start == 1 else attrs.evolve(texts[at], text=text)


def _is_for_models(part: Part) -> bool:
    if isinstance(part, UnknownPart):
        return part.type in ("openai", "responses", "anthropic")
    return isinstance(
        part, TextPart | ImagePart | FilePart | ReasoningPart | ToolCallPart | ToolResultPart
    )


def _result_text(result: ToolResultPart) -> str:
    if result.output is None:
        if result.output_text or not (error := result.error):
            return result.output_text or ""
        return denial(error.message) if error.type == "denied" else error.message
    if isinstance(result.output, str):
        return result.output
    return json.dumps(jsonable(result.output, "output"), ensure_ascii=False)


def _closed(call: _Call) -> ChatMessage:
    result = ToolResultPart(
        call_id=call.id, name=call.part.name, output_text=call.closing, is_error=True
    )
    return ChatMessage(id=f"{call.id}#interrupted", role="tool", content=[result])
