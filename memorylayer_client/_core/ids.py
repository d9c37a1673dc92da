"""Checks on the ids that go into URLs, and the digest that derived ids are made from."""

import hashlib
import json
import re
from collections.abc import Iterable
from urllib.parse import quote

from .._transport.protocol import plain_text

_WORKSPACE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_MAX_ID_LENGTH = 2000
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
_USUAL_ID = re.compile(rf"(?!\.\.?\Z)[A-Za-z0-9_.:@-]{{1,{_MAX_ID_LENGTH}}}")
_NOT_IN_PATHS = r"[/\x00-\x1f\ud800-\udfff]"  # Slow to compile, and most ids never need it.


def check_workspace(workspace: str) -> str:
    # The server creates other ids on request, but then no URL can address some of them.
    if not isinstance(workspace, str) or not _WORKSPACE.fullmatch(workspace):
        raise ValueError(
            f"workspace {workspace!r:.140} must be 1 to 128 ASCII letters, digits, '_', '.' or "
            "'-', and not start with '.' or '-'"
        )
    return plain_text(workspace)


def is_addressable(value: object) -> bool:
    """Whether it can stand in a path without naming something else."""
    # URL libraries collapse dot segments, and the server splits on a slash even when encoded.
    return (
        isinstance(value, str)
        and value not in ("", ".", "..")
        and len(value) <= _MAX_ID_LENGTH
        and bool(_USUAL_ID.fullmatch(value) or not re.search(_NOT_IN_PATHS, value))
    )


def path_segment(name: str, value: str) -> str:
    if isinstance(value, str) and _USUAL_ID.fullmatch(value):
        return value
    if not is_addressable(value):
        raise ValueError(
            f"{name} {value!r:.80} must be 1 to {_MAX_ID_LENGTH} characters with no '/' or control "
            "character, and not '.' or '..'"
        )
    return quote(value, safe=":@")


def text_list(name: str, values: Iterable[str]) -> list[str]:
    """Return `values` as a list, refusing a bare string, which would be read letter by letter."""
    items = list(values)
    if isinstance(values, str) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"{name} must be a list of strings")
    return items


def digest(*parts: object) -> str:
    """Return 128 bits, in hex, that identify these JSON values. Stored ids depend on it."""
    return hashlib.sha256(_canonical(parts).encode()).hexdigest()[:32]
