"""Reading an export's lines as records, and naming the line that breaks the format."""

import contextlib
import json
from collections import Counter
from collections.abc import Collection, Iterator
from datetime import datetime
from functools import partial
from typing import IO, Any, Literal, get_args, get_origin

import attrs

from .._core.ids import path_segment
from ._records import (
    FILE_FIELDS,
    FORMAT,
    KINDS,
    MAX_LINE,
    OBSERVATION_FIELDS,
    VERSION,
    End,
    Header,
    MessageRecord,
    NoteRecord,
    Record,
    Resource,
    SkillRecord,
    SpecificationRecord,
    ThreadKey,
    ThreadRecord,
    ViewRecord,
    is_counted,
)

# The fields that version 1 lacks, with what it meant by that.
_NEW_IN_VERSION_2: dict[str, dict[str, Any]] = {
    "header": {"user_id": None},
    "thread": {
        "place": "workspace",
        "expires_at": None,
        "idle_action": None,
        "kept_from_llm": False,
    },
    "message": {"place": "workspace"},
}
_CONTENT_TYPES = {"metadata": dict, "schema_version": int, "max_turns": int} | dict.fromkeys(
    ["enabled", "pinned", "background"], bool
)
_COUNTS_OF_VERSION_1 = {"threads": "thread", "messages": "message", "memories": "memory"}


@contextlib.contextmanager
def at_line(number: int) -> Iterator[None]:
    """Put the line's number on any complaint about its content."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ValueError(f"line {number}: {error}") from None


def read_records(file: IO[bytes]) -> Iterator[tuple[int, Record]]:
    """Yield each record with its line's number, or raise where the file breaks the format."""
    file.seek(0)
    order, number = _RecordOrder(), 0
    for number, text in enumerate(iter(partial(file.readline, MAX_LINE + 1), b""), 1):
        if text.isspace():
            continue
        with at_line(number):
            if order.has_ended:
                raise ValueError("there is more after the end; import each export by itself")
            order.admit(record := _record(_json(text), order.version))
        yield number, record
    if order.version is None:
        raise ValueError("the file is empty")
    if not order.has_ended:
        raise ValueError(f"line {number}: the file was cut short here; it has no end record")


@attrs.define
class _RecordOrder:
    """Checks that records come in an order that the format allows."""

    version: int | None = None
    has_ended: bool = False
    _counts: Counter[str] = attrs.Factory(Counter)
    _threads: set[ThreadKey] = attrs.Factory(set)
    _current: ThreadKey | None = None

    def admit(self, record: Record) -> None:
        match record:
            case Header() if self.version is not None:
                raise ValueError("a second export begins, and the first was cut short")
            case Header():
                self.version = record.version
            case ThreadRecord() if record.key in self._threads:
                raise ValueError(f"thread {record.id!r} is in the file twice")
            case ThreadRecord() if record.parent_key and record.parent_key not in self._threads:
                raise ValueError(f"its owner has no thread {record.parent_id!r} on an earlier line")
            case ThreadRecord():
                self._threads.add(record.key)
                self._current = record.key
            case MessageRecord() if record.thread_key != self._current:
                raise ValueError(f"the message is not under its thread, {record.thread_id!r}")
            case End() if Counter(record.counts) != self._counts:
                said, found = json.dumps(record.counts), json.dumps(self._counts)
                raise ValueError(f"the end says {said:.500}, but the file has {found}")
            case End():
                self.has_ended = True
        if is_counted(record):
            self._counts[record.kind] += 1


def _json(text: bytes) -> Any:
    if len(text) > MAX_LINE:
        raise ValueError(f"it is longer than {MAX_LINE >> 20} MiB")
    try:
        return json.loads(text.decode("utf-8-sig").rstrip())
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; unpack the file, or save it as UTF-8") from None
    except json.JSONDecodeError as error:
        advice = "each line must be one JSON object and end in LF, with no array, comment or fence"
        if not text.endswith((b"\n", b"\r")):
            advice = "was the file cut short?"
        raise ValueError(f"it is not JSON ({error.msg}: column {error.colno}); {advice}") from None


