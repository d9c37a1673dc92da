"""What a follower reports."""

from abc import abstractmethod
from collections.abc import AsyncGenerator
from typing import Any, NoReturn, TypeVar

import attrs

from .._messages.message import ChatMessage
from .._threads.records import Thread

E_co = TypeVar("E_co", covariant=True)


@attrs.frozen
class _Resumable:
    cursor: str = attrs.field(default="", kw_only=True, eq=False, repr=False)
    """Where `follow(cursor=...)` can resume, in any process, just after this event.

    It is 124 URL-safe characters of times, positions and hashes. It holds no text and grants no
    access. A message that was rewritten unchanged since may come again as a `MessageUpdated`.
    """


@attrs.frozen
class MessageAdded(_Resumable):
    """A message is in the thread. It belongs after those reported so far.

    If a save puts a missing message before others, those are removed and added again.
    """

    message: ChatMessage
    """The message as it is now."""


@attrs.frozen
class MessageUpdated(MessageAdded):
    """A message that was reported earlier has changed, and keeps its place.

    It is a kind of `MessageAdded`, so test for it first.
    """


@attrs.frozen
class MessageRemoved(_Resumable):
    """A message that was reported earlier has left the thread, or its place in it."""

    message_id: str
    """The id of the message to take out."""


@attrs.frozen
class FollowReset(_Resumable):
    """The cursor does not tell what has changed. Drop every message: the window comes next.

    It comes only as the first event, and only if you passed a cursor. The usual causes are a clear,
    a delete, a first message that is over 20,000 rows back, and a cursor of another thread or user.
    """


@attrs.frozen
class ThreadUpdated:
    """A thread is in the list, and is new to this follower or has changed."""

    thread: Thread
    """The thread's record as it is now."""


@attrs.frozen
class ThreadRemoved:
    """A thread that was reported earlier has been deleted or archived, or has expired."""

    thread_id: str
    """The id of the thread to take out."""


class EventStream(AsyncGenerator[E_co, None]):
    """The base of the iterators that followers are.

    It has the interface of an async generator. A real one would be finished by a cancelled wait,
    such as a timeout around `anext`, and would need closing.
    """

    _closed = False

    @abstractmethod
    async def _next(self) -> E_co | None:
        """Return an event that is ready, or take one step toward the next."""

    @abstractmethod
    def _release(self) -> None:
        """Drop all that is held, since the stream has been closed."""

    async def asend(self, _value: None, /) -> E_co:
        while not self._closed:
            if (event := await self._next()) is not None:
                return event
        self._release()
        raise StopAsyncIteration

    async def athrow(self, error: Any, /, *_: object) -> NoReturn:
        self._closed = True
        self._release()
        raise error
