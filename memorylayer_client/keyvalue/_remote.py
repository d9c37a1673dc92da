"""A named memory on the server.

Each scope is a view in a companion workspace, and each key is one observation of that view, with
the entry in its metadata. An observation is read by a name that the caller chooses, has an ETag,
and keeps its metadata exactly. The server's other records do not serve: it alters memories and
copies session state into recall, a thread is private to one user, and behind Aether only a
workspace's managers may erase a data provider or an MCP server.
"""

import uuid
from datetime import UTC, datetime

import attrs

from .._core.api import Api, Client
from .._core.ids import digest
from .._core.retry import DEFAULT_RETRY, Retry
from .._core.revisions import Collection, Json, retry_on_conflict
from .._core.workspaces import companion
from .._errors import DecodeError, NotFoundError
from .._resources.views.routes import observations, views
from .._transport.protocol import Authority, Transport
from ._base import FORMAT, BaseMemory, Rewrite

_PAGE_SIZE = 100  # That many of the largest values fit in one reply.


class RemoteMemory(BaseMemory, Client):
    """A `KeyValueMemory` on the server, which all users of `workspace` share.

    The values are in the workspace `<workspace>.named-memory`, so a scoped grant must cover that
    too. `describe` gives its exact name. They appear in no recall, notes or views of `workspace`.

    A `get` takes one request and a `set` two, however many keys there are. `list`, `search` and
    `clear` read the whole scope, and `clear` deletes one key after another. The server keeps a
    key's earlier values in its history until the workspace is deleted.
    """

    _type = "memorylayer"

    def __init__(
        self,
        transport: Transport,
        *,
        workspace: str,
        name: str = "default",
        session_id: str | None = None,
        description: str = "",
        authority: Authority | None = None,
        retry: Retry = DEFAULT_RETRY,
    ) -> None:
        BaseMemory.__init__(self, name, session_id, description)
        Client.__init__(self, transport, workspace=workspace, authority=authority, retry=retry)

    @property
    def _companion(self) -> Api:
        return attrs.evolve(self._api, workspace=companion(self._api.workspace, "named-memory"))

    @property
    def _location(self) -> str:
        return self._companion.workspace

    @property
    def _view_id(self) -> str:
        return digest(self._name, self._session_id)

    @property
    def _records(self) -> Collection:
        return observations(self._companion, self._view_id)

    def _entry(self, record: Json) -> tuple[str, str | None]:
        entry = record.get("metadata") or {}
        if entry.get("format") != FORMAT or not {"key", "value"} <= entry.keys():
            raise DecodeError(
                f"record {record['id']} in workspace {self._location} has format "
                f"{entry.get('format')!r:.20}, which this version cannot read"
            )
        return entry["key"], entry["value"]

    async def _read(self, key: str) -> str | None:
        record = await self._records.find(digest(key))
        return self._entry(record)[1] if record else None

    async def _rewrite(self, key: str, rewrite: Rewrite) -> tuple[str | None, str | None]:
        async def attempt() -> tuple[str | None, str | None]:
            record = await self._records.find(digest(key))
            old = self._entry(record)[1] if record else None
            if (new := rewrite(old)) != old:
                try:
                    await self._put(key, new, record)
                except NotFoundError:
                    await self._create_scope()
                    await self._put(key, new, record)
            elif record:
                await self._records.confirm(digest(key), record)
            return old, new

        return await retry_on_conflict(self._api, f"writing to memory {self._name!r}", attempt)

    async def _put(self, key: str, value: str | None, record: Json | None) -> None:
        # Two racers who each add 1 send the same value, and neither must count as a replay.
        operation = uuid.uuid4().hex
        body = {
            "generation": operation,
            "sequence": 0,
            "observed_at": datetime.now(UTC),
            # A delete writes no value, since the server replays no write to a deleted record.
            "metadata": {"format": FORMAT, "key": key, "value": value},
        }
        etag = record["etag"] if record else None
        await self._records.change("PUT", digest(key), etag=etag, key=operation, body=body)

    async def _create_scope(self) -> None:
        scope = {"format": FORMAT, "name": self._name, "session_id": self._session_id}
        view = {"view_id": self._view_id, "kind": "overlay", "metadata": scope}
        await views(self._companion).create(view, key=self._view_id)

    async def _entries(self) -> dict[str, str]:
        try:
            records = await self._records.heads(None, _PAGE_SIZE)
        except NotFoundError:
            return {}
        return {key: value for key, value in map(self._entry, records) if value is not None}
