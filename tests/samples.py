"""Valid input for the clients, with room for a test to change what it is about."""

from datetime import UTC, datetime, timedelta

from memorylayer_client import (
    Edit,
    Evidence,
    ExecutionBinding,
    Refinement,
    VcsState,
    ViewObservation,
    WorkspaceView,
)

VIEW = WorkspaceView(view_id="main", kind="git_worktree", capabilities=["write", " read", "read"])
HOST = "us::alice::window-1"


def content(kind, text="one"):
    return {
        "prompt_note": {"title": "Tone", "content": text},
        "memory": {"content": text, "type": "semantic", "tags": ["a"]},
        "agent_specification": {"name": "Scout", "description": "Looks", "instructions": text},
        "skill": {"description": "Deploys", "body": text},
    }[kind] | {"metadata": {"source": text}}


def creation(kind, key="thing", **fields):
    fields = content(kind) | fields
    return Edit(action="create", resource_kind=kind, resource_key=key, reason="Why", content=fields)


def change(action, mutation, text="two"):
    kind, after = mutation.edit.resource_kind, mutation.after
    return Edit(
        action=action,
        resource_kind=kind,
        resource_key=after.resource_key,
        resource_id=after.resource_id,
        expected_etag=after.etag,
        reason="Why",
        content=content(kind, text) if action == "replace" else None,
    )


def refinement(key="r1", **fields):
    defaults = {
        "refinement_id": "tone",
        "phase": "proposal",
        "outcome": "proposed",
        "trigger": "feedback",
        "summary": "Be brief",
        "rationale": "Users asked",
        "expected_outcome": "Shorter replies",
        "evidence": [Evidence(kind="message", reference="m1", description="A complaint")],
        "edits": [creation("prompt_note")],
    }
    return Refinement(key=key, **defaults | fields)


def observation(sequence=1, **fields):
    defaults = {
        "observer_id": HOST,
        "generation": "boot-1",
        "tool_host_id": HOST,
        "execution_site": "client",
        "root_ref": "root-1",
        "vcs": VcsState(head_revision="abc"),
        "expires_at": datetime.now(UTC) + timedelta(minutes=5),
    }
    return ViewObservation(sequence=sequence, **defaults | fields)


def binding(workspace, **fields):
    defaults = {"view_id": "main", "tool_host_id": HOST, "execution_site": "client"}
    return ExecutionBinding(workspace_id=workspace, **defaults | {"root_ref": "root-1"} | fields)
