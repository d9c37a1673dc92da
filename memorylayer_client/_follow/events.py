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
    """Short ASCII text. `follow(cursor=...)` goes on from just after this event."""


@attrs.frozen
class MessageAdded(_Resumable):
    """A message is in the thread. It belongs after those reported so far."""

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
    """The cursor does not tell what has changed. Drop every message: the window comes next."""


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


class Events(AsyncGenerator[E_co, None]):
    """A generator to its callers, but one that needs no closing and outlives a cancelled wait."""

    _closed = False

    @abstractmethod
    async def _next(self) -> E_co | None:
        """Return an event that is ready, or take one step toward the next."""

    @abstractmethod
    def _let_go(self) -> None: ...

    async def asend(self, _value: None, /) -> E_co:
        while not self._closed:
            if (event := await self._next()) is not None:
                return event
        self._let_go()
        raise StopAsyncIteration

    async def athrow(self, error: Any, /, *_: object) -> NoReturn:
        self._closed = True
        self._let_go()
        raise error
