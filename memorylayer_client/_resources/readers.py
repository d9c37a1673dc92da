"""Whose private entries a read may show."""

import contextlib

from .._core.api import Api
from .._core.identity import calling_user
from .._errors import PermissionDeniedError


async def reading_user(api: Api) -> str | None:
    """Like `calling_user`, but None for one whom only a proxy knows and no thread can name."""
    with contextlib.suppress(PermissionDeniedError):
        return await calling_user(api)
    return None
