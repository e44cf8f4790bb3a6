"""Checks a request's sender and its parameters. Other users share this host, and other sites the browser."""

import base64
import hashlib
import hmac
import importlib.resources
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from jobtape._base.errors import InvalidArgument, did_you_mean
from jobtape._format.names import STDOUT
from jobtape._format.records import STATES
from jobtape._reading.search.pattern import ViewerPattern
from jobtape._store.tape import StoredTape
from jobtape._web import limits

# The page has one script within it, which adds a slash to a prefix that lacks one. No file could be found without that.
_INDEX = importlib.resources.files("jobtape._web").joinpath("page/index.html").read_bytes()
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_INDEX.split(b"<script>")[1].split(b"</script>")[0]).digest()).decode()
_POLICY = (
    f"default-src 'none'; script-src 'self' 'sha256-{_SCRIPT_HASH}'; "
    "style-src 'self'; img-src 'self'; connect-src 'self'; "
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

_MAX_NUMBER = 1 << 62


class AccessGuard:
    """Admits a request by its host, origin and token. The user has vouched for `proxy_names`."""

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
        """Refuses other sites' pages, even on this host, since browsers send cookies to any port."""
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
            raise HTTPException(403, "that is not this server's token", {"www-authenticate": "Bearer"})
        message = "this needs the token that jobtape serve printed, as in: Authorization: Bearer TOKEN"
        raise HTTPException(401, message, {"www-authenticate": "Bearer"})

    def is_token(self, text: str) -> bool:
        return _equals(text, self._token)

    def cookie_for(self, request: HTTPConnection) -> str:
        # The cookie has no Path, so the browser keeps it to the page's folder, whatever prefix a proxy adds.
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


class Query:
    """A request's parameters. Each method checks the one that it returns."""

    def __init__(self, parameters: QueryParams, known: Collection[str]) -> None:
        self._parameters = parameters
        for name in parameters:
            if name not in known:
                raise InvalidArgument(f"there is no parameter {name!r} here{did_you_mean(name, known)}")

    def text(self, name: str) -> str | None:
        if len(self._parameters.getlist(name)) > 1:
            raise InvalidArgument(f"the parameter {name} can be given only once here")
        return self._parameters.get(name) or None

    def required(self, name: str) -> str:
        if (text := self.text(name)) is None:
            raise InvalidArgument(f"the parameter {name} is missing")
        return text

    def number(self, name: str) -> int | None:
        return None if (text := self.text(name)) is None else whole_number(name, text)

    def limit(self, usual: int, most: int, name: str = "limit") -> int:
        number = self.number(name)
        if number is not None and not 1 <= number <= most:
            raise InvalidArgument(f"{name} must be from 1 to {most}, not {number}")
        return number or usual

    def flag(self, name: str) -> bool:
        if (text := self.text(name)) not in (None, "0", "1", "false", "true"):
            raise InvalidArgument(f"{name} must be true or false, not {text!r}")
        return text in ("1", "true")

    def states(self) -> Collection[str]:
        """Returns the states that were asked for, or none if any will do."""
        states = self._parameters.getlist("state")
        for state in states:
            if state not in STATES:
                raise InvalidArgument(f"there is no state {state!r}; there are {', '.join(STATES)}")
        return states

    def words(self) -> tuple[str, ...]:
        return tuple((self.text("q") or "").casefold().split())

    def texts(self, name: str) -> tuple[str, ...]:
        """Returns the values of a parameter that may be given a few times."""
        texts = tuple(filter(None, self._parameters.getlist(name)))
        if len(texts) > limits.COLUMNS or any(len(text) > limits.PATTERN_CHARS for text in texts):
            raise InvalidArgument(f"{name} can be given {limits.COLUMNS} times, with {limits.PATTERN_CHARS} characters")
        return texts

    def stream(self, tape: StoredTape) -> str:
        tape.check_stream(name := self.text("stream") or STDOUT)
        return name

    def streams(self, tape: StoredTape) -> list[str]:
        names = list(dict.fromkeys(self._parameters.getlist("stream")))
        for name in names:
            tape.check_stream(name)
        return names or tape.stream_names()

    def position(self, name: str, streams: Collection[str]) -> list[int] | None:
        if (text := self.text(name)) is None:
            return None
        cursors = [whole_number(name, part) for part in text.split(",")]
        if len(cursors) != len(streams):
            raise InvalidArgument(f"{name} must have a cursor for each of {', '.join(streams)}, with commas between")
        return cursors

    def pattern(self, text: str) -> ViewerPattern:
        if len(text) > limits.PATTERN_CHARS:
            raise InvalidArgument(f"a pattern can have {limits.PATTERN_CHARS} characters, not {len(text)}")
        return ViewerPattern(text, self.flag("regex"))


def whole_number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and int(text) <= _MAX_NUMBER):
        raise InvalidArgument(f"{name} must be a whole number, not {text[:40]!r}")
    return int(text)
