"""A typed async client for MemoryLayer that stores each message once and in order."""

import importlib as _importlib
import typing as _typing

from ._core.api import Unset
from ._core.exports import export_as as _export_as
from ._core.paging import Page, Pager
from ._core.retry import Retry
from ._errors import (
    APIError,
    AuthenticationError,
    BindingError,
    ConflictError,
    DecodeError,
    InvalidRequestError,
    MemoryLayerError,
    NotFoundError,
    PageLimitError,
    PayloadTooLargeError,
    PermissionDeniedError,
    PreconditionFailedError,
    RateLimitError,
    ReplyTooLargeError,
    ServerError,
    StaleHistoryError,
    StaleObservationError,
    TransportError,
    UnknownRouteError,
    UnreadableMessageError,
)
from ._messages.message import ChatMessage, MessageAddress, MessageRef
from ._messages.parts import (
    ApprovalRequestPart,
    CitationPart,
    ControlPart,
    DynamicPart,
    FeedbackPart,
    FilePart,
    ImagePart,
    Part,
    ReasoningPart,
    SubagentPart,
    TextPart,
    TodoItem,
    TodoPart,
    ToolCallPart,
    ToolFailure,
    ToolResultPart,
    UnknownPart,
)
from ._store import Store
from ._threads.records import Thread
from ._transcript.result import SaveResult
from ._transport.credentials import ApiKey
from ._transport.http import HttpTransport
from ._transport.protocol import Authority, Request, Response, Transport

__version__ = "0.2.0"

__all__ = [
    "APIError",
    "AgentSpecification",
    "AgentSpecificationProvider",
    "ApiKey",
    "AppendResult",
    "ApprovalRequestPart",
    "AuthenticationError",
    "Authority",
    "BindingError",
    "Catalog",
    "CatalogProvider",
    "ChatMessage",
    "CitationPart",
    "ConflictError",
    "ControlPart",
    "DecodeError",
    "DynamicPart",
    "Edit",
    "Evidence",
    "ExecutionBinding",
    "ExternalReference",
    "FeedbackPart",
    "FilePart",
    "FollowReset",
    "HttpTransport",
    "ImagePart",
    "InvalidRequestError",
    "McpServer",
    "MemoryHit",
    "MemoryLayerError",
    "MessageAdded",
    "MessageAddress",
    "MessageRef",
    "MessageRemoved",
    "MessageUpdated",
    "Mutation",
    "NotFoundError",
    "Page",
    "PageLimitError",
    "Pager",
    "Part",
    "PayloadTooLargeError",
    "PermissionDeniedError",
    "PreconditionFailedError",
    "PromptNote",
    "PromptNoteProvider",
    "ProxyRequest",
    "ProxyTransport",
    "RateLimitError",
    "ReasoningPart",
    "Recaller",
    "Refinement",
    "RefinementRecord",
    "RefinementRecordStore",
    "RefinementResourceEditor",
    "ReplyTooLargeError",
    "Request",
    "ResourceSnapshot",
    "Response",
    "Retry",
    "SaveResult",
    "ServerError",
    "Skill",
    "StaleHistoryError",
    "StaleObservationError",
    "Store",
    "SubagentPart",
    "TextPart",
    "Thread",
    "ThreadRemoved",
    "ThreadUpdated",
    "TodoItem",
    "TodoPart",
    "ToolCallPart",
    "ToolFailure",
    "ToolResultPart",
    "Transport",
    "TransportError",
    "UnknownPart",
    "UnknownRouteError",
    "UnreadableMessageError",
    "Unset",
    "VcsState",
    "ViewObservation",
    "WorkspaceBindingValidator",
    "WorkspaceView",
    "WorkspaceViewPublisher",
]
_export_as(__name__, globals())

# A worker that only keeps transcripts does not pay for the other models at start-up.
if _typing.TYPE_CHECKING:
    from ._follow.events import *  # noqa: F403
    from ._other_clients import *  # noqa: F403
    from ._transport.proxy import *  # noqa: F403
else:

    def __getattr__(name):
        if name in __all__:
            for path in ("._follow.events", "._transport.proxy", "._other_clients"):
                if name in (module := _importlib.import_module(path, __name__)).__all__:
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
