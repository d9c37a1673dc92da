"""Messages: a batch is one transaction with one time, and a read sorts by that time alone."""

import asyncio

from memorylayer_server.models.chat import ChatMessage
from memorylayer_server.utils import generate_id

from tests.postgresql.plugin.settings import now, on_second_replica
from tests.postgresql.plugin.statements import THREAD_KEY, insert

COLUMNS = ("thread", "id", "message_index", "role", "content", "metadata", "created_at")
IN_THREAD = f"thread = (SELECT row_id FROM threads WHERE {THREAD_KEY})"


class Messages:
    async def append_messages(self, workspace_id, thread_id, messages, user_id=None):
        async with self.pool.acquire() as connection, connection.transaction():
            # With no lock, so overlapping appends start from the same count.
            thread = await connection.fetchrow(
                f"SELECT row_id, message_count FROM threads WHERE {THREAD_KEY}",
                workspace_id,
                thread_id,
                user_id,
            )
            if not thread:
                return []
            (row_id, count), time = thread, now()
            await asyncio.sleep(on_second_replica("delay"))
            batch = [
                ChatMessage(
                    **{**dict(message), "id": message.id or generate_id("msg")},
                    thread_id=thread_id,
                    message_index=index,
                    created_at=time,
                )
                for index, message in enumerate(messages, count)
            ]
            rows = [(row_id, *_values(message)) for message in batch]
            await connection.executemany(insert("messages", COLUMNS), rows)
            await connection.execute(
                """UPDATE threads SET message_count = $2, updated_at = $3, hidden_at = NULL
                WHERE row_id = $1""",
                row_id,
                count + len(batch),
                time,
            )
        return batch

    async def get_messages(
        self,
        workspace_id,
        thread_id,
        limit=100,
        offset=0,
        after_index=None,  # Accepted and ignored.
        order="asc",
        user_id=None,
    ):
        rows = await self.pool.fetch(
            f"""SELECT * FROM messages WHERE {IN_THREAD}
            ORDER BY created_at {"ASC" if order == "asc" else "DESC"} LIMIT $4 OFFSET $5""",
            workspace_id,
            thread_id,
            user_id,
            limit,
            offset,
        )
        return [ChatMessage(**row, thread_id=thread_id) for row in rows]

    async def get_message_count(self, workspace_id, thread_id, user_id=None):
        thread = await self.get_thread(workspace_id, thread_id, user_id)
        return thread.message_count if thread else 0

    async def delete_message(self, workspace_id, thread_id, message_id, user_id=None):
        deleted = await self.pool.fetch(
            f"DELETE FROM messages WHERE {IN_THREAD} AND id = $4 RETURNING id",
            workspace_id,
            thread_id,
            user_id,
            message_id,
        )
        return bool(deleted)


def _values(message):
    values = message.model_dump()
    values["content"] = _without_nul(values["content"])
    return [values[column] for column in COLUMNS[1:]]


def _without_nul(value):
    """JSONB refuses NUL. The edition strips it from values, and leaves it in keys."""
    match value:
        case str():
            return value.replace("\0", "")
        case list():
            return [_without_nul(item) for item in value]
        case dict():
            return {key: _without_nul(item) for key, item in value.items()}
    return value
