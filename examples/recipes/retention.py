"""Deletes every user's threads that have been idle since a cutoff.

A caller with no user can list everyone's threads, but only a thread's owner can delete it. For
LangGraph's checkpoints and ADK's `user:` state, run the same job on `<workspace>.checkpoints`.
Threads kept with `ownership="user"` can be listed only user by user.
"""


async def last_activity(store, thread):
    """A write to a sub-thread does not count as one to its parent, which would take it along."""
    children = store.list_threads(parent_id=thread.id, include_archived=True)
    return max([thread.updated_at] + [await last_activity(store, one) async for one in children])


async def delete_old_threads(store, cutoff, authority_for):
    """`store` has no user, and `authority_for(user_id)` gives a grant to act for one."""
    threads = store.list_threads(all_users=True, include_archived=True, max_items=None)
    for thread in await threads.collect():
        if thread.updated_at < cutoff:
            owner = store.using(authority=thread.user_id and authority_for(thread.user_id))
            if await last_activity(owner, thread) < cutoff:
                await owner.delete_thread(thread.id)
