"""Opening what a caller gives as a file: a path, or an open file of text or of bytes."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

File = str | os.PathLike[str] | IO[str] | IO[bytes]

_CHUNK = 1024 * 1024


@contextlib.contextmanager
def writing(file: File) -> Iterator[Callable[[str], object]]:
    """Give a function that writes text. A path keeps its old content unless the block succeeds."""
    with _opened_to_write(file) as opened:
        is_text = hasattr(opened, "encoding")
        yield lambda text: opened.write(text if is_text else text.encode())
        opened.flush()


def _opened_to_write(file: File) -> contextlib.AbstractContextManager[IO[Any]]:
    if not isinstance(file, str | os.PathLike):
        return contextlib.nullcontext(_checked(file, "write"))
    path = Path(file)
    # A pipe or a device must not be replaced.
    return path.open("wb") if path.exists() and not path.is_file() else _replacing(path.resolve())


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    # Only its owner can read what mkstemp makes.
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".part")
    try:
        with open(descriptor, "wb") as opened:
            yield opened
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


@contextlib.contextmanager
def rereadable(file: File) -> Iterator[IO[bytes]]:
    """Give the file's bytes so that they can be read twice: once to check, and once to restore."""
    with contextlib.ExitStack() as stack:
        source: IO[Any]
        if isinstance(file, str | os.PathLike):
            source = stack.enter_context(open(file, "rb"))
            if source.seekable():
                yield source
                return
        else:
            source = _checked(file, "read")
        copy = stack.enter_context(tempfile.TemporaryFile())
        while chunk := source.read(_CHUNK):
            copy.write(chunk.encode() if isinstance(chunk, str) else chunk)
        yield copy


def _checked(file: IO[Any], method: str) -> IO[Any]:
    if not hasattr(file, method):
        raise ValueError(f"file must be a path or an open file, not {type(file).__name__}")
    return file
