"""What the formats share about parts. The keys that it puts in `extra` are a stored format.

What only one format understands, such as a signature, is kept in the part's `extra` under that
format's name and goes back only to it. A block that no part can stand for is an `UnknownPart`
whose type is the format's name.
"""

import base64
import json
import mimetypes
import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

from .._core.jsonable import json_or_text, jsonable
from .._messages.parts import (
    FilePart,
    ImagePart,
    Part,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    UnknownPart,
)
from ._reading import Json, blocks_of

IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
FAILED = "The tool failed."
_BLOCK_TYPES = {
    "openai": ("image_url", "file"),
    "responses": ("input_text", "output_text", "input_image", "input_file"),
    "anthropic": ("image", "document", "tool_use", "tool_result", "thinking"),
}
# The SDKs' helpers add these to replies, and the APIs refuse them in requests.
_SDK_ONLY = ("parsed", "parsed_arguments", "parsed_output", "index", "created_by")


def others(block: Json, *taken: str) -> Json:
    """Return the keys of a block that say something and are not among `taken`."""
    if not isinstance(block, dict):
        raise ValueError(f"{block!r:.40} must be an object")
    skipped = (*taken, *_SDK_ONLY)
    return {key: value for key, value in block.items() if key not in skipped and value is not None}


def leftovers(format_name: str, block: Json, *taken: str) -> Json:
    """Return the `extra` that keeps a block's other keys."""
    rest = others(block, *taken)
    return {format_name: rest} if rest else {}


def own(format_name: str, part: Part) -> Json:
    """Return a copy of what `leftovers` kept."""
    kept = part.extra.get(format_name)
    return jsonable(kept, format_name) if isinstance(kept, dict) else {}


def opaque(format_name: str, block: Json) -> UnknownPart:
    """Return a block that the format's reader does not know, unless another format's does."""
    for reader, kinds in _BLOCK_TYPES.items():
        if reader != format_name and block.get("type") in kinds:
            raise ValueError(f"a block of type {block['type']!r} is for from_{reader}")
    return UnknownPart(format_name, extra={format_name: block})


def is_interim(part: Part) -> bool:
    """Whether it is a result that leaves its call open for more, as Anthropic allows."""
    return isinstance(part, ToolResultPart) and own("anthropic", part).get("status") == "running"


def call_part(call_id: str, name: str, arguments: Any, extra: Json) -> ToolCallPart:
    """Return a call that remembers how its arguments were spelt, if need be by keeping them."""
    if arguments is None or isinstance(arguments, dict):
        return ToolCallPart(id=call_id, name=name, args=arguments or {}, extra=extra)
    if not isinstance(arguments, str):
        raise ValueError(f"arguments must be JSON text, not {type(arguments).__name__}")
    args = json_or_text(arguments)
    if not isinstance(args, dict):
        args = {} if args is None or not arguments.strip() else {"input": args}
    if arguments == _spelt(args, spaced=True) != _spelt(args, spaced=False):
        extra = extra | {"arguments_spaced": True}
    elif arguments != _spelt(args, spaced=False):
        extra = extra | {"arguments": arguments}
    return ToolCallPart(id=call_id, name=name, args=args, extra=extra)


def arguments_of(call: ToolCallPart) -> str:
    """Return a JSON object, since hosts refuse all else, in the model's spelling if that is one."""
    original = call.extra.get("arguments")
    if isinstance(original, str) and json_or_text(original) == call.args:
        return original
    return _spelt(jsonable(call.args, "args"), spaced="arguments_spaced" in call.extra)


def _spelt(args: Json, *, spaced: bool) -> str:
    return json.dumps(args, ensure_ascii=False, separators=None if spaced else (",", ":"))


def tool_name(format_name: str, call: ToolCallPart) -> str:
    """Return the call's name, in the letters that providers allow unless this one chose it."""
    if format_name in call.extra and call.name:
        return call.name
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "tool"


def split_output(parts: list[Part]) -> tuple[str | None, list[Part]]:
    """Return a result's opening text, and the parts that follow it in its `tool` message."""
    if parts and isinstance(parts[0], TextPart) and not parts[0].extra:
        return parts[0].text, parts[1:]
    return None, parts


def image_part(url: str | None, extra: Json) -> ImagePart:
    if url and url.startswith("data:"):
        return ImagePart(data_uri=url, mime=_mime_in(url), extra=extra)
    return ImagePart(uri=url, extra=extra)


