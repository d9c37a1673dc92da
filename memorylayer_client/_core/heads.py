"""The base of the clients that load every live resource of one kind."""

from .._transport.protocol import Authority, Transport
from .api import Client
from .paging import check_count
from .retry import DEFAULT_RETRY, Retry
from .revisions import Collection, Json


class HeadsProvider(Client):
    def __init__(
        self,
        transport: Transport,
        *,
        workspace: str,
        authority: Authority | None = None,
        retry: Retry = DEFAULT_RETRY,
        max_items: int = 500,
    ) -> None:
        super().__init__(transport, workspace=workspace, authority=authority, retry=retry)
        self._max_items = check_count("max_items", max_items)

    async def _heads(self, route: str, envelope: str) -> list[Json]:
        heads = await Collection(self._api, route, envelope).heads(self._max_items)
        return sorted(heads, key=lambda raw: str(raw.get("key")))
