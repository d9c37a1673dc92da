"""How the PostgreSQL edition treats memories. This runs in the server's process."""

import asyncio

from memorylayer_server.models.versioned_resource import VersionedResourcePreconditionFailedError

from tests.postgresql.plugin.settings import setting

EVERY_ROW = 10**9


class Memories:
    """Overrides methods of the server's SQLite backend, where the memories stay."""

    async def search_memories(
        self, workspace_id, query_embedding, limit=10, offset=0, *, user_id=None, **filters
    ):
        for name in ("created_after", "created_before"):
            if (text := filters.get(name)) is not None:
                await self.pool.fetchval("SELECT now() >= $1::varchar", text)  # It refuses.
        filters["include_archived"] = True
        found = await super().search_memories(workspace_id, query_embedding, EVERY_ROW, **filters)
        visible = [hit for hit in found if user_id is None or hit[0].user_id in (user_id, None)]
        return visible[offset : offset + limit]

    async def update_memory(self, workspace_id, memory_id, **updates):
        if "content" in updates:
            updates.pop("metadata", None)
            updates.pop("importance", None)
        return await super().update_memory(workspace_id, memory_id, **updates)

    async def delete_memory(self, workspace_id, memory_id, hard=False):
        if hard:
            await self._connection.execute(
                "DELETE FROM memory_associations WHERE ? IN (source_id, target_id)", (memory_id,)
            )
        return await super().delete_memory(workspace_id, memory_id, hard)

    async def mutate_memory(self, mutation):
        await _take_lock(self.get_memory_operation, mutation, mutation.memory)
        return await super().mutate_memory(mutation)

    async def mutate_skill(self, mutation):
        await _take_lock(self.get_skill_operation, mutation, mutation.skill)
        return await super().mutate_skill(mutation)


async def _take_lock(find_operation, mutation, resource):
    """A change that waited for its own twin finds the ETag changed, and looks for no replay."""
    if mutation.action != "create":
        await asyncio.sleep(setting("delay"))
        operation = mutation.operation_id, mutation.request_hash
        if await find_operation(resource.tenant_id, resource.workspace_id, *operation):
            raise VersionedResourcePreconditionFailedError("ETag does not match current revision")
