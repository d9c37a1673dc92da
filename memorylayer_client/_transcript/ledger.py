"""What a Store knows that each thread holds, so that a save can send only what is new."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

import anyio
import attrs

from .._messages.message import ChatMessage
from .rows import OWNED_ID_PREFIX, Owner, Row
from .table import Listing

MAX_IDS = 250_000
_MAX_THREADS = 1024
_HOT_THREADS = 32


@attrs.define
class Diff:
    new: list[ChatMessage]
    changed: list[str] = attrs.Factory(list)
    needs_read: bool = False


class Ledger:
    """One thread's message ids, roughly in order. Change it only under `lock`."""

    def __init__(self) -> None:
        self.lock = anyio.Lock(fast_acquire=True)
        self.writes = 0  # Lets a load that overlapped a write see that its rows are out of date.
        self.forget()

    def forget(self) -> None:
        # A digest for what was written, and None for an unreadable row. Hashing what is read would
        # cost more than decoding it, so that is kept as the message, weakly once the thread cools.
        self.held: dict[str, str | ChatMessage | weakref.ref[ChatMessage] | None] = {}
        self.next_index: int | None = None
        self.complete = False
        self.settled: list[ChatMessage] = []  # A transcript known to be stored just as it is.
        self.uses_owned_ids = False
        self.owner: Owner | None = None

    def learn(self, found: Listing, rows: list[Row]) -> None:
        """Take in `rows`, the transcript of the whole thread or of its end."""
        if found.whole or not self._ends_within(rows):
            owner = self.owner
            self.forget()
            self.complete, self.owner = found.whole, owner
        self.add(rows)
        self.next_index = found.count

    def _ends_within(self, rows: list[Row]) -> bool:
        ids = {row.message_id for row in rows}
        for message_id in reversed(self.held):
            if message_id not in ids:
                break
            if message_id == rows[0].message_id:
                return True
        return False

    def add(self, rows: Iterable[Row]) -> None:
        held = self.held
        for row in rows:
            if row.message_id:
                held[row.message_id] = row.message
                if row.id.startswith(OWNED_ID_PREFIX):
                    self.uses_owned_ids = True

    def diff(self, transcript: list[ChatMessage]) -> Diff:
        """Compare a transcript with the thread, or raise `ValueError` if its ids are unusable."""
        # Comparing lists checks identity first, which keeps a turn cheap on a long thread.
        skip = len(self.settled) if transcript[: len(self.settled)] == self.settled else 0
        rest = distinct(transcript[skip:])
        diff = Diff([])
        anchored = skip > 0
        for message in rest:
            if message.id not in self.held:
                diff.new.append(message)
                # Only what follows a known message is sure to be new.
                diff.needs_read |= not (anchored or self.complete)
                continue
            anchored = True
            verdict = self.matches(message)
            diff.needs_read |= verdict is None or bool(diff.new)
            if verdict is False:
                diff.changed.append(message.id)
        if skip and diff.changed:
            distinct(transcript)
        return diff

    def matches(self, message: ChatMessage) -> bool | None:
        """Whether the held message has this role and content, or None if that is forgotten."""
        known = self.held[message.id]
        if isinstance(known, weakref.ref) and (known := known()) is None:
            return None
        if known is None or known is message:
            return True
        if isinstance(known, str):
            return known == message._digest
        if not _same(known, message):
            return False
        self.held[message.id] = message._digest
        return True

    def cool(self) -> None:
        self.settled = []
        for message_id, known in self.held.items():
            if isinstance(known, ChatMessage):
                self.held[message_id] = weakref.ref(known)


def _same(a: ChatMessage, b: ChatMessage) -> bool:
    return (a.role == b.role and a.content == b.content) or a._digest == b._digest


def distinct(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Return the messages without exact repeats, refusing ids that cannot tell them apart."""
    first: dict[str, ChatMessage] = {}
    for message in messages:
        if not isinstance(message, ChatMessage):
            kind = type(message).__name__
            raise ValueError(f"expected a ChatMessage, got {kind}; see ChatMessage.from_dict")
        if not isinstance(message.id, str) or not message.id.strip():
            raise ValueError(f"a message's id must be text and not blank, not {message.id!r}")
        earlier = first.setdefault(message.id, message)
        if earlier is not message and not _same(earlier, message):
            raise ValueError(f"two different messages have the id {message.id!r:.80}")
    return list(first.values())


class Ledgers:
    """The ledgers used last. One that is in use stays the same object, so its lock holds."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[Hashable, Ledger] = weakref.WeakValueDictionary()
        self._hot: OrderedDict[Hashable, Ledger] = OrderedDict()
        self._cold: OrderedDict[Hashable, tuple[Ledger, int]] = OrderedDict()
        self._cold_ids = 0

    def get(self, key: Hashable) -> Ledger:
        ledger = self._alive.get(key)
        if ledger is None:
            self._alive[key] = ledger = Ledger()
        return ledger

    def keep(self, key: Hashable, ledger: Ledger) -> None:
        """Mark a ledger as just used, and let go of the oldest."""
        self._cold_ids -= self._cold.pop(key, (ledger, 0))[1]
        self._hot[key] = ledger
        self._hot.move_to_end(key)
        if len(self._hot) > _HOT_THREADS:
            key, ledger = self._hot.popitem(last=False)
            ledger.cool()
            self._cold[key] = ledger, len(ledger.held)
            self._cold_ids += len(ledger.held)
        while self._cold_ids > MAX_IDS or len(self._cold) > _MAX_THREADS - _HOT_THREADS:
            self._cold_ids -= self._cold.popitem(last=False)[1][1]
