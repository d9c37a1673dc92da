"""The placeholder, seal and blank text by which this package marks a memory. A stored format.

The server summarises a new memory once, and no request changes that summary. It also refuses for
good to delete a memory that seems to contradict another. So a memory is created with a
*placeholder* and gets its text afterwards, which leaves the text only where it can be overwritten.

A *seal* is a digest of the text that the writer meant. While it matches, the server has merged
nothing in. An erasure first overwrites the text with a *blank* one.
"""

from .._core.ids import digest
from .._core.revisions import Json

KEY_PREFIX = "remember/"
_SEAL = "memorylayer_client.text"


def is_remembered(raw: Json) -> bool:
    """Return whether `remember` made this memory, in any release."""
    return str(raw.get("logical_key")).startswith(KEY_PREFIX)


def placeholder(key: str | None) -> str:
    """Return the first text of the memory with this key. Other clients may see it as a summary."""
    return f"[omitted {digest(key)}]"


def has_placeholder(raw: Json) -> bool:
    """Return whether the memory is still waiting for its text."""
    return bool(raw["content"] == placeholder(raw.get("logical_key")))


def began_as_placeholder(raw: Json) -> bool:
    """Whether the server saw only the placeholder, and so has cut no pieces from the text."""
    return bool(raw.get("abstract") == placeholder(raw.get("logical_key")))


def blank(memory_id: str) -> str:
    """Return the text of a memory whose erasure has begun."""
    return f"[erased {memory_id}]"


def is_blanked(raw: Json) -> bool:
    return bool(raw["content"] == blank(raw["id"]))


def has_summary(raw: Json) -> bool:
    """Whether the server holds a summary of a real text."""
    harmless = {None, "", placeholder(raw["logical_key"]), blank(raw["id"])}
    return not {raw["abstract"], raw["overview"]} <= harmless


def sealed(head: Json, content: str) -> Json:
    """Return the changes that give a memory a text, together with its seal."""
    seal = {_SEAL: digest(content)}
    return {"content": content, "refinement_metadata": head["refinement_metadata"] | seal}


def is_sealed(raw: Json) -> bool:
    """Return whether the text matches its seal, so that the memory's history need not be read."""
    return bool((raw.get("refinement_metadata") or {}).get(_SEAL) == digest(raw["content"]))
