"""A connection pool made of one-connection httpx transports.

httpx's own pool spends more CPU on each request the longer its queue is, and after a storm of
asyncio cancellations it can keep every slot taken for good. A lane has no queue, and is thrown
away after any failure.
"""

import ssl
import urllib.request

import anyio
import httpx

# The server closes idle connections after 5 s, and reuse at that moment loses the request.
_LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=3.0)


def _proxy_from_environment(url: httpx.URL) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or any(map(urllib.request.proxy_bypass, (url.host, url.netloc.decode()))):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


class Lanes:
    """Hands out the lane used last, so that light traffic stays on one warm connection."""

    def __init__(self, url: httpx.URL, *, verify: ssl.SSLContext | bool, trust_env: bool) -> None:
        self._proxy = _proxy_from_environment(url) if trust_env else None
        # Loading the certificate store takes 25 ms or more, and plain HTTP has no use for it.
        self._context = (
            httpx.create_ssl_context(verify=verify, trust_env=trust_env)
            if url.scheme == "https"
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._closed = False

    def take(self) -> httpx.AsyncHTTPTransport:
        if self._idle:
            return self._idle.pop()
        return httpx.AsyncHTTPTransport(verify=self._context, limits=_LIMITS, proxy=self._proxy)

    async def release(self, lane: httpx.AsyncHTTPTransport, *, reusable: bool) -> None:
        if reusable and not self._closed:
            self._idle.append(lane)
        else:
            with anyio.CancelScope(shield=True):
                await lane.aclose()

    async def aclose(self) -> None:
        self._closed = True
        while self._idle:
            await self.release(self._idle.pop(), reusable=False)
