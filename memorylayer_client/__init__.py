"""A typed async client for MemoryLayer that stores each message once and in order."""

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
from ._follow.events import (
    FollowReset,
    MessageAdded,
    MessageRemoved,
    MessageUpdated,
    ThreadRemoved,
    ThreadUpdated,
)
from ._memory.hits import MemoryHit
from ._memory.recaller import Recaller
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
from ._reply.block import Reply
from ._resources.catalog import Catalog, CatalogProvider, McpServer, Skill
from ._resources.prompt_notes import PromptNote, PromptNoteProvider
from ._resources.refinement.editor import RefinementResourceEditor
from ._resources.refinement.models import (
    AppendResult,
    Edit,
    Evidence,
    ExternalReference,
    Mutation,
    Refinement,
    RefinementRecord,
    ResourceSnapshot,
)
from ._resources.refinement.records import RefinementRecordStore
from ._resources.specifications import AgentSpecification, AgentSpecificationProvider
from ._resources.views.bindings import WorkspaceBindingValidator
from ._resources.views.models import ExecutionBinding, VcsState, ViewObservation, WorkspaceView
from ._resources.views.publisher import WorkspaceViewPublisher
from ._store import Store
from ._threads.records import Thread
from ._transcript.write.result import SaveResult
from ._transport.credentials import ApiKey
from ._transport.http import HttpTransport
from ._transport.protocol import Authority, Request, Response, Transport
from ._transport.proxy import ProxyRequest, ProxyTransport
from ._version import __version__ as __version__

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
    "Reply",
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
