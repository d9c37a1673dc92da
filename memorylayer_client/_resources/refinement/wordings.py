"""The request bodies that one record has had in this release, in earlier ones and in Go.

The server replays an operation only for the very same request. To recognise a record that another
release stored, `append` therefore has to send it in that release's wording.
"""

from collections.abc import Callable

from ..._core.revisions import Json
from .rules import portable_content


def current_wording(body: Json) -> Json:
    """Return a record's body with its edits worded as Go reads them."""
    return _with_each_edit(body, _portable_content)


def earlier_wordings(body: Json, sent: Json) -> list[Json]:
    """Return the other bodies that 0.2, Go or 0.1 may have sent, each once and without `sent`."""
    of_0_1 = _with_each_edit(body, _snapshots_of_0_1)
    wordings = [sent]
    for wording in (current_wording(body), body, of_0_1, _with_each_edit(of_0_1, _reversal_of_0_1)):
        if wording not in wordings:
            wordings.append(wording)
    return wordings[1:]


def _with_each_edit(body: Json, new_fields: Callable[[Json], Json]) -> Json:
    return body | {"edits": [edit | new_fields(edit) for edit in body["edits"]]}


def _portable_content(edit: Json) -> Json:
    content = edit["content"]
    return {"content": content and portable_content(edit["resource_kind"], edit["action"], content)}


def _snapshots_of_0_1(edit: Json) -> Json:
    """Return an edit's snapshots without the fields that 0.1 left out of their content."""
    left_out = ("metadata", "refinement_metadata", "schema_version")
    return {
        side: snapshot | {"content": {k: v for k, v in content.items() if k not in left_out}}
        for side in ("before", "after")
        if (snapshot := edit[side]) and (content := snapshot["content"])
    }


def _reversal_of_0_1(edit: Json) -> Json:
    """Return an edit's content as `Mutation.reverse` worded it in 0.1."""
    content = {
        "metadata" if field == "refinement_metadata" else field: value
        for field, value in (edit["content"] or {}).items()
        if (field, value) != ("schema_version", 1)
    }
    return {"content": content or edit["content"]}