def file_part(url: str | None, name: str | None, extra: Json) -> FilePart:
    return FilePart(uri=url, mime=_mime_in(url or ""), file_name=name, extra=extra)


def data_url(mime: str, data: str) -> str:
    """Return base64 as a URL. Hosts also take a URL in its place, and base64 has no colon."""
    return data if ":" in data else f"data:{mime};base64,{data}"


def file_url(data: str, name: str | None) -> str:
    """Return the URL for OpenAI's `file_data`."""
    return data_url(mimetypes.guess_type(name or "")[0] or "application/pdf", data)


def _mime_in(url: str) -> str | None:
    found = re.match(r"data:([^;,]+)", url)
    return found[1].lower() if found else None


class Media:
    """An image or a file as a provider can take it: by web address, as base64, or not at all."""

    def __init__(self, part: ImagePart | FilePart) -> None:
        is_image = isinstance(part, ImagePart)
        address = (part.data_uri if isinstance(part, ImagePart) else None) or part.uri or ""
        self.name = part.alt_text if isinstance(part, ImagePart) else part.file_name
        mime = _mime_in(address) or part.mime or ""
        if not mime and not is_image:
            mime = mimetypes.guess_type(self.name or address)[0] or ""
        self.mime = {"image/jpg": "image/jpeg", "image/*": ""}.get(mime, mime)
        self.link = address if address.lower().startswith(("http://", "https://")) else None
        self.base64: str | None = None
        if address.startswith("data:"):
            header, _, data = address.partition(",")
            is_encoded = header.endswith(";base64")
            self.base64 = data if is_encoded else base64.b64encode(unquote_to_bytes(data)).decode()
        self.is_image = self.mime in IMAGE_TYPES or (is_image and not self.mime and not self.base64)
        self.url = data_url(self.mime, self.base64) if self.base64 else self.link
        labels = (self.name, part.vfs_ref, self.mime if self.base64 else address)
        self._label = ", ".join(filter(None, labels))
        self._noun = "image" if is_image else "file"

    def text(self) -> str | None:
        """Return the content of an embedded text file."""
        if not (self.base64 and self.mime.startswith(("text/", "application/json"))):
            return None
        try:
            return base64.b64decode(self.base64).decode()
        except ValueError:
            return None

    def as_text(self) -> str:
        """Return what a model is told where it cannot be given the thing itself."""
        title = f"Attached {self._noun}" + (f": {self._label}" if self._label else "")
        text = self.text()
        return f"[{title}. It cannot be shown here.]" if text is None else f"[{title}]\n{text}"


def as_text(part: Part) -> str | None:
    """Return the part for a place that takes only text, or None if it has nothing to say."""
    if isinstance(part, ImagePart | FilePart):
        return Media(part).as_text()
    if isinstance(part, UnknownPart):
        found = own("anthropic", part)
        if found.get("type") != "search_result":
            return None
        texts = [block.get("text", "") for block in blocks_of(found.get("content"))]
        return "\n".join([f"[Search result: {found.get('title')}, {found.get('source')}]", *texts])
    return part.text if isinstance(part, TextPart) else None


def runs_on(earlier: Part, later: Part) -> bool:
    """Whether two texts read as one, with space between them or in mid-sentence.

    Anthropic cuts its sentences around each claim that it cites.
    """
    if not (isinstance(earlier, TextPart) and isinstance(later, TextPart)):
        return False
    is_spaced = not (earlier.text[-1:].strip() and later.text[:1].strip())
    return is_spaced or any(own("anthropic", part).get("citations") for part in (earlier, later))


def passages(parts: Iterable[Part]) -> list[str]:
    """Return what the parts say, with the texts that run on joined as they were written."""
    runs: list[list[str]] = []
    previous = None
    for part in parts:
        if text := as_text(part):
            if previous is None or not runs_on(previous, part):
                runs.append([])
            runs[-1].append(text)
            previous = part
    return ["".join(run) for run in runs]


def paragraphs(text: str, lengths: Sequence[int]) -> list[str]:
    """Return the texts of those lengths that blank lines joined, or all of it if it was edited."""
    texts, start = [], 0
    for length in lengths:
        texts.append(text[start : start + length])
        start += length + 2
    return texts if "\n\n".join(texts) == text else [text]


def compact(blocks: list[Json], text_type: str = "text") -> Any:
    """Return a bare string in place of no block, or of one that holds only text."""
    if len(blocks) == 1 and blocks[0] == {"type": text_type, "text": blocks[0].get("text")}:
        return blocks[0]["text"]
    return blocks or ""
