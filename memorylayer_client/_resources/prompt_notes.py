"""Standing guidance for a workspace's agents."""

from datetime import datetime
from typing import Any

import attrs

from .._core.converter import decode
from .._core.heads import HeadsProvider


@attrs.frozen(kw_only=True)
class PromptNote:
    """Text to put in a prompt, if it is `enabled`."""

    id: str
    """The server's id, for an edit's `resource_id`."""
    key: str
    """Its author's name for it, unique in the workspace."""
    title: str
    """A heading for people."""
    content: str
    """The text, exactly as it was written."""
    enabled: bool
    """Whether it belongs in prompts now."""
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
    """Loads a workspace's prompt notes. More than `max_items` raises `PageLimitError`."""

    async def load(self) -> list[PromptNote]:
        """Return the current notes by key, disabled ones included. Nothing is cached."""
        heads = await self._heads("/v1/prompt-notes", "note")
        return [decode(raw, PromptNote, f"prompt note {raw.get('key')!r}") for raw in heads]
