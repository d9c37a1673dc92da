"""What a browser posts, as messages. None of it is trusted."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import attrs

from ..._core.ids import text_list
from ..._core.retry import logger
from ..._messages.message import ChatMessage
from ..._transcript.rows.revisions import revision_for
from .._reading import Json, chat_messages, read_each
from .layout import METADATA_KEY, Layout, Share, digest_of, read_layout, without_servers_keys
from .parts import OURS, check_part, is_tool
from .shares import divide
from .tools import ToolUse, answers, read_tool
from .turns import turns_of, uses_in

_EXPECTED = "a UIMessage that a browser may post"


def from_ui_messages(
    messages: Iterable[Any],
    *,
    after: Iterable[ChatMessage] | None = None,
    browser_tools: Iterable[str] = (),
) -> list[ChatMessage]:
    """Return `UIMessage`s, dicts or Pydantic models, as messages that keep their ids.

    With `after`, such as a loaded context, it returns only what the user adds to that, and the
    browser cannot speak for the model. That is the list's last message, any decisions on requests
    for approval, and any results of open calls to the tools that `browser_tools` names. A decision
    is a user's message with a `ControlPart`. An edited message raises `ValueError`: give it to
    `Store.reply` with `replacing`.

    Without `after` it returns the whole list, the assistant's messages included, for an app whose
    replies reach Python only through the browser. Save that with `update=True`, since the AI SDK
    goes on with a reply under one id. The list lacks what was not shown, so give a model a loaded
    context instead. Leave `metadata.memorylayer` on each message: a save then changes only what the
    browser has changed, and never a message of which the browser saw only a part.

    A system message raises `ValueError`, as do a call or reasoning in a user's message, and a file
    whose address has a scheme other than `data`, `http` or `https`. A browser's own metadata is
    kept under `meta["ui_metadata"]`, so it can set no other key.
    """
    tools = text_list("browser_tools", browser_tools)
    if after is not None:
        return _additions(messages, chat_messages(after), tools)
    seen: set[str] = set()
    follows: dict[str, str] = {}

    def read(data: Json) -> Iterator[ChatMessage]:
        for share, message in _read(_checked(data)):
            if message.id in seen:
                raise ValueError(f"an earlier message has its id, {message.id!r:.80}")
            seen.add(message.id)
            if share and share.after is not None:
                follows[message.id] = share.after
            yield message

    return _in_stored_order(read_each(messages, _EXPECTED, read), follows)


class _Posted(NamedTuple):
    role: str
    parts: list[Json]
    metadata: Any
    shares: list[Share]


def _checked(data: Json) -> _Posted:
    name, role, metadata = data["id"], data["role"], data.get("metadata")
    if not name:
        raise ValueError("its id is empty; give the AI SDK's stream a generateMessageId")
    if role not in ("user", "assistant"):
        raise ValueError(f"its role is {role!r:.40}; add system messages on the server")
    if not isinstance(parts := data["parts"], list):
        raise ValueError("its parts must be a list")
    if role == "user" and not parts:
        raise ValueError("a user's message needs a part")
    layout = Layout([Share(name)])
    if isinstance(metadata, dict):
        if OURS in metadata:
            layout = read_layout(metadata[OURS])
        metadata = _browsers_own(metadata, layout)
    was_shown = any(share.digest for share in layout.shares)
    for part in parts:
        check_part(part, role, was_shown=was_shown)
    shares = [attrs.evolve(first, id=name) for first in layout.shares[:1]] + layout.shares[1:]
    return _Posted(role, parts, metadata, shares)


def _browsers_own(metadata: Json, layout: Layout) -> Any:
    own = without_servers_keys(metadata, layout.meta)
    is_wrapped = own.keys() == {METADATA_KEY} and not isinstance(own[METADATA_KEY], dict)
    return own[METADATA_KEY] if is_wrapped else own or None


def _read(posted: _Posted) -> Iterator[tuple[Share | None, ChatMessage]]:
    pieces = divide(*posted)
    for share, (message, _) in zip(posted.shares, pieces, strict=True):
        if share.is_draft:
            continue  # Without its marks, a model or a save would take it for a finished reply.
        revision = share.revision
        if share.digest and share.digest == digest_of(message):
            revision = revision_for(message, revision)
        elif share.is_partial:
            raise ValueError(
                f"it changes message {share.id!r:.80}, of which the browser has only a part; "
                "pass after= to take only what the user adds"
            )
        yield share, attrs.evolve(message, revision=revision)
    yield from ((None, answer) for piece in pieces for answer in piece.answers)


def _in_stored_order(messages: list[ChatMessage], follows: dict[str, str]) -> list[ChatMessage]:
    """Put each result that was stored after its turn back behind the message that it followed."""
    places = {message.id: number for number, message in enumerate(messages)}
    next_after = {after: name for name, after in follows.items() if after in places}
    moved, order = set(next_after.values()), []
    for name in (name for name in places if name not in moved):
        order.append(name)
        while order[-1] in next_after:
            order.append(next_after.pop(order[-1]))
    return [messages[places[name]] for name in [*order, *next_after.values()]]


def _additions(
    messages: Iterable[Any], stored: list[ChatMessage], browser_tools: list[str]
) -> list[ChatMessage]:
    known = {message.id: message for message in stored}
    posted_uses: dict[str, ToolUse] = {}  # Of calls with one id, the latest.
    said: list[ChatMessage] = []

    def read(data: Json) -> list[ChatMessage]:
        posted = _checked(data)
        uses = [read_tool(part) for part in posted.parts if is_tool(part)]
        posted_uses.update((use.call["id"], use) for use in uses)
        # Only the last message is taken. An earlier one that the thread lacks may be a deleted one.
        said.clear()
        if posted.role == "user":
            said.extend(message for _, message in _read(posted) if message.role == "user")
        return []

    read_each(messages, _EXPECTED, read)
    for message in said:
        is_edited = message.id in known and message.text != known[message.id].text
        if is_edited and not message.revision:
            raise ValueError(
                f"the browser has edited message {message.id!r:.80}; first store that "
                "with replace_messages"
            )
    new = [message for message in said if message.id not in known]
    return [*_answers(posted_uses, stored, browser_tools), *new]


def _answers(
    posted_uses: dict[str, ToolUse], stored: list[ChatMessage], browser_tools: list[str]
) -> Iterator[ChatMessage]:
    members = [member for turn in turns_of(stored) for member in turn.members]
    calls = {use.call["id"]: (use, member) for member in members for use in uses_in(member)}
    for call_id, (use, member) in calls.items():
        posted = posted_uses.get(call_id)
        if posted and _request_id(posted) == _request_id(use):
            for answer in answers(posted, use.awaits, member.message.id):
                if answer.role != "tool" or use.call["name"] in browser_tools:
                    yield answer
                else:
                    text = "a browser's result of %.80r is ignored: it is not in browser_tools"
                    logger.warning(text, use.call["name"])


def _request_id(use: ToolUse) -> object:
    return use.approval and use.approval["id"]
