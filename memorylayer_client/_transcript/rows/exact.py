"""Gets a row back exactly from a database that does not keep JSON so. A stored format.

PostgreSQL's JSONB drops or refuses NUL, sorts the keys of objects, returns floats from 1e16 up as
integers, and -0.0 as 0.0. A client cannot tell which database it has, so it stores each NUL as ␀,
and beside the row it stores hints that undo all four.

The hints are a list of tables, each with the path of the one field that it serves, such as a tool's
output. A table files a hint under a checksum of the value as any database returns it. So a thousand
records with the same keys share one hint, and when another client copies the hints along with
content that it has changed, they match nothing that they were not written for.

| Value | Checksum (CRC-32) of | Hint |
|---|---|---|
| Object | `{` and its sorted keys, joined by NUL | Its keys in order, as indexes into those |
| Text with ␀ | `"` and the text | The position of each ␀ that was no NUL |
| 0.0, or a number from 1e16 up | Its digits | The float, as text |

A key that held NUL is given as its index and its own JSON text. Each checksum has a list of hints,
one for each value that has it, in the order of a walk that takes parents first and keys sorted.
The last one also serves all later values, and null leaves a value as it is.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

_Path = tuple[Any, ...]
_Table = dict[str, list[Any]]

_NUL, _STAND_IN = "\x00", "␀"
_LARGE = 1e16


def protect(row: dict[str, Any]) -> list[tuple[_Path, _Table]]:
    """Change the row into one that any database takes, and return the hints for `restore`."""
    tables = []
    for holder, path in _fields(row):
        found: _Table = {}
        holder[path[-1]] = _protect(holder[path[-1]], found)
        for checksum, hints in list(found.items()):
            while len(hints) > 1 and hints[-1] == hints[-2]:
                hints.pop()
            if hints == [None]:
                del found[checksum]
        if found:
            tables.append((path, found))
    return tables


def restore(row: dict[str, Any], tables: Any) -> None:
    """Change a row that the server returned back into the one that was protected."""
    for entry in tables if type(tables) is list else ():
        try:
            path, table = entry
            holder, value = row, row
            for step in path:
                holder, value = value, value[step]
            holder[path[-1]] = _restore(value, table)
        except (TypeError, ValueError, LookupError, AttributeError):
            continue  # Another client copied the hints to a message that they do not fit.


def unordered(fields: dict[str, Any]) -> dict[str, Any]:
    """Return an object whose order means nothing in the order that needs no hint: JSONB's."""
    return {key: fields[key] for key in _in_jsonb_order(fields)}


def _in_jsonb_order(keys: Iterable[str]) -> list[str]:
    return list(map(bytes.decode, sorted(sorted(map(str.encode, keys)), key=len)))


def _is_kept(value: dict[str, Any]) -> bool:
    """Whether any database returns the object with these keys, in this order."""
    return list(value) == _in_jsonb_order(value) and _NUL not in "".join(value)


def _fields(row: dict[str, Any]) -> Iterator[tuple[Any, _Path]]:
    """Yield each field's holder and path. They are kept small, as a reader walks all of one."""
    places: list[tuple[Any, _Path]] = [(row, ("role",)), (row, ("metadata",))]
    for number, block in enumerate(row["content"]):
        places += [(block, ("content", number, name)) for name in block]
    for holder, path in places:
        if type(value := holder[path[-1]]) is dict and _is_kept(value):
            yield from ((value, (*path, name)) for name in value)
        else:
            yield holder, path


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode("utf-8", "surrogatepass")))


def _scalar_checksum(value: Any) -> str | None:
    """The checksum of a stored scalar that may once have been another, or else None."""
    kind = type(value)
    if kind is str:
        return _checksum('"' + value) if _STAND_IN in value else None
    if kind is float and value == 0:
        return _checksum("0")
    if (kind is int or kind is float) and abs(value) >= _LARGE:
        return _checksum(f"{Decimal(repr(value)):f}")
    return None


def _protect(value: Any, found: _Table) -> Any:
    if type(value) is dict:
        return _protect_object(value, found)
    if type(value) is list or type(value) is tuple:
        return [_protect(item, found) for item in value]
    stored = value.replace(_NUL, _STAND_IN) if type(value) is str else value
    if checksum := _scalar_checksum(stored):
        found.setdefault(checksum, []).append(_scalar_hint(value))
    return stored


def _scalar_hint(value: Any) -> Any:
    if type(value) is float:
        return None if repr(value) == "0.0" else repr(value)
    if type(value) is str and _NUL in value:
        return [at for at, character in enumerate(value) if character == _STAND_IN]
    return None


def _protect_object(value: dict[str, Any], found: _Table) -> dict[str, Any]:
    originals: dict[str, str] = {}
    for original in value:
        key = original.replace(_NUL, _STAND_IN)
        while key != original and (key in value or key in originals):
            key += _STAND_IN
        originals[key] = original
    keys, hint = sorted(originals), None
    if not _is_kept(value):
        index = {key: at for at, key in enumerate(keys)}
        hint = [
            index[key] if key == original else [index[key], json.dumps(original)]
            for key, original in originals.items()
        ]
    found.setdefault(_checksum("{" + _NUL.join(keys)), []).append(hint)
    stored: dict[str, Any] = dict.fromkeys(originals)
    for key in keys:
        stored[key] = _protect(value[originals[key]], found)
    return stored


def _restore(value: Any, table: _Table) -> Any:
    if type(value) is list:
        return [_restore(item, table) for item in value]
    if type(value) is not dict:
        checksum = _scalar_checksum(value)
        return _exact_scalar(value, _next_hint(table[checksum])) if checksum in table else value
    keys = sorted(value)
    hints = table.get(_checksum("{" + _NUL.join(keys)))
    hint = hints and _next_hint(hints)
    for key in keys:
        item = value[key]
        if type(item) is not str or _STAND_IN in item:
            value[key] = _restore(item, table)
    if not hint:
        return value
    ordered = {}
    for entry in hint:
        if type(entry) is int:
            ordered[keys[entry]] = value[keys[entry]]
        else:
            ordered[str(json.loads(entry[1]))] = value[keys[entry[0]]]
    return ordered if len(ordered) == len(value) else value


def _next_hint(hints: list[Any]) -> Any:
    return hints.pop(0) if len(hints) > 1 else hints[0]


def _exact_scalar(value: Any, hint: Any) -> Any:
    if hint is None:
        return value
    if type(value) is not str:
        return float(hint)
    characters = list(value.replace(_STAND_IN, _NUL))
    for at in hint:
        characters[at] = value[at]
    return "".join(characters)
