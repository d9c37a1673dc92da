"""`threads`, `show` and `tail`."""

import contextlib
import sys

from .._errors import UnreadableMessageError
from .._follow.events import MessageAdded, MessageUpdated
from .._messages.message import ChatMessage
from .._threads.records import Thread
from ..admin._reading import describe_unreadable, messages_of
from .rendering import print_message, thread_heading, thread_table
from .target import CommandError, Target
from .terminal import Terminal, line


def _missing(target: Target, thread_id: str) -> str:
    advice = "; if it belongs to a user, pass --user" * (target.user is None)
    return f"workspace {target.workspace!r} has no thread {thread_id!r}{advice}"


def _as_json(thread: Thread) -> dict[str, object]:
    plain = "id", "user_id", "parent_id", "title", "metadata", "archived"
    times = {name: getattr(thread, name) for name in ("created_at", "updated_at", "expires_at")}
    return {name: getattr(thread, name) for name in plain} | {
        name: time and time.isoformat() for name, time in times.items()
    }


async def threads(
    target: Target, terminal: Terminal, *, parent: str | None, archived: bool, as_json: bool
) -> None:
    store = target.store()
    pager = store.list_threads(
        parent_id=parent,
        include_archived=archived,
        all_users=not await target.has_user(),
        max_items=None,
    )
    found = await pager.collect()
    if not found and parent is not None and await store.get_thread(parent) is None:
        raise CommandError(_missing(target, parent))
    if as_json:
        for thread in found:
            terminal.write_json(_as_json(thread))
    elif found:
        for text in thread_table(found):
            terminal.out.print(text)
    else:
        place = f"in workspace {target.workspace!r}" if parent is None else f"under {parent!r}"
        terminal.say(f"no threads to list {place}")


async def show(
    target: Target, terminal: Terminal, *, thread_id: str, last: int | None, as_json: bool
) -> None:
    store = target.store(window=last)
    thread = await store.get_thread(thread_id)
    if thread is None:
        raise CommandError(_missing(target, thread_id))
    if not as_json:
        children = store.list_threads(parent_id=thread_id, include_archived=True)
        for text in thread_heading(thread, await children.collect()):
            terminal.out.print(text)

    def display(message: ChatMessage) -> None:
        if as_json:
            terminal.write_json(message.to_dict())
        else:
            print_message(terminal.out, message)

    if last is None:
        async for message in messages_of(store, thread_id, terminal.warn):
            display(message)
        return
    try:
        newest = await store.load_history(thread_id)
    except UnreadableMessageError as error:
        terminal.warn(describe_unreadable(error))
        newest = await store.load_history(thread_id, skip_unreadable=True)
    for message in newest:
        display(message)


async def tail(
    target: Target, terminal: Terminal, *, thread_id: str, last: int, as_json: bool
) -> None:
    store = target.store(window=last)
    # A follower waits out a wrong address, where a person wants to be told.
    if await store.get_thread(thread_id) is None:
        terminal.say(f"{_missing(target, thread_id)}. Waiting for it")
    async with contextlib.aclosing(store.follow(thread_id, skip_unreadable=True)) as events:
        async for event in events:
            is_update = isinstance(event, MessageUpdated)
            if isinstance(event, MessageAdded) and as_json:
                name = "updated" if is_update else "added"
                terminal.write_json({"event": name, "message": event.message.to_dict()})
            elif isinstance(event, MessageAdded):
                print_message(terminal.out, event.message, "updated" * is_update)
            elif as_json:
                terminal.write_json({"event": "removed", "message_id": event.message_id})
            else:
                terminal.out.line()
                terminal.out.print(line(f"removed  {event.message_id}", "red"))
            sys.stdout.flush()
