"""The pipeline that every request goes through, and the base of every client."""

import copy
import enum
import re
from collections.abc import Callable, Coroutine, Mapping
from functools import lru_cache, partial
from typing import Any, Self, TypeVar

import attrs

from .._errors import NotFoundError
from .._transport.protocol import Authority, Request, Transport, plain_text
from .callers import Caller
from .identity import check_authority, note_sent
from .ids import check_workspace, path_segment
from .jsonable import dump, jsonable
from .quirks import is_missing_workspace
from .replies import interpret
from .retry import DEFAULT_RETRY, Retry, is_transient, retrying
from .workspaces import adds_to_workspace, create_if_missing

T = TypeVar("T")

# Gives a route's fixed text and the names of its placeholders, by turns.
_split_route = lru_cache(256)(re.compile(r"\{(\w+)\}").split)


class Unset(enum.Enum):
    """The default of an option for which None has a meaning of its own."""

    UNSET = enum.auto()
    """The option was not given."""

    def __repr__(self) -> str:
        return "UNSET"


@attrs.frozen(eq=False, repr=False)
class Api:
    """A transport, with the workspace, identity and retry policy to use on it."""

    transport: Transport
    workspace: str = attrs.field(converter=check_workspace)
    authority: Authority | None = attrs.field()
    retry: Retry = attrs.field()
    caller: Caller = attrs.Factory(lambda self: Caller(self.transport), takes_self=True)

    @authority.validator
    def _check_authority(self, _field: object, value: object) -> None:
        if value is not None and not isinstance(value, Authority):
            raise ValueError(f"authority must be an Authority, not {type(value).__name__}")

    @retry.validator
    def _check_retry(self, _field: object, value: object) -> None:
        if not isinstance(value, Retry):
            raise ValueError("retry must be a Retry; for no retries, pass Retry(attempts=1)")

    @property
    def user_id(self) -> str | None:
        """The user that the server will see, if this side knows it."""
        return self.authority.subject_id if self.authority else None

    def request(
        self,
        method: str,
        route: str,
        *ids: str,
        query: Mapping[str, object] | None = None,
        body: Mapping[str, Any] | bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Request:
        """Return a request for `route` with `ids` in its placeholders."""
        pieces = _split_route(route).copy()
        pieces[1::2] = map(path_segment, pieces[1::2], ids)
        # Even where the path has it: a grant's scope is checked against the query's workspace.
        pairs = [("workspace_id", self.workspace)]
        for name, value in (query or {}).items():
            if value is not None:
                text = str(value).lower() if type(value) is bool else plain_text(value)
                pairs.append((name, text if text.isascii() else jsonable(text, name)))
        headers = {"accept": "application/json", **(headers or {})}
        if body is not None:
            headers["content-type"] = "application/json"
            body = body if isinstance(body, bytes) else dump(jsonable(body, "body"))
        return Request(
            method,
            "".join(pieces),
            query=tuple(pairs),
            headers=headers,
            body=body or b"",
            authority=self.authority,
            route=route,
            workspace=self.workspace,
        )

    async def without_retries(self, request: Request, parse: Callable[[Any], T]) -> T:
        """Have the server run a request a single time, and return `parse` of the reply's JSON.

        A server that creates no workspaces by itself turns the first write away unrun. That write
        is sent again once the workspace is there.
        """
        if self.authority is not None:
            await check_authority(self)
        try:
            return await self._send(request, parse)
        except NotFoundError as error:
            if not (is_missing_workspace(error) and adds_to_workspace(request)):
                raise
        await create_if_missing(self)
        return await self._send(request, parse)

    async def _send(self, request: Request, parse: Callable[[Any], T]) -> T:
        try:
            return interpret(request, await self.transport.send(request), parse)
        finally:
            note_sent(self, request)

    def call(
        self,
        request: Request,
        parse: Callable[[Any], T],
        when: Callable[[BaseException], bool] = is_transient,
    ) -> Coroutine[Any, Any, T]:
        """Like `without_retries`, but retried. Only for requests that do no harm when repeated."""
        label = f"{request.method} {request.path}"
        return retrying(self.retry, label, partial(self.without_retries, request, parse), when)

    def with_one_attempt(self) -> "Api":
        """Return a copy whose calls are not retried."""
        return attrs.evolve(self, retry=attrs.evolve(self.retry, attempts=1))


class Client:
    """The base of all clients. It borrows a transport, and does no I/O until a call is awaited."""

    def __init__(
        self,
        transport: Transport,
        *,
        workspace: str,
        authority: Authority | None = None,
        retry: Retry = DEFAULT_RETRY,
    ) -> None:
        if not callable(getattr(transport, "send", None)):
            raise ValueError("transport must have a send method; pass HttpTransport(url)")
        self._api = Api(transport, workspace, authority, retry)

    def using(
        self, *, workspace: str | None = None, authority: Authority | Unset | None = Unset.UNSET
    ) -> Self:
        """Return a cheap copy for another workspace or user. `authority=None` drops the user."""
        clone = copy.copy(self)
        clone._api = attrs.evolve(
            self._api,
            workspace=self._api.workspace if workspace is None else workspace,
            authority=self._api.authority if isinstance(authority, Unset) else authority,
        )
        return clone

    def __repr__(self) -> str:
        return f"{type(self).__name__}(workspace={self._api.workspace!r})"
