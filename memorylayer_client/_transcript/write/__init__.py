"""Changing a thread: one loop carries out the steps that one pure function chooses.

A save goes like this, and so does every other write.

1. `Changes.save` in `changes.py` states the call as a `Wanted`, and takes the thread's lock.
2. `WriteLoop` in `loop.py` builds a `Situation`, which compares that with the copy of the thread.
3. `next_step` in `plan.py` chooses a step from the situation. The invariants are at its top.
4. The loop sends the step's requests, records the outcome in `Progress`, and goes back to 2.
5. At `Done`, `Changes` caches the copy and gives the caller's messages their new revisions.

An ordinary turn is two steps: `Append`, which sends each batch and reads it back, and `Done`. A
transport's first write also asks whom the server sees, and a 401 there means that it sees no user.

| To change | Edit |
|---|---|
| What a call can ask for | `Wanted` in `steps.py`, and `changes.py` |
| Who is taken to have changed a message | `standing.py` |
| Which messages are appended or left out | `situation.py` |
| When a call raises | `verdicts.py`, with `exclusive.py` and `replacing.py` |
| How far back it reads | `searching.py` |
| Which rows it sends, and their ids and marks | `new_rows.py`, and the modules that it imports |
| How rows are split into requests | `batches.py` |
| What is retried | `loop.py` |
| Which rows are deleted | `tidying.py` |
| What `SaveResult` reports | `_finish` in `plan.py` |
"""
