"""Workspaces: none is seeded, creating one again overwrites it, and none can be deleted."""

from memorylayer_server.models.workspace import Workspace

from tests.postgresql.plugin.settings import now
from tests.postgresql.plugin.statements import equalities, insert

COLUMNS = ("id", "tenant_id", "name", "settings", "tags", "created_at", "updated_at")


class Workspaces:
    async def create_workspace(self, workspace):
        row = await self.pool.fetchrow(
            f"""{insert("workspaces", COLUMNS)}
            ON CONFLICT (id) DO UPDATE SET name = $3, settings = $4, tags = $5, updated_at = $7
            RETURNING *""",
            *(getattr(workspace, column) for column in COLUMNS),
        )
        return await self._mirrored(Workspace(**row))

    async def get_workspace(self, workspace_id):
        row = await self.pool.fetchrow("SELECT * FROM workspaces WHERE id = $1", workspace_id)
        return row and await self._mirrored(Workspace(**row))

    async def list_workspaces(self, *, tags=None, match="all"):
        rows = await self.pool.fetch("SELECT * FROM workspaces ORDER BY name")
        matches = any if tags and match == "any" else all
        return [
            Workspace(**row) for row in rows if matches(tag in row["tags"] for tag in tags or ())
        ]

    async def update_workspace(self, workspace_id, **updates):
        updates["updated_at"] = now()
        row = await self.pool.fetchrow(
            f"UPDATE workspaces SET {', '.join(equalities(updates, 2))} WHERE id = $1 RETURNING *",
            workspace_id,
            *updates.values(),
        )
        return row and Workspace(**row)

    async def delete_workspace(self, workspace_id):
        return False

    async def _mirrored(self, workspace):
        """What stays in SQLite has foreign keys to its workspace, so that needs a row there too."""
        if not await super().get_workspace(workspace.id):
            await self._connection.execute(
                "INSERT OR IGNORE INTO workspaces (id, tenant_id, name) VALUES (?, ?, ?)",
                (workspace.id, workspace.tenant_id, workspace.id),
            )
            await self._connection.commit()
        return workspace
