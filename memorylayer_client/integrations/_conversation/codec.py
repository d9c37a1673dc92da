"""A framework's items to messages and back. No I/O."""

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs

from ..._messages.message import ChatMessage
from ..._messages.parts import Part, ToolCallPart, ToolResultPart
from ..._messages.unfinished import is_draft
from ...formats import for_model
from . import native
from .hiding import Hiding

Item = TypeVar("Item")

# Frontends skip a system message that has no parts.
NOTHING_TO_SHOW: tuple[str, Sequence[Part]] = ("system", ())


@attrs.frozen
class StoredItem(Generic[Item]):
    """An item, and where it comes from."""

    item: Item
    message: ChatMessage | None
    """The stored message. The result that closes an interrupted call has none."""
    is_own: bool
    """Whether the framework wrote it. Otherwise `Codec.adopt` has made it."""


class Codec(abc.ABC, Generic[Item]):
    """How a framework's items lie in a thread. A subclass must have `name` and `show`."""

    name: str
    """The key in a message's `meta`. A stored format."""

    @abc.abstractmethod
    def show(self, item: Item) -> tuple[str, Sequence[Part]]:
        """Return the role and the parts that people see, or `NOTHING_TO_SHOW`."""

    def show_dumped(self, item: Item, value: Any) -> tuple[str, Sequence[Part]]:
        """Like `show`, for a codec that works from the item's JSON, which `value` already is."""
        return self.show(item)

    def to_json(self, item: Item) -> Any:
        """Return the item as any JSON value but null."""
        return item

    def from_json(self, value: Any) -> Item:
        """Return the item that `to_json` was given."""
        item: Item = value
        return item

    def adopt(self, piece: ChatMessage, paired: Sequence[ChatMessage]) -> Sequence[Item]:
        """Return the items for a piece of another writer's message, as `for_model` cuts them.

        A piece has one role, and a `tool` piece opens with its one result. `paired` has the other
        half of a tool exchange: for a result its call alone, and for calls their results.
        """
        return ()

    def without_last_item(self, message: ChatMessage) -> ChatMessage | None:
        """For `pop`: return what is left of another writer's message, or None for nothing."""
        return None

    def encode(
        self,
        item: Item,
        *,
        id: str | None = None,
        meta: Mapping[str, Any] | None = None,
        is_shown: bool = True,
    ) -> ChatMessage:
        """Return the message for an item, with a new id unless it is given one."""
        value = self.to_json(item)
        role, parts = self.show_dumped(item, value) if is_shown else NOTHING_TO_SHOW
        message = native.wrap(self.name, value, role, parts, id)
        return attrs.evolve(message, meta={**(meta or {}), **message.meta})

    def decode(self, message: ChatMessage) -> Item | None:
        """Return the message's item, or None if something else wrote or edited it."""
        value = self.json_in(message)
        return None if value is None else self.from_json(value)

    def json_in(self, message: ChatMessage) -> Any:
        """Return what `decode` would give to `from_json`, or None."""
        return native.unwrap(self.name, message)

    def read(
        self, messages: Iterable[ChatMessage], *, own_only: bool = False
    ) -> list[StoredItem[Item]]:
        """Return the items of these messages, as a history that a model accepts.

        The framework's own are as it left them, unless another writer's message stands between a
        call and its result. Drafts of streaming replies are left out.
        """
        tagged = [one for message in messages for one in self._tagged(message)]
        if own_only:
            return [one.meta["of"] for one in tagged if _is_own(one)]
        pieces, found = for_model(tagged, keep=_is_own), []
        for piece, paired in zip(pieces, _other_halves(pieces), strict=True):
            source = piece.meta.get("of")
            if _is_own(piece):
                found.append(piece.meta["of"])
            else:
                plain = attrs.evolve(piece, meta=source.meta if source else {})
                found += [StoredItem(item, source, False) for item in self.adopt(plain, paired)]
        return found

    def _tagged(self, message: ChatMessage) -> Iterator[ChatMessage]:
        """Yield what `for_model` is to shape. It keeps `meta`, which says where a piece is from."""
        hiding = Hiding.of(message, self.name)
        for standing_in in map(self.from_json, hiding.instead if hiding else ()):
            role, parts = self.show(standing_in)
            source = StoredItem(standing_in, message, True)
            yield attrs.evolve(message, role=role, content=parts, meta={"of": source})
        if not is_draft(message):
            item = self.decode(message)
            tag = message if item is None else StoredItem(item, message, True)
            yield attrs.evolve(message, meta={"of": tag})


def _is_own(tagged: ChatMessage) -> bool:
    return isinstance(tagged.meta.get("of"), StoredItem)


def _other_halves(pieces: list[ChatMessage]) -> list[list[ChatMessage]]:
    """Return, for each piece, the calls that its results answer or the results of its calls."""
    halves: list[list[ChatMessage]] = [[] for _ in pieces]
    calls: dict[str, tuple[int, ToolCallPart]] = {}
    for number, piece in enumerate(pieces):
        for part in piece.content:
            if isinstance(part, ToolCallPart):
                calls[part.id] = number, part
            elif isinstance(part, ToolResultPart) and part.call_id in calls:
                caller, call = calls[part.call_id]
                halves[number].append(ChatMessage.assistant(call))
                halves[caller].append(attrs.evolve(piece, meta={}))
    return halves
