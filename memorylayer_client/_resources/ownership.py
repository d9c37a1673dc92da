"""Which user's own skills, memories and records a call may see or change.

The server shows all of these to every caller, so each client here compares owners itself.
"""

import contextlib

from .._core.api import Api
from .._core.identity import calling_user
from .._errors import PermissionDeniedError
from .._memory.requests import stored_user


async def reading_user(api: Api) -> str | None:
    """Return the user whose own entries a read includes, or None for the shared ones alone.

    A user whom only a proxy knows is identified by a thread of theirs. One who has no thread, and
    may not create one, gets None.
    """
    with contextlib.suppress(PermissionDeniedError):
        return await calling_user(api)
    return None


async def writing_user(api: Api) -> str | None:
    """Return the user who owns what the caller creates, or None if that is shared."""
    return stored_user(await calling_user(api))
