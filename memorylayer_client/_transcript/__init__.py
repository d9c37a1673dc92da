"""A thread's messages, on a server that can only append, list and delete rows.

`rows/` turns rows into messages and puts them in order, with no I/O. `read/` keeps a copy of each
thread's end current, and `write/` changes a thread. Each of the three opens with how it works.
`home.py` holds a Store's state and joins them up.
"""
