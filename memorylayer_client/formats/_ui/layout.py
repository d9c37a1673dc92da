"""What a `UIMessage` says, in `metadata.memorylayer`, of the stored messages that it shows.

A browser can change all of it. So it holds no role, `meta`, `ref` or content: it only divides the
parts that are in plain sight, and says what each share was when it was sent. A share that comes
back the same is given a revision for which it counts as unchanged, so a save leaves the stored
message alone, with all that the browser was not shown.
"""

import json

import attrs
import cattrs

from ..._core.converter import strict_converter
from ..._core.ids import digest
from ..._messages.message import ChatMessage
from ..._messages.unfinished import EXPIRY_KEY, STATUS_KEY
from .._reading import Json
from .parts import OURS

METADATA_KEY = "ui_metadata"
"""In `meta`, all of a browser's metadata. None there only says that a UI wrote the message."""


@attrs.define
class Share:
    """One stored message. Tool parts are numbered from 0 through the whole `UIMessage`."""

    id: str
    parts: int = 0
    """How many of the UI's parts are its own. The last share that is no result gets the rest."""
    results: list[int] = attrs.Factory(list)
    """For a `tool` message, the tool parts whose results it holds."""
    after: str | None = None
    """For one that was stored after its turn, the id of the message before it."""
    has_added_steps: bool = False
    """Whether its `step-start` parts and the states of its texts are only for show."""
    is_draft: bool = False
    is_partial: bool = False
    """Whether the stored message has more than reading this gives, so that it must not change."""
    awaits: dict[str, str] = attrs.Factory(dict)
    """For a partial one, what a browser may add to each of its tool parts."""
    created_at: str | None = None
    revision: str | None = None
    digest: str | None = None


@attrs.define
class Layout:
    shares: list[Share]
    meta: list[str] = attrs.Factory(list)
    """The keys of the metadata that are the server's."""


_converter = strict_converter().copy(omit_if_default=True, forbid_extra_keys=True)


def write_layout(layout: Layout) -> Json:
    data: Json = _converter.unstructure(layout)
    return data


def read_layout(data: object) -> Layout:
    try:
        return _converter.structure(data, Layout)
    except Exception as error:
        [problem, *_] = cattrs.transform_error(error, "metadata.memorylayer")
        raise ValueError(f"a browser may not set that: {problem:.200}; load it again") from None


def without_servers_keys(metadata: Json, named: list[str]) -> Json:
    """A browser cannot speak under the server's keys, or under those that the server has named."""
    reserved = {OURS, STATUS_KEY, EXPIRY_KEY, *named}
    return {key: value for key, value in metadata.items() if key not in reserved}


def digest_of(message: ChatMessage) -> str:
    """JavaScript has one type of number, and hands 1.0 back as 1 and a long integer rounded."""
    said = json.dumps([message.role, message.to_dict()["content"], message.meta])
    return digest(json.dumps(json.loads(said, parse_int=float), sort_keys=True))[:16]
