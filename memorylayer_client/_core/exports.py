"""Gives exported classes the paths that users import them by."""

from collections.abc import Mapping
from typing import Any


def export_as(module: str, namespace: Mapping[str, Any]) -> None:
    """Make tracebacks, reprs and pickles name `module` for the classes in `__all__`."""
    for name in namespace["__all__"]:
        if isinstance(kind := namespace[name], type):
            kind.__module__ = module
