"""Where the server is: its address, its certificates, and any proxy in between."""

import base64
import contextlib
import ipaddress
import ssl
import urllib.request

import httpx

from .inflating import ACCEPT_ENCODING

_NO_PROXY = None, None


class Endpoint:
    """The settings for reaching a server. It holds no connection, so any loop may use it."""

    def __init__(self, base_url: str, *, verify: ssl.SSLContext | bool, trust_env: bool) -> None:
        url = _parse(base_url)
        self.base: str = str(url.copy_with(userinfo=b"")).rstrip("/")
        self.basic_auth: dict[str, str] = _basic_auth(url)
        self.default_headers: dict[str, str] = {
            "host": url.netloc.decode(),
            "user-agent": "memorylayer-async-client",
            **ACCEPT_ENCODING,
        }
        proxy, setting = _proxy_for(url) if trust_env else _NO_PROXY
        self.proxy: str | None = proxy
        self.proxy_setting: str | None = setting
        # Loading the certificate store takes 25 ms or more, and plain HTTP has no use for it.
        self.tls: ssl.SSLContext = (
            httpx.create_ssl_context(verify=verify, trust_env=trust_env)
            if url.scheme == "https"
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )


def _parse(base_url: str) -> httpx.URL:
    # The URL may hold a password, so no message repeats it.
    advice = "base_url must look like http://host:port or https://host/prefix, with no query"
    try:
        url = httpx.URL(str(base_url).strip())
    except httpx.InvalidURL:
        raise ValueError(advice) from None
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise ValueError(advice)
    return url


def _basic_auth(url: httpx.URL) -> dict[str, str]:
    if not url.userinfo:
        return {}
    token = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    return {"authorization": f"Basic {token}"}


def _proxy_for(url: httpx.URL) -> tuple[str | None, str | None]:
    """The environment's proxy for `url`, and the name of the variable that gives it."""
    proxies = urllib.request.getproxies()
    scheme = url.scheme if proxies.get(url.scheme) else "all"
    proxy = proxies.get(scheme)
    if (
        not proxy
        or any(map(urllib.request.proxy_bypass, (url.host, url.netloc.decode())))
        or any(_exempts(entry.strip(), url) for entry in proxies.get("no", "").split(","))
    ):
        return _NO_PROXY
    return proxy if "://" in proxy else f"http://{proxy}", f"{scheme.upper()}_PROXY"


def _exempts(entry: str, url: httpx.URL) -> bool:
    """The forms of a `NO_PROXY` entry that httpx knows and urllib does not."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False)
    scheme, _, host = entry.lower().partition("://")
    return entry == "*" or (
        scheme in (url.scheme, "all") and host.rstrip("/") in (url.host, url.netloc.decode())
    )
