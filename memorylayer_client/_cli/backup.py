"""The export format: JSON Lines, from a header to an end that counts them. A stored format."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, ClassVar, Self, get_args, get_origin

import attrs

from .._memory.hits import MemoryHit
from .._threads.records import Thread
from .access import CommandError

FORMAT, VERSION = "memorylayer-export", 1
# The largest message that a Store takes, with every character escaped, fits.
_MAX_LINE = 128 * 1024 * 1024

ThreadKey = tuple[str | None, str]


@attrs.frozen(kw_only=True)
class Header:
    kind: ClassVar[str] = "header"
    format: str
    version: int
    workspace: str
    exported_at: str


@attrs.frozen(kw_only=True)
class ThreadRecord:
    """It follows its parent, and its messages follow it."""

    kind: ClassVar[str] = "thread"
    id: str
    user_id: str | None
    parent_id: str | None
    title: str | None
    metadata: dict[str, Any]
    archived: bool
    created_at: str
    updated_at: str

    @classmethod
    def of(cls, thread: Thread) -> Self:
        return cls(**_same_fields(cls, thread))

    @property
    def key(self) -> ThreadKey:
        return self.user_id, self.id


@attrs.frozen(kw_only=True)
class MessageRecord:
    """It names its thread and owner, so that no edit of the file can hand it to another."""

    kind: ClassVar[str] = "message"
    thread_id: str
    user_id: str | None
    message: dict[str, Any]


@attrs.frozen(kw_only=True)
class MemoryRecord:
    kind: ClassVar[str] = "memory"
    id: str
    user_id: str | None
    content: str
    type: str
    subtype: str | None
    tags: list[str]
    importance: int | float
    pinned: bool
    archived: bool
    metadata: dict[str, Any]
    created_at: str

    @classmethod
    def of(cls, hit: MemoryHit) -> Self:
        return attrs.evolve(cls(**_same_fields(cls, hit)), tags=list(hit.tags))


@attrs.frozen(kw_only=True)
class Omission:
    """Something that the export could not read."""

    kind: ClassVar[str] = "omission"
    reason: str


@attrs.frozen(kw_only=True)
class End:
    kind: ClassVar[str] = "end"
    threads: int
    messages: int
    memories: int

    @classmethod
    def of(cls, kinds: Counter[str]) -> Self:
        return cls(threads=kinds["thread"], messages=kinds["message"], memories=kinds["memory"])

    def __str__(self) -> str:
        return ", ".join(f"{name}: {count:,}" for name, count in fields_of(self).items())


Record = Header | ThreadRecord | MessageRecord | MemoryRecord | Omission | End
_KINDS = {kind.kind: kind for kind in get_args(Record)}


def _same_fields(kind: Any, source: object) -> dict[str, Any]:
    values = {name: getattr(source, name) for name in attrs.fields_dict(kind)}
    return values | {name: values[name].isoformat() for name in values if name.endswith("_at")}


def fields_of(record: Record) -> dict[str, Any]:
    return attrs.asdict(record, recurse=False)


@contextlib.contextmanager
def at_line(number: int) -> Iterator[None]:
    """Put the line's number on any complaint about its content."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise CommandError(f"line {number}: {error}") from None


def read_records(file: IO[bytes]) -> Iterator[tuple[int, Record]]:
    """Yield each record with its line's number, or raise where the file breaks the format."""
    file.seek(0)
    kinds: Counter[str] = Counter()
    threads: set[ThreadKey] = set()
    current: ThreadKey | None = None
    number = 0
    for number, text in enumerate(iter(partial(file.readline, _MAX_LINE + 1), b""), 1):
        if text.isspace():
            continue
        with at_line(number):
            if kinds["end"]:
                raise ValueError("there is more after the end; import each export by itself")
            match record := _record(_json(text), is_first=not kinds):
                case Header() if kinds:
                    raise ValueError("a second export begins, and the first was cut short")
                case ThreadRecord() if record.key in threads:
                    raise ValueError(f"thread {record.id!r} is in the file twice")
                case ThreadRecord(parent_id=str(parent)) if (record.user_id, parent) not in threads:
                    raise ValueError(f"its owner has no thread {parent!r} on an earlier line")
                case ThreadRecord():
                    threads.add(current := record.key)
                case MessageRecord() if (record.user_id, record.thread_id) != current:
                    raise ValueError(f"the message is not under its thread, {record.thread_id!r}")
                case End() if record != End.of(kinds):
                    raise ValueError(f"the end says ({record}), but the file has ({End.of(kinds)})")
        kinds[record.kind] += 1
        yield number, record
    if not kinds:
        raise CommandError("the file is empty")
    if not kinds["end"]:
        raise CommandError(f"line {number}: the file was cut short here; it has no end record")


def _json(text: bytes) -> Any:
    if len(text) > _MAX_LINE:
        raise ValueError(f"it is longer than {_MAX_LINE >> 20} MiB")
    try:
        return json.loads(text.decode("utf-8-sig").rstrip())
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; unpack the file, or save it as UTF-8") from None
    except json.JSONDecodeError as error:
        is_cut = not text.endswith((b"\n", b"\r"))
        advice = "was the file cut short?" if is_cut else "each record is one line, ending in LF"
        raise ValueError(f"it is not JSON ({error.msg}: column {error.colno}); {advice}") from None


def _record(data: Any, *, is_first: bool) -> Record:
    if not isinstance(data, dict):
        raise ValueError("a record must be a JSON object, on a line of its own")
    name = data.pop("kind", None)
    if is_first and (name != Header.kind or data.get("format") != FORMAT):
        raise ValueError("this is not the header that `export` writes")
    if is_first and data.get("version") != VERSION:
        raise ValueError(f"this release reads version {VERSION}, not {data.get('version')!r:.40}")
    if not isinstance(name, str) or name not in _KINDS:
        raise ValueError(f"its kind must be one of {list(_KINDS)}, not {name!r:.40}")
    fields = attrs.fields_dict(_KINDS[name])
    if odd := fields.keys() ^ data.keys():
        field = min(odd)
        raise ValueError(f"a {name} {'needs the' if field in fields else 'has no'} field {field!r}")
    for field, value in data.items():
        wanted: Any = fields[field].type
        wanted = get_origin(wanted) if get_origin(wanted) in (dict, list) else wanted
        if not isinstance(value, wanted):
            shown = getattr(wanted, "__name__", wanted)
            raise ValueError(f"its {field} must be {shown}, not {type(value).__name__}")
    if (owner := data.get("user_id")) is not None and not owner.strip():
        raise ValueError("its user_id must not be blank; null stands for no user")
    record: Record = _KINDS[name](**data)
    return record
