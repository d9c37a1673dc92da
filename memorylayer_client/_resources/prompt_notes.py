"""Standing guidance for a workspace's agents."""

from datetime import datetime
from typing import Any

import attrs

from .._core.converter import decode
from .._core.heads import HeadsProvider


@attrs.frozen(kw_only=True)
class PromptNote:
    """Text to put in a prompt, if it is `enabled`.

    The Go package's harness fails on an enabled note that is blank, is over 16 KiB or has a schema
    version other than 1. It also fails on more than 128 enabled notes, or 64 KiB of them in all.
    """

    id: str
    """The server's id, for an edit's `resource_id`."""
    key: str
    """Its author's name for it, unique in the workspace."""
    title: str
    """A heading for people."""
    content: str
    """The text, exactly as it was written."""
    enabled: bool
    """Whether it belongs in prompts."""
    schema_version: int
    """The version of its form. Go's harness uses only 1."""
    metadata: dict[str, Any]
    """Whatever its author attached."""
    revision: int
    """How many times it has been written."""
    etag: str
    """Names this version, for an edit's `expected_etag`."""
    updated_at: datetime
    """When it last changed."""


class PromptNoteProvider(HeadsProvider):
    """Loads a workspace's prompt notes.

    A load raises `PageLimitError` if there are more than `max_items`, disabled ones included.
    """

    async def load(self) -> list[PromptNote]:
        """Return the notes, sorted by key, disabled ones included. Nothing is cached."""
        heads = await self._heads("/v1/prompt-notes", "note")
        return [decode(raw, PromptNote, f"prompt note {raw.get('key')!r}") for raw in heads]
