"""Publishing a view and an observation of it, safely against retries and races."""

from typing import get_args

import attrs

from ..._core.api import Client
from ..._core.converter import decode, structure
from ..._core.ids import digest, path_segment
from ..._core.jsonable import MAX_INT64, jsonable
from ..._core.quirks import is_stale_sequence
from ..._core.revisions import MAX_PAGE, Collection, Json, retry_on_conflict
from ..._errors import (
    BindingError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    StaleObservationError,
)
from .bindings import validate_binding
from .models import ExecutionBinding, ExecutionSite, ViewKind, ViewObservation, WorkspaceView
from .routes import observations, views


def _check_arguments(view: WorkspaceView, seen: ViewObservation) -> None:
    for name, value in (("view_id", view.view_id), ("observer_id", seen.observer_id)):
        path_segment(name, value)
    names = (view.view_id, seen.observer_id, seen.generation, seen.tool_host_id or "-")
    times = [time for time in (seen.observed_at, seen.expires_at) if time is not None]
    if not all(name and name == name.strip() for name in names):
        raise ValueError("ids must not be blank, or have spaces around them")
    if view.kind not in get_args(ViewKind):
        raise ValueError(f"kind must be one of {get_args(ViewKind)}")
    if seen.execution_site not in (None, *get_args(ExecutionSite)):
        raise ValueError(f"execution_site must be one of {get_args(ExecutionSite)}")
    if (seen.tool_host_id is None) != (seen.execution_site is None):
        raise ValueError("give both tool_host_id and execution_site, or neither")
    if not 0 <= seen.sequence <= MAX_INT64:
        raise ValueError(f"sequence must not be negative, or over {MAX_INT64}")
    if any(time.tzinfo is None for time in times):
        raise ValueError("observed_at and expires_at need a time zone")
    if seen.expires_at is not None and seen.expires_at <= seen.observed_at:
        raise ValueError("expires_at must be later than observed_at")


async def _upsert_view(collection: Collection, wanted: Json) -> None:
    view_id = wanted["view_id"]
    head = await collection.find(view_id)
    if head is None:
        await collection.create(wanted, key=digest(wanted))
        return
    if head["deleted_at"]:
        head = (await collection.change("POST", view_id, "/restore", etag=head["etag"])).resource
    if any(head[field] != value for field, value in wanted.items()):
        body = {**wanted, "metadata": head["metadata"]}
        del body["view_id"]
        await collection.change("PUT", view_id, etag=head["etag"], body=body)


async def _latest_revisions(
    collection: Collection, seen: ViewObservation
) -> tuple[Json | None, Json | None]:
    """Return an observer's latest revision, and its latest one in the generation of `seen`."""
    try:
        # Unlike a GET, the history also gives the ETag of a deleted observation.
        newest = (await collection.revisions(seen.observer_id, page_size=1).page()).items
        if not newest:
            return None, None
        if newest[0]["generation"] == seen.generation:
            return newest[0], newest[0]
        history: list[Json] = []
        async for raw in collection.revisions(seen.observer_id, page_size=MAX_PAGE):
            history.append(raw)
            if raw["generation"] == seen.generation:
                return history[0], raw
            # Whatever has overtaken `seen` was observed after it. The full page allows for skew.
            if len(history) >= MAX_PAGE and _observation(raw).observed_at < seen.observed_at:
                break
    except NotFoundError:
        return None, None
    return next(iter(history), None), None


def _observation(raw: Json) -> ViewObservation:
    return decode(raw, ViewObservation, "the observation")


async def _put_observation(collection: Collection, wanted: Json, seen: ViewObservation) -> None:
    name = seen.observer_id
    latest, of_generation = await _latest_revisions(collection, seen)
    is_repeat = latest is not None and _observation(latest) == seen
    # The server compares sequences only within the latest generation. Without this check, a late
    # report from an earlier process would take the place of the present one's.
    if of_generation and of_generation["sequence"] >= seen.sequence and not is_repeat:
        detail = f"sequence {seen.sequence} does not follow {of_generation['sequence']}"
        path = f"/v1/workspaces/{collection.api.workspace}/views"
        raise StaleObservationError(None, detail, "PUT", path)
    etag = latest["etag"] if latest else None
    if latest and latest["deleted_at"]:
        etag = (await collection.change("POST", name, "/restore", etag=etag)).resource["etag"]
    elif latest and is_repeat:
        await collection.confirm(name, latest)
    if not is_repeat:
        body = {field: value for field, value in wanted.items() if field != "observer_id"}
        try:
            await collection.change("PUT", name, etag=etag, body=body)
        except InvalidRequestError as error:
            if not is_stale_sequence(error):
                raise
            # A racer got in first. Looking again shows whether it published this very observation.
            raise ConflictError(error.status, error.detail, error.method, error.path) from None


class WorkspaceViewPublisher(Client):
    """Tells the server which views this host has, and vets requests to bind to them."""

    async def publish(self, view: WorkspaceView, observation: ViewObservation) -> None:
        """Publish an observation of a view, and create the workspace and the view if need be.

        The view is written only if it differs or was deleted, and keeps its metadata. Publishing
        the latest observation again does nothing. Any other one whose sequence has not grown
        within its generation raises `StaleObservationError`.
        """
        api = self._api
        view_fields = jsonable(attrs.asdict(view), "view")
        fields = jsonable(attrs.asdict(observation), "observation")
        seen = structure(fields, ViewObservation)
        _check_arguments(structure(view_fields, WorkspaceView), seen)

        async def attempt() -> None:
            await _upsert_view(views(api), view_fields)
            await _put_observation(observations(api, view.view_id), fields, seen)

        await retry_on_conflict(api, f"publishing view {view.view_id!r}", attempt)

    async def authorize_binding(self, binding: ExecutionBinding, *, requester: str) -> None:
        """Raise `BindingError` unless the binding is valid and `requester` is its tool host.

        The error's `check` is `requester`, or one of `WorkspaceBindingValidator.validate`.
        """
        if not requester or requester != binding.tool_host_id:
            raise BindingError("only the tool host may ask for its binding", check="requester")
        await validate_binding(self._api, binding)
