"""A typed async client for MemoryLayer that stores each message once and in order."""

from ._agent_specifications import AgentSpecification, AgentSpecificationProvider
from ._catalog import Catalog, CatalogProvider, McpServer, Skill
from ._chat.follow import MessageAdded, MessageRemoved
from ._chat.history import SaveResult
from ._chat.message import ChatMessage, MessageAddress, MessageRef
from ._chat.parts import (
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
from ._chat.store import Store
from ._chat.threads import Thread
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
    StaleObservationError,
    TransportError,
    UnknownRouteError,
    UnreadableMessageError,
)
from ._prompt_notes import PromptNote, PromptNoteProvider
from ._recall import MemoryHit, Recaller
from ._refinement.editor import RefinementResourceEditor
from ._refinement.models import (
    AppendResult,
    Edit,
    Evidence,
    ExternalReference,
    Mutation,
    Refinement,
    RefinementRecord,
    ResourceSnapshot,
)
from ._refinement.records import RefinementRecordStore
from ._transport.http import HttpTransport
from ._transport.protocol import Authority, Request, Response, Transport
from ._transport.proxy import ProxyRequest, ProxyTransport
from ._views.bindings import WorkspaceBindingValidator
from ._views.models import ExecutionBinding, VcsState, ViewObservation, WorkspaceView
from ._views.publisher import WorkspaceViewPublisher

__all__ = [
    "APIError",
    "AgentSpecification",
    "AgentSpecificationProvider",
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
    "StaleObservationError",
    "Store",
    "SubagentPart",
    "TextPart",
    "Thread",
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
    "VcsState",
    "ViewObservation",
    "WorkspaceBindingValidator",
    "WorkspaceView",
    "WorkspaceViewPublisher",
]
