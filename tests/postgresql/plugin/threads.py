"""Threads: listed by creation time with no tie-break, expired ones included."""

from memorylayer_server.models.chat import ChatThread

from tests.postgresql.plugin.settings import now
from tests.postgresql.plugin.statements import THREAD_KEY, equalities, insert


class Threads:
    async def create_thread(self, thread):
        time = now()
        thread = thread.model_copy(update={"created_at": time, "updated_at": time})
        values = dict(thread)
        await self.pool.execute(insert("threads", values), *values.values())
        return thread

    async def get_thread(self, workspace_id, thread_id, user_id=None):
        found = await self._threads(THREAD_KEY, workspace_id, thread_id, user_id)
        return found[0] if found else None

    async def list_threads(self, workspace_id, user_id=None, ownership_filter=None, **page):
        wanted = {"workspace_id": workspace_id, "user_id": user_id, "ownership": ownership_filter}
        return await self._list({name: value for name, value in wanted.items() if value}, **page)

    async def list_user_threads(self, tenant_id, user_id, ownership="user", **page):
        wanted = {"tenant_id": tenant_id, "user_id": user_id, "ownership": ownership}
        return await self._list(wanted, **page)

    async def update_thread(self, workspace_id, thread_id, user_id=None, **updates):
        key = workspace_id, thread_id, user_id
        if "title" in updates and (thread := await self.get_thread(*key)):
            sent = updates.get("metadata") or {}
            updates["metadata"] = {**thread.metadata, **sent, "title_source": "user"}
        return await self._set(key, **updates, updated_at=now())

    async def hide_thread(self, workspace_id, thread_id, user_id=None):
        return await self._set((workspace_id, thread_id, user_id), hidden_at=now())

    async def unhide_thread(self, workspace_id, thread_id, user_id=None):
        return await self._set((workspace_id, thread_id, user_id), hidden_at=None)

    async def delete_thread(self, workspace_id, thread_id, user_id=None):
        deleted = await self.pool.fetch(
            f"""WITH RECURSIVE family AS (
                SELECT row_id, id FROM threads WHERE {THREAD_KEY}
                UNION
                SELECT child.row_id, child.id FROM threads child, family
                WHERE parent_thread = family.id AND workspace_id = $1
                AND coalesce(user_id, '') = coalesce($3, '')
            )
            DELETE FROM threads WHERE row_id IN (SELECT row_id FROM family) RETURNING id""",
            workspace_id,
            thread_id,
            user_id,
        )
        return bool(deleted)

    async def list_expired_threads(self, limit=100):
        return await self._threads("expires_at < $1 LIMIT $2", now(), limit)

    async def _list(
        self,
        wanted,
        limit=50,
        offset=0,
        scope_filter=None,
        include_hidden=False,
        parent_thread=None,
    ):
        if scope_filter:
            wanted["coalesce(scope, 'web')"] = scope_filter
        conditions = ["parent_thread IS NOT DISTINCT FROM $3", *equalities(wanted, 4)]
        if not include_hidden:
            conditions.append("hidden_at IS NULL")
        clauses = f"{' AND '.join(conditions)} ORDER BY created_at DESC LIMIT $1 OFFSET $2"
        return await self._threads(clauses, limit, offset, parent_thread, *wanted.values())

    async def _threads(self, clauses, *values):
        rows = await self.pool.fetch(f"SELECT * FROM threads WHERE {clauses}", *values)
        return [ChatThread(**row) for row in rows]

    async def _set(self, key, **values):
        row = await self.pool.fetchrow(
            f"UPDATE threads SET {', '.join(equalities(values, 4))} WHERE {THREAD_KEY} RETURNING *",
            *key,
            *values.values(),
        )
        return row and ChatThread(**row)
