"""The server's rows, and how they become an ordered list of messages. Nothing here does I/O.

The server cannot update a row, so a message can have several. These are the words for that:

- A *row* is what the server stores. It gets an *index* and a time, which its whole batch shares.
- The *next index* is the one that the server will give out next. The server calls it the thread's
  count, but deletes do not lower it, and overlapping appends can set it back.
- A *mark* is this package's metadata on a row. It can update or *retire* (take out) other messages.
- A *tombstone* is a row that has a mark and no message.
- A row is *live* if it is the one that counts for its message, and *dead* if a mark supersedes it.
- A *place* is where a message stands: the time and index of its first row. That index is the
  message's *position*.
- A *signpost* is a mark on about every hundredth row that sums up the rows before it, so that a
  reader of the thread's start need not read them all.
- An *orphan* is a row that was written for a thread which has since been deleted.

A caller *removes* or *replaces* a message, which a mark records by retiring it. Only rows and
threads are *deleted*.
"""
