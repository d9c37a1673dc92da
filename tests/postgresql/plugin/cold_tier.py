"""The cold tier: copies of old memories, with which a short search result is filled up.

A test puts the copies in the workspace's `cold_copies` setting, as ids and texts.
"""

from memorylayer_server.models.memory import Memory
from memorylayer_server.services.memory import default


class WithColdTier(default.MemoryService):
    async def _recall_rag(self, workspace_id, input, *args, **options):
        result = await super()._recall_rag(workspace_id, input, *args, **options)
        workspace = await self.storage.get_workspace(workspace_id)
        copies = list(workspace.settings.get("cold_copies", {}).items())
        for memory_id, text in copies[: input.limit - len(result.memories)]:
            place = {"workspace_id": workspace_id, "tenant_id": workspace.tenant_id}
            fields = {"content": text, "content_hash": "", "type": "semantic"}
            scores = {"relevance_score": 0.9, "boosted_score": 0.9}
            result.memories.append(Memory(id=memory_id, **place, **fields, **scores))
            result.total_count += 1
        return result


class MemoryServicePlugin(default.DefaultMemoryServicePlugin):
    PROVIDER_NAME = "stand-in"

    def initialize(self, v, logger):
        service = super().initialize(v, logger)
        service.__class__ = WithColdTier
        return service
