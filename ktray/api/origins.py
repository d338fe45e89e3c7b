"""Keeps other sites' pages from using a server that has no key.

A page can send a POST to any address, and the browser then names the page in `Origin`. A page can also point its own
host name at 127.0.0.1 (DNS rebinding). It then counts as the server's own origin, and only `Host` gives it away.
"""

import ipaddress
import re
import socket
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ktray.api import page
from ktray.api.access import route_path
from ktray.api.errors import ApiError, quoted

# The web views of desktop apps, which need CORS headers as a browser does. No web page can have such an origin.
APP_ORIGINS = r"(app|file|tauri|vscode-webview|vscode-file)://.*|https?://tauri\.localhost"

_WEB_SCHEMES = ("", "http", "https", "ftp", "ipfs", "ipns")  # a sandboxed page's origin is "null", with no scheme
_PRIVATE_NAME = re.compile(r"[^.]*|.*\.(localhost|local|internal|home\.arpa|svc)")  # which nobody can register
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
_PAGE_HEADER = "x-ktray-page"


class RefuseOtherSites:
    def __init__(self, app: ASGIApp, allowed: Collection[str], refuse: Callable[[Scope, ApiError], Response]) -> None:
        """`allowed` has the origins of `--cors-origins`."""
        self._app, self._allowed, self._refuse = app, allowed, refuse
        self._own_names = {socket.gethostname().lower(), *(_parts(origin)[1] for origin in allowed)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not (stranger := self._stranger(scope)):
            return await self._app(scope, receive, send)
        message = (
            f"this server has no API key, so it refuses {stranger}; "
            "start it with a key, or with that site in --cors-origins"
        )
        await self._refuse(scope, ApiError(message, code="forbidden_site", status=403))(scope, receive, send)

    def _stranger(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        if not self._is_own_host(host := headers.get("host", ""), scope, headers):
            return f"requests for the host {quoted(host)}"
        # The page's scripts are fetched with an `Origin`, which behind a proxy need not match `Host`.
        origin = None if route_path(scope) in page.FILES else headers.get("origin")
        if origin and not self._is_own_origin(origin, headers):
            return f"requests from pages of {quoted(origin)}"
        return None

    def _is_own_host(self, host: str, scope: Scope, headers: Headers) -> bool:
        address, own_port = scope.get("server") or ("", None)
        if not _is_loopback(address):  # on a network, a server may have any name
            return True
        _, name, port = _parts(f"//{host}")
        if name in self._own_names or _PRIVATE_NAME.fullmatch(name) or _address(name):
            return True
        # What remains is a reverse proxy that passes its own name on. A rebinding page can send neither HTTP/1.0 nor
        # `Via`. It can forge the other headers, but its `Host` then has this server's port, as it connects directly.
        if scope.get("http_version") == "1.0" or "via" in headers:
            return True
        is_other_port = own_port not in ([port] if port else [80, 443])
        return is_other_port and any(header in headers for header in _FORWARDING_HEADERS)

    def _is_own_origin(self, origin: str, headers: Headers) -> bool:
        # Behind a proxy that rewrites `Host`, these show that the page came from the same address. Another site's
        # page cannot set the first, and would need a preflight's consent to set the second.
        if headers.get("sec-fetch-site") == "same-origin" or _PAGE_HEADER in headers or origin in self._allowed:
            return True
        scheme, name, _ = _parts(origin)
        if scheme not in _WEB_SCHEMES:  # a desktop app or a browser extension
            return True
        hosts = [_parts(f"//{headers.get(header, '')}")[1] for header in ("host", "x-forwarded-host")]
        return bool(name) and (name in hosts or _is_loopback(name) or f".{name}".endswith(".localhost"))


def _parts(url: str) -> tuple[str, str, int | None]:
    """Its scheme, host name and port. What cannot be parsed gets a name that nothing matches."""
    try:
        parts = urlsplit(url)
        return parts.scheme, (parts.hostname or "").removesuffix("."), parts.port
    except ValueError:
        return "", "malformed.invalid", None


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_loopback(name: str) -> bool:
    """A connection to 0.0.0.0 also reaches this machine."""
    address = _address(name)
    return bool(address and (address.is_loopback or address.is_unspecified))
