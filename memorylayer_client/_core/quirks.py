"""Every place where only the wording of a reply tells what the server meant.

The server gives one status to several causes and sends no error codes. When a new version rewords
an error, this is the file to change.
"""

import re

from .._errors import APIError, ConflictError, InvalidRequestError, NotFoundError, ServerError

APPEND_REFUSAL = "Failed to append messages"

_GARBLED_RECORD = r"\d+ validation errors? for (Workspace|ChatThread)\n"
_FAILED_CHANGE = r"Failed to (replace|update|delete|restore) (\w+ )?(memory|skill)"


def is_unknown_route(status: int, detail: str | None) -> bool:
    """Whether a reply says that the route is missing. A missing resource is named in `detail`."""
    return status == 404 and (detail is None or detail.lower().strip(".") == "not found")


def is_missing_workspace(error: BaseException) -> bool:
    """Whether a 404 is about the workspace, and not about something in it."""
    return isinstance(error, NotFoundError) and "workspace not found" in error.detail.lower()


def is_refused_workspace(error: APIError) -> bool:
    """Whether a workspace was not created. A lost race and a lack of rights are the same 500."""
    return error.status in (403, 409) or error.detail == "Failed to create workspace"


def is_missing_user(error: APIError) -> bool:
    """Whether a 401 is the server's own, for a request with no user, and not a proxy's."""
    return "require an authenticated user identity" in error.detail


def is_missing_thread(error: BaseException) -> bool:
    """Whether a 404 says that the thread is not there, and is not about one of its messages."""
    is_named = isinstance(error, NotFoundError) and error.detail.startswith("Thread ")
    return is_named or is_missing_workspace(error)


def is_missing_row(error: BaseException) -> bool:
    """Whether a 404 is about one message of a thread that exists."""
    return isinstance(error, NotFoundError) and error.detail.startswith("Message ")


def is_refused_append(error: BaseException) -> bool:
    """Whether an append failed inside the server. A taken row id looks like any other failure."""
    return isinstance(error, ServerError) and error.detail == APPEND_REFUSAL


def is_failed_page(error: BaseException) -> bool:
    """Whether a page of messages failed inside the server, as when one row cannot be read."""
    return isinstance(error, ServerError) and error.detail == "Failed to get messages"


def is_garbled_record(error: BaseException) -> bool:
    """Whether another client's rollback cut into a read, which the server reports as bad input."""
    return isinstance(error, APIError) and re.match(_GARBLED_RECORD, error.detail) is not None


def is_unparsed_body(status: int, body: bytes) -> bool:
    """Whether a reply says that the request's body was not JSON, so that no route ran."""
    broken_syntax = status == 422 and b'"type":"json_invalid"' in body
    return broken_syntax or (status == 400 and b"There was an error parsing the body" in body)


def is_stale_sequence(error: BaseException) -> bool:
    """Whether an observation was refused because its sequence has not grown."""
    return isinstance(error, InvalidRequestError) and "sequence must advance" in error.detail


def is_failed_recall(error: BaseException) -> bool:
    """Whether a search failed inside the server, as when its workspace is missing."""
    return isinstance(error, ServerError) and error.detail == "Failed to recall memories"


def is_failed_memory_delete(error: BaseException) -> bool:
    """Whether a memory's delete failed inside the server, as when another record refers to it."""
    return isinstance(error, ServerError) and error.detail == "Failed to delete memory"


def is_failed_change(error: BaseException) -> bool:
    """Whether a change to a memory or a skill failed inside the server, as after a torn write."""
    return isinstance(error, ServerError) and re.match(_FAILED_CHANGE, error.detail) is not None


def is_failed_purge(error: BaseException) -> bool:
    """Whether a workspace's delete failed inside the server, as when a rollback cut into it."""
    return isinstance(error, ServerError) and error.detail == "Failed to delete workspace"


def is_spent_idempotency_key(error: BaseException) -> bool:
    """Whether a 409 is about the idempotency key, and not the resource's own key."""
    return isinstance(error, ConflictError) and error.detail.startswith("idempotency key ")
