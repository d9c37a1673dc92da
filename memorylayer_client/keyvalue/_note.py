"""The running note that an agent keeps for one session."""

from collections.abc import Callable

from ._protocol import KeyValueMemory

_KEY = "session-note.md"
_TEMPLATE = """\
# Session note

## Goal

## Progress

## Decisions

## Next steps
"""


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"a session note must be text, not {type(value).__name__}")
    return value


class SessionNote:
    """A Markdown note, under the key `session-note.md` in the session's scope of `memory`."""

    def __init__(self, memory: KeyValueMemory, session_id: str) -> None:
        if session_id is None:
            raise ValueError("a session note needs a session_id")
        self._memory = memory.for_session(session_id)

    async def open(self, template: str | None = None) -> str:
        """Return the note, which starts as `template`, or a default one, if it does not exist."""
        text = _TEMPLATE if template is None else _text(template)
        while (note := await self.read()) is None:
            if await self._memory.create(_KEY, text):
                return text
        return note

    async def read(self) -> str | None:
        """Return the note, or None if it has not been opened."""
        absent = object()
        note = await self._memory.get(_KEY, absent)
        return None if note is absent else _text(note)

    async def update(self, function: Callable[[str], str]) -> str:
        """Store and return `function` of the note, or of the default template if there is none.

        If another writer gets in between, the function is called again with the newer text.
        """
        return _text(await self._memory.update(_KEY, lambda old: _text(function(old)), _TEMPLATE))
