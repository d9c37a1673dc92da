"""The error for importing a module whose optional dependencies are not installed."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = f'{error}. This module needs an extra: pip install "/path/to/clone[{extra}]"'
        raise ImportError(advice, name=error.name) from error
