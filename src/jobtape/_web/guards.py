"""Checking who may ask. Other users share this host, and other sites share the browser."""

import hashlib
import hmac
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
]

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class AccessGuard:
    """`own_names` are this server's. `proxy_names` are those that the user has vouched for."""

    def __init__(self, token: str, own_names: Collection[str], proxy_names: Collection[str]) -> None:
        self._token = token
        self._cookie = hashlib.sha256(f"jobtape cookie {token}".encode()).hexdigest()
        self._proxy_names = {_host_in(f"//{name}") or name for name in proxy_names}
        self._names = {*_LOOPBACK, *map(str.lower, own_names), *self._proxy_names}

    def check_host(self, request: HTTPConnection) -> None:
        """Refuses a name that another site has pointed at this address. Any port will do, as a tunnel changes it."""
        name = _host_in(f"//{request.headers.get('host', '')}")
        if name not in self._names and name != request.scope["server"][0]:
            raise HTTPException(403, f"this server does not answer to {name!r}; see jobtape serve --allow-host")

    def check_origin(self, request: HTTPConnection) -> None:
        """Browsers send cookies to any port, so another user's page on this host is a stranger too."""
        origin = request.headers.get("origin")
        is_own = origin is None or origin.partition("://")[2].lower() == request.headers.get("host", "").lower()
        is_allowed = is_own or _host_in(origin or "") in self._proxy_names
        if not is_allowed or request.headers.get("sec-fetch-site") not in (None, "none", "same-origin"):
            raise HTTPException(403, "this server does not answer other sites' pages")

    def check_token(self, request: HTTPConnection) -> None:
        header = request.headers.get("x-ray-authorization") or request.headers.get("authorization", "")
        scheme, _, token = header.partition(" ")
        if scheme.lower() == "bearer" and self.is_token(token.strip()):
            return
        # A proxy may add a Bearer token of its own, and servers under other paths may have cookies of the same name.
        cookies = (
            cookie.strip().partition("=")[2] for cookie in ";".join(request.headers.getlist("cookie")).split(";")
        )
        if any(_equals(cookie, self._cookie) for cookie in cookies):
            return
        if scheme.lower() == "bearer":
            raise HTTPException(403, "that is not this server's token")
        message = "this needs the token that jobtape serve printed, as in: Authorization: Bearer TOKEN"
        raise HTTPException(401, message, {"www-authenticate": "Bearer"})

    def is_token(self, text: str) -> bool:
        return _equals(text, self._token)

    def cookie_for(self, request: HTTPConnection) -> str:
        """The cookie has no Path, so the browser keeps it to the page's folder, whatever prefix a proxy adds."""
        port = request.headers.get("host", "").rpartition(":")[2]
        is_secure = request.headers.get("x-forwarded-proto") == "https"
        name = f"jobtape-{port}" if port.isdecimal() else "jobtape"
        return f"{name}={self._cookie}; HttpOnly; SameSite=Strict{'; Secure' * is_secure}"


def _equals(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _host_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
