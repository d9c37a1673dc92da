"""Standing guidance for a workspace's agents."""

from datetime import datetime
from typing import Any

import attrs

from ._core.converter import decode
from ._core.heads import HeadsProvider


@attrs.frozen(kw_only=True)
class PromptNote:
    """Text to put in a prompt, if it is `enabled`."""

    id: str
    key: str
    title: str
    content: str
    enabled: bool
    schema_version: int
    metadata: dict[str, Any]
    revision: int
    etag: str
    updated_at: datetime


class PromptNoteProvider(HeadsProvider):
    """Loads a workspace's prompt notes. More than `max_items` raises `PageLimitError`."""

    async def load(self) -> list[PromptNote]:
        """Return the current notes by key, disabled ones included. Nothing is cached."""
        heads = await self._heads("/v1/prompt-notes", "note")
        return [decode(raw, PromptNote, f"prompt note {raw.get('key')!r}") for raw in heads]
