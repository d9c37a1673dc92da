"""Restoring a thread's title, metadata and archived state, without undoing a later change.

A thread gets only what it lacks. That also finishes a thread that an interrupted import began.
"""

from ..._errors import StaleHistoryError
from ..._store import Store, home_of
from ..._threads.records import Thread, change_thread
from .._reading import thread_with_json
from .._records import ThreadRecord

# A thread that came back under a new id has its old id under this metadata key. A stored format.
IMPORTED_ID = "memorylayer_client_imported_id"
# The PostgreSQL edition writes `title_source` whenever a title is set.
_NOT_THE_APPLICATIONS = IMPORTED_ID, "title_source"


async def restore_details(
    store: Store, thread_id: str, record: ThreadRecord, before: Thread | None, *, is_in_use: bool
) -> list[str]:
    """Give the thread what it lacks, and return the names of the details that still differ.

    `before` is the thread as it was until the import added messages, which unarchives a thread.
    `is_in_use` says that the thread has newer messages than the file.
    """
    if (found := await thread_with_json(home_of(store).api, thread_id)) is None:
        raise StaleHistoryError(thread_id, "it was deleted during the import; run that again")
    thread, raw = found
    changed = []

    if record.title not in (None, record.id, thread.title):
        # The title of a thread of checkpoints says which of its rows count, so it goes with them.
        if thread.title in (None, thread.id) or record.place == "checkpoints":
            await store.rename_thread(thread_id, record.title or "")
        else:
            changed.append("title")

    exported = {key: value for key, value in record.metadata.items() if key != IMPORTED_ID}
    metadata = exported | thread.metadata
    if metadata != thread.metadata:
        await store.update_thread(thread_id, metadata=metadata)
    changed += [
        f"metadata key {key!r}"
        for key, value in exported.items()
        if metadata[key] != value and key not in _NOT_THE_APPLICATIONS
    ]

    if record.idle_action and not raw["idle_action"]:
        await change_thread(
            home_of(store).api, "PUT", thread_id, body={"idle_action": record.idle_action}
        )

    is_untouched_copy = thread.created_at.isoformat() != record.created_at and not is_in_use
    archived = (before is not None and before.archived) or (record.archived and is_untouched_copy)
    if archived and not thread.archived:
        await store.archive_thread(thread_id)
    if archived != record.archived:
        changed.append("archived state")
    return changed
