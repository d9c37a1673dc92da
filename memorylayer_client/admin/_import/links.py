"""Where a message points to another thread, whose id an import may have to change."""

from collections.abc import Mapping

import attrs

from ..._messages.message import ChatMessage
from ..._messages.parts import SubagentPart


def links_of(message: ChatMessage) -> list[str]:
    children = [part.thread_id for part in message.content if isinstance(part, SubagentPart)]
    parent = message.ref and message.ref.parent_thread_id
    return [*children, parent] if parent else children


def relinked(message: ChatMessage, new_ids: Mapping[str, str]) -> ChatMessage:
    if not new_ids:
        return message
    content = [
        attrs.evolve(part, thread_id=new_ids[part.thread_id])
        if isinstance(part, SubagentPart) and part.thread_id in new_ids
        else part
        for part in message.content
    ]
    ref = message.ref
    if ref and ref.parent_thread_id and ref.parent_thread_id in new_ids:
        ref = attrs.evolve(ref, parent_thread_id=new_ids[ref.parent_thread_id])
    return attrs.evolve(message, content=content, ref=ref)
