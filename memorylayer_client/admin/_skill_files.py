"""Reading and writing a skill's files, in the form that an export's records have."""

import base64
import hashlib

import attrs

from .._core.api import Api
from .._core.ids import path_segment
from .._core.replies import ignore, refusal
from .._core.retry import retrying
from .._core.revisions import Json
from .._core.rollbacks import RolledBackError, until_kept
from .._transport.protocol import Request

_ROUTE = "/v1/skills/{skill_id}/files"


def encoded_path(path: str) -> str:
    """Return a file's path for a URL. Raise `ValueError` if it would name another route."""
    return "/".join(path_segment("each part of a file's path", part) for part in path.split("/"))


def _request(api: Api, method: str, skill_id: str, path: str, body: Json | None = None) -> Request:
    request = api.request(method, _ROUTE, skill_id, body=body)
    route = _ROUTE + "/{file_path}"
    return attrs.evolve(request, path=f"{request.path}/{encoded_path(path)}", route=route)


async def list_files(api: Api, skill_id: str) -> dict[str, Json]:
    """Return the server's description of each of a skill's files, by path."""
    request = api.request("GET", _ROUTE, skill_id)
    return await api.call(request, lambda reply: {raw["path"]: raw for raw in reply["files"]})


async def read_file(api: Api, skill_id: str, listed: Json) -> Json:
    request = _request(api, "GET", skill_id, listed["path"])

    async def attempt() -> bytes:
        response = await api.transport.send(request)  # The reply is the file, and not JSON.
        if response.status != 200:
            raise refusal(request, response)
        return response.body

    content = base64.b64encode(await retrying(api.retry, f"GET {request.path}", attempt)).decode()
    return {"path": listed["path"], "mime_type": listed["mime_type"], "base64": content}


def content_hash(file: Json) -> str:
    try:
        return hashlib.sha256(base64.b64decode(file["base64"], validate=True)).hexdigest()
    except ValueError as error:
        raise ValueError(f"file {file['path']!r} is not in base64 ({error})") from None


async def write_file(api: Api, skill_id: str, file: Json) -> None:
    # The server refuses empty text, and a line break is base64 for no bytes too.
    body = {"content_b64": file["base64"] or "\n", "mime_type": file["mime_type"]}
    request = _request(api, "PUT", skill_id, file["path"], body)

    async def attempt() -> None:
        await api.call(request, ignore)
        if file["path"] not in await list_files(api, skill_id):
            raise RolledBackError(request)

    await until_kept(api, f"PUT {request.path}", attempt)
