"""Cutting serialised values so that two which are nearly the same share nearly every chunk.

Cuts follow the content and not the position, so an insertion changes only the chunks around it.
The list of a value's chunks is cut in the same way, again and again, until it is short. A growing
list of messages therefore costs a few chunks for each version, however long it has become.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

Chunks = dict[bytes, bytes]

_NAME_SIZE = 16
_INLINE = 256
_SHORTEST, _LONGEST = 128, 4096
# A cut falls where seven bytes in a row map to these bits. Readers do not depend on either.
_BITS = bytes(hashlib.sha256(bytes([byte])).digest()[0] & 1 for byte in range(256))
_CUT = bytes([0, 0, 1, 0, 1, 1, 1])


class Tree(NamedTuple):
    """A serialised value: `top` itself at depth 0, and otherwise the names of its chunks."""

    kind: str
    depth: int
    top: bytes


def name_of(chunk: bytes) -> bytes:
    return hashlib.sha256(chunk).digest()[:_NAME_SIZE]


def split(kind: str, data: bytes, chunks: Chunks) -> Tree:
    """Return the tree for a serialiser's output, and add what it names to `chunks`."""
    data, depth = bytes(data), 0
    while len(data) > _INLINE:
        named = [(name_of(chunk), chunk) for chunk in _cut(data)]
        chunks.update(named)
        data, depth = b"".join(name for name, _ in named), depth + 1
    return Tree(kind, depth, data)


def join(tree: Tree, chunks: Mapping[bytes, bytes], used: Chunks) -> tuple[str, bytes]:
    """Return what `split` was given and note its chunks in `used`, or raise `KeyError`."""
    data = tree.top
    for _ in range(tree.depth):
        names = [data[at : at + _NAME_SIZE] for at in range(0, len(data), _NAME_SIZE)]
        pieces = [chunks[name] for name in names]
        used.update(zip(names, pieces, strict=True))
        data = b"".join(pieces)
    return tree.kind, data


def _cut(data: bytes) -> Iterator[bytes]:
    bits, start = data.translate(_BITS), 0
    while start < len(data):
        found = bits.find(_CUT, start + _SHORTEST, start + _LONGEST)
        end = start + _LONGEST if found < 0 else found
        yield data[start:end]
        start = end
