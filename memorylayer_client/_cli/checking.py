"""`check`, which tests each part of a set-up up to the first that is wrong. It writes nothing."""

import contextlib
import os

from rich.text import Text

from .._errors import (
    APIError,
    AuthenticationError,
    MemoryLayerError,
    PageLimitError,
    PermissionDeniedError,
    RateLimitError,
    ServerError,
    TransportError,
    UnknownRouteError,
)
from .._resources.prompt_notes import PromptNoteProvider
from .target import CommandError, Target
from .terminal import Terminal, line

_PROXY_AUTHENTICATION = 407


async def check(target: Target, terminal: Terminal) -> None:
    def passed(part: str, finding: str) -> None:
        text = Text.assemble(("ok  ", "bold green"), f"{part:<10}", line(finding))
        terminal.out.print(text)

    caller, has_key = target.acting_for(None), bool(os.environ.get("MEMORYLAYER_API_KEY"))
    try:
        await caller.store().ping()
    except MemoryLayerError as error:
        raise CommandError(f"{_diagnosis(error, has_key)}: {error}") from None
    passed("server", f"{getattr(target.transport, 'base_url', 'it')} answers")
    passed("key", "MEMORYLAYER_API_KEY is accepted" if has_key else "none is set, or needed")
    passed("workspace", f"the threads of {target.workspace!r} can be listed")
    # Prompt notes came with 0.2. Any refusal but that of the route itself shows that it is there.
    with contextlib.suppress(PageLimitError, PermissionDeniedError):
        try:
            await PromptNoteProvider(target.transport, workspace=target.workspace).load()
        except UnknownRouteError:
            raise CommandError("the server is older than 0.2; upgrade it") from None
    passed("version", "0.2 or later")
    passed("identity", await _identity(caller))
    for user in [target.user] if target.user else target.grants:
        try:
            passed("grant", await _identity(target.acting_for(user)))
        except (AuthenticationError, PermissionDeniedError, TransportError) as error:
            raise CommandError(f"the grant for {user!r} does not work: {error}") from None


def _diagnosis(error: MemoryLayerError, has_key: bool) -> str:
    match error:
        case AuthenticationError() if has_key:
            return "the key in MEMORYLAYER_API_KEY is refused"
        case AuthenticationError():
            return "the server wants a key; set MEMORYLAYER_API_KEY"
        case PermissionDeniedError():
            return "this caller may not read the workspace; check --workspace and the key"
        case TransportError() if "[SSL" in str(error):
            return "TLS fails; check that the server speaks https, and that SSL_CERT_FILE trusts it"
        case TransportError():
            return "no server answers; check MEMORYLAYER_URL, and any proxy that is named here"
        case APIError(status=status) if status == _PROXY_AUTHENTICATION:
            return "the proxy wants credentials"
        case APIError(status=500):
            return "the server fails; if it has users, its front door must set X-Auth-Tenant-ID"
        case ServerError() | RateLimitError():
            return "the server, or a proxy in front of it, is down or overloaded"
    return "MEMORYLAYER_URL is not the root of a MemoryLayer server"


async def _identity(target: Target) -> str:
    if not await target.has_user():  # With a grant that the server ignores, it raises.
        return "the caller is no user, so it reads only the threads that have no owner"
    threads = (await target.store().list_threads(include_archived=True, page_size=1).page()).items
    if threads:
        return f"the server acts for {threads[0].user_id!r}"
    whom = "a user" if target.user is None else f"a user when asked to for {target.user!r}"
    return f"the server acts for {whom}; they have no thread here that would name them"
