"""Tools for testing transports, and programs that use this package. They need no test runner."""

from .._core.exports import export_as as _export_as
from ._conformance import TransportCheckError, check_transport
from ._faults import Fault, FaultyTransport

__all__ = ["Fault", "FaultyTransport", "TransportCheckError", "check_transport"]
_export_as(__name__, globals())
