"""What every adapter is built on: a framework's items, kept as the messages of one thread.

An adapter subclasses `Codec` to say how its framework's items look, and does its I/O through a
`Conversation`. Apart from this package, it may use only the library's public names.

    class Notes(Codec[dict[str, Any]]):
        name = "notes"

        def show(self, item):
            return ("user", [TextPart(item["said"])]) if "said" in item else NOTHING_TO_SHOW

    codec = Notes()
    conversation = Conversation(store, "chat-1", codec)
    await conversation.append([codec.encode({"said": "Hello"})])
    history = await conversation.load()
    assert history.items == [{"said": "Hello"}]

An item is one message. Its parts are what frontends show, and `meta[codec.name]` has the rest of
its JSON, which comes back exactly, with NUL, lone surrogates and the order of keys. Once someone
edits the parts, the message counts as another writer's, so that the old text reaches no model.

- A framework that sends a batch again must give `encode` the same ids again. For an item that has
  none, derive one with `digest`.
- To let only one of several writers go on from a history, append with `after=history.last` and
  `exclusive=True`.
- A framework that cannot take other writers' messages loads with `own_only=True`.
- An adapter's own bookkeeping goes in the `meta` of `encode`, and is in `StoredItem.message`.
"""

from ..._core.cache import LruCache
from ..._core.exports import export_as
from ..._core.ids import digest
from ..._core.per_loop import one_per_loop
from ..._core.retry import logger, summary
from ..._extras import needs_extra
from ..._transcript.rows.revisions import was_loaded
from ..._transcript.rows.roles import SUMMARY_KEY
from .codec import NOTHING_TO_SHOW, Codec, StoredItem
from .conversation import Conversation, History
from .hiding import Hiding
from .native import showable

__all__ = [
    "NOTHING_TO_SHOW",
    "SUMMARY_KEY",
    "Codec",
    "Conversation",
    "Hiding",
    "History",
    "LruCache",
    "StoredItem",
    "digest",
    "export_as",
    "logger",
    "needs_extra",
    "one_per_loop",
    "showable",
    "summary",
    "was_loaded",
]
