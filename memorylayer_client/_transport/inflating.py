"""Decompressing a reply within a bound.

HTTP libraries inflate each chunk whole, through any number of layers, before its size can be
checked, and a few kilobytes can stand for gigabytes. So transports read the bytes as sent.
"""

import zlib

from .._errors import ReplyTooLargeError, TransportError
from .protocol import Response

ACCEPT_ENCODING = {"accept-encoding": "gzip"}

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def inflated(response: Response, limit: int) -> Response:
    encoding = response.headers.get("content-encoding", "").strip().lower()
    if encoding in ("", "identity") or not response.body:
        return response
    if encoding not in ("gzip", "deflate"):
        raise TransportError(
            f"the reply has the content encoding {encoding!r:.60}; only gzip is accepted",
            permanent=True,
        )
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        body = inflater.decompress(response.body, limit + 1)
    except zlib.error as error:
        raise TransportError(f"the reply is not valid {encoding}") from error
    if len(body) > limit:
        raise ReplyTooLargeError(limit)
    if not inflater.eof:
        raise TransportError(f"the reply's {encoding} was cut short")
    return Response(response.status, response.headers, body)