def _record(data: Any, version: int | None) -> Record:
    """Return the record in one line's JSON. `version` is None until the header has been read."""
    if not isinstance(data, dict):
        raise ValueError("a record must be a JSON object, on a line of its own")
    name = data.pop("kind", None)
    if version is None:
        if name != Header.kind or data.get("format") != FORMAT:
            raise ValueError("this is not the header that an export begins with")
        if (version := data.get("version")) not in (1, VERSION):
            raise ValueError(f"this release reads versions 1 and {VERSION}, not {version!r:.40}")
    if not isinstance(name, str) or name not in KINDS:
        raise ValueError(f"its kind must be one of {list(KINDS)}, not {name!r:.40}")
    if version == 1 and name == End.kind:
        data = {"counts": {_COUNTS_OF_VERSION_1.get(key, key): n for key, n in data.items()}}
    elif version == 1:
        data = _NEW_IN_VERSION_2.get(name, {}) | data
    fields = attrs.fields_dict(KINDS[name])
    _check_names(f"a {name}", data, fields)
    for field, value in data.items():
        _check_type(field, value, fields[field].type)
    if (owner := data.get("user_id")) is not None and not owner.strip():
        raise ValueError("its user_id must not be blank; null stands for no user")
    record = KINDS[name](**data)
    _check_parts(record)
    return record


def _check_names(what: str, data: dict[str, Any], wanted: Collection[str]) -> None:
    if odd := set(wanted).symmetric_difference(data):
        field = min(odd)
        raise ValueError(f"{what} {'needs the' if field in wanted else 'has no'} field {field!r}")


def _check_type(field: str, value: Any, wanted: Any) -> None:
    origin, arguments = get_origin(wanted), get_args(wanted)
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"its {field} must be one of {list(arguments)}, not {value!r:.40}")
    elif origin in (dict, list):
        _check_type(field, value, origin)
        for item in value if origin is list else value.values():
            _check_type(field, item, arguments[-1])
    elif wanted is not Any and not isinstance(value, wanted):
        shown = "a number" if wanted == int | float else getattr(wanted, "__name__", wanted)
        raise ValueError(f"its {field} must be {shown}, not {type(value).__name__}")


def _check_parts(record: Record) -> None:
    if isinstance(record, Resource):
        # The server would ignore a misspelt field.
        _check_names(f"the content of a {record.kind}", record.content, record.FIELDS)
        for field, value in record.content.items():
            # The server would convert these, and the record would then seem changed since.
            _check_type(field, value, _CONTENT_TYPES.get(field, object))
        if record.user_id is not None and isinstance(
            record, NoteRecord | SpecificationRecord | ViewRecord
        ):
            raise ValueError(f"a {record.kind} has no owner, so its user_id must be null")
    match record:
        case Header():
            parse_time("exported_at", record.exported_at)
        case ThreadRecord(place="own", user_id=None):
            raise ValueError("a user's own thread needs a user_id")
        case ThreadRecord(expires_at=str(time)):
            parse_time("expires_at", time)
        case SkillRecord():
            for file in record.files:
                _check_names("a skill's file", file, FILE_FIELDS)
                _check_type("file's path", file["path"], str)
                _check_type("file's base64", file["base64"], str)
        case ViewRecord():
            path_segment("its key", record.key)
            for observation in record.observations:
                _check_names("an observation", observation, OBSERVATION_FIELDS)
                path_segment("observer_id", observation["observer_id"])


def parse_time(field: str, text: str) -> datetime:
    with contextlib.suppress(ValueError):
        if (time := datetime.fromisoformat(text)).tzinfo:
            return time
    raise ValueError(f"its {field} must be in ISO 8601 with a time zone, not {text!r:.40}")
