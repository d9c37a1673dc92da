"""The clients other than Store, and their models, which the package loads on first use."""

from ._agent_specifications import AgentSpecification, AgentSpecificationProvider
from ._catalog import Catalog, CatalogProvider, McpServer, Skill
from ._core.exports import export_as
from ._memory.hits import MemoryHit
from ._memory.recaller import Recaller
from ._prompt_notes import PromptNote, PromptNoteProvider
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
from ._views.bindings import WorkspaceBindingValidator
from ._views.models import ExecutionBinding, VcsState, ViewObservation, WorkspaceView
from ._views.publisher import WorkspaceViewPublisher

__all__ = [
    "AgentSpecification",
    "AgentSpecificationProvider",
    "AppendResult",
    "Catalog",
    "CatalogProvider",
    "Edit",
    "Evidence",
    "ExecutionBinding",
    "ExternalReference",
    "McpServer",
    "MemoryHit",
    "Mutation",
    "PromptNote",
    "PromptNoteProvider",
    "Recaller",
    "Refinement",
    "RefinementRecord",
    "RefinementRecordStore",
    "RefinementResourceEditor",
    "ResourceSnapshot",
    "Skill",
    "VcsState",
    "ViewObservation",
    "WorkspaceBindingValidator",
    "WorkspaceView",
    "WorkspaceViewPublisher",
]
export_as("memorylayer_client", globals())
