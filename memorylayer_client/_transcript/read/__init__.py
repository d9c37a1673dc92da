"""Reading a thread: one reader keeps a copy of its end, and every answer is a function of that.

A load calls `Source.read` with a *need*: a function that says how many more rows its answer needs.
`Source` takes the cached `Copy`, has the `Reader` bring it up to date and extend it until the need
is 0, and caches the result. `window.py`, `context.py` and `pages.py` hold the needs and answers.
"""
