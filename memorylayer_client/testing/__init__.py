"""Tools for testing transports, and programs that use this package. They need no test runner."""

from .faults import FaultyTransport

__all__ = ["FaultyTransport"]
