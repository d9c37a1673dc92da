"""The stored format: what one row of a checkpoint log holds, and the message that carries it.

The order of each tuple's fields is part of the format.
"""

import base64
import zlib
from typing import NamedTuple

import attrs
import ormsgpack
from langgraph.checkpoint.serde.base import CipherProtocol

from ..._errors import DecodeError
from ..._messages.message import ChatMessage
from ._chunks import Chunks, Tree

VERSION = 1
_KEY = "langgraph"

# A namespace and a checkpoint id.
Address = tuple[str, str]


class SavedRecord(NamedTuple):
    """A checkpoint or, if it has a `task_id`, a task's writes to one.

    A checkpoint's `values` are its own fields, its metadata, and then its channels. A copy keeps
    the `id` of its original, and counts as older than any record that is no copy.
    """

    id: bytes
    thread_id: str
    namespace: str
    checkpoint_id: str
    values: list[tuple[str, Tree]]
    size: int
    parent_id: str | None = None
    task_id: str | None = None
    task_path: str = ""
    is_copy: bool = False

    @property
    def address(self) -> Address:
        return self.namespace, self.checkpoint_id


@attrs.define
class Entries:
    """Records to store, with every chunk that they name.

    `parents` are the checkpoints without which some of them would load with the wrong state.
    """

    records: list[SavedRecord] = attrs.Factory(list)
    chunks: Chunks = attrs.Factory(dict)
    parents: set[Address] = attrs.Factory(set)

    def add(self, later: "Entries") -> None:
        self.records += later.records
        self.chunks |= later.chunks
        self.parents |= later.parents


class SegmentMark(NamedTuple):
    """Starts a segment: the highest checkpoint id of each namespace, up to the row `through`."""

    through: str
    highest: dict[str, str]


class LogRow(NamedTuple):
    """One row of a log. `position` counts the segment's earlier rows, as its writer knew them."""

    era: int
    position: int
    chunks: list[bytes]
    record: SavedRecord | None
    mark: SegmentMark | None


def encode(message_id: str, row: LogRow, cipher: CipherProtocol | None) -> ChatMessage:
    data, cipher_name = zlib.compress(ormsgpack.packb(row, default=tuple)), None
    if cipher is not None:
        cipher_name, data = cipher.encrypt(data)
    stored = {"version": VERSION, "cipher": cipher_name, "data": base64.b64encode(data).decode()}
    # The server distils memories from every role but this one.
    return ChatMessage.system(id=message_id, meta={_KEY: stored})


def decode(message: ChatMessage, cipher: CipherProtocol | None) -> LogRow:
    try:
        stored = message.meta[_KEY]
        if stored["version"] != VERSION:
            raise ValueError(f"its format is version {stored['version']}; upgrade this package")
        data = base64.b64decode(stored["data"])
        if stored["cipher"] is not None:
            if cipher is None:
                raise ValueError("it is encrypted; pass the EncryptedSerializer as serde")
            data = cipher.decrypt(stored["cipher"], data)
        era, position, chunks, record, mark = ormsgpack.unpackb(zlib.decompress(data))
        if record is not None:
            record = SavedRecord(*record)
            record = record._replace(values=[(name, Tree(*tree)) for name, tree in record.values])
        return LogRow(era, position, chunks, record, mark and SegmentMark(*mark))
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise DecodeError(f"checkpoint row {message.id!r} cannot be read: {error!r}") from error
