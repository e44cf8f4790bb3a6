"""An HTTP or HTTPS URL as a source, with its redirects, cookies, resuming, proxies and guard against metadata."""

import base64
import contextlib
import email.utils
import functools
import ipaddress
import os
import re
import socket
import ssl
import urllib.request
from collections.abc import Generator, Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, responses
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from jobtape._base.errors import describe
from jobtape._base.units import KIB
from jobtape._inputs.errors import MISSING_INPUT, NETWORK, PERMISSION_DENIED, StagingFailed, StartOver, TransientError
from jobtape._inputs.progress import Cancellation
from jobtape._inputs.sources import CHUNK_BYTES, FILE, SourceItem
from jobtape._inputs.spec import WEB_SCHEMES, Input

if TYPE_CHECKING:
    from http.cookiejar import CookieJar

_TLS_RECORD_BYTES = 16 * KIB  # A read gives one record at most, and asking for more costs an mmap each time.
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_SIGNING_FIELDS = r"(?i)(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|signature|expires|policy|key-pair-id|sig|s[et])="

_CONNECT_S = 10.0
_SILENCE_S = 30.0
_METADATA_NETWORKS = tuple(map(ipaddress.ip_network, ("169.254.0.0/16", "fd00:ec2::/32", "100.100.100.200/32")))
_LEFT_AS_TYPED = "%/:=&?~+!$,;'@()*[]"


class WebSource:
    def __init__(self, wanted: Input, credentials: str, cancellation: Cancellation) -> None:
        self._url = url = urlsplit(wanted.source)
        self._is_pinned = wanted.sha256 is not None
        self._cancellation = cancellation
        self._client = _HttpClient(cancellation, may_ask_metadata=credentials == "instance")
        self._cookies = _Cookies()
        self._answers_head = True
        self._versions: list[str | None] = []
        self._reading: str | None = None
        # A URL that is signed afresh for each task still names one file.
        query = [field for field in url.query.split("&") if not re.match(_SIGNING_FIELDS, field)]
        is_signed = re.search(r"(?i)(^|&)(x-amz-|x-goog-)?sig(nature)?=", url.query)
        self.identity = repr((_origin(url), url.username, url.path, query if is_signed else url.query))

    def list_items(self) -> list[SourceItem]:
        item, is_racy = self._ask()
        if is_racy and not self._is_pinned:
            self._cancellation.sleep(1)
            item, is_racy = self._ask()
        if item.version not in self._versions[-1:]:
            self._versions.append(item.version)
        has_random_tags = len(self._versions) > 2  # Some servers make up a tag for each answer.
        return [item._replace(version=None) if is_racy or has_random_tags else item]

    def read(self, item: SourceItem, offset: int) -> Generator[bytes, None, None]:
        if offset and not self._reading:
            raise StartOver("the connection kept breaking, and the server gives no way to resume", NETWORK)
        resume = {"Range": f"bytes={offset}-", "If-Range": str(self._reading)} if offset else {}
        with self._open("GET", resume) as response:
            is_rest = response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")
            if not offset or response.status != 416:
                _check(response)
            if offset and not (response.status == 206 and is_rest and _validator(response) in (None, self._reading)):
                raise StartOver("the connection kept breaking, and the server would not resume", NETWORK)
            if not offset:
                self._reading = _validator(response)
            size = _whole_size(response)
            chunk_bytes = _TLS_RECORD_BYTES if self._url.scheme == "https" else CHUNK_BYTES
            while chunk := response.read1(chunk_bytes):
                offset += len(chunk)
                yield chunk
            self._cancellation.check()  # Cutting the connection looks like its end.
            if offset < (size if size is not None else item.size or 0):
                raise TransientError("the connection was closed before the end")

    def _ask(self) -> tuple[SourceItem, bool]:
        if self._answers_head:
            with self._open("HEAD", {}) as response:
                if response.status == 200:
                    return _describe(response)
            self._answers_head = False  # A signed URL is good for GET alone, and some servers know no HEAD.
        with self._open("GET", {"Range": "bytes=0-0"}) as response:
            if response.status == 416:
                return SourceItem("", version="empty"), False
            _check(response)
            return _describe(response)

    @contextlib.contextmanager
    def _open(self, method: str, headers: dict[str, str]) -> Iterator[HTTPResponse]:
        url = self._url
        for _ in range(_MAX_REDIRECTS + 1):
            login = _login_header("Authorization", self._url if _origin(url) == _origin(self._url) else url)
            with self._client.request(method, url, headers | login | self._cookies.header_for(url)) as response:
                self._cookies.take(url, response)
                if response.status not in _REDIRECTS or not (location := response.headers.get("Location")):
                    yield response
                    return
            url = self._follow(url, location)
        raise StagingFailed(f"it redirects more than {_MAX_REDIRECTS} times", NETWORK)

    def _follow(self, url: SplitResult, location: str) -> SplitResult:
        with contextlib.suppress(ValueError):
            # Headers are read as Latin-1, so this gives back the bytes that were sent.
            target = urlsplit(urljoin(url.geturl(), quote(location, _LEFT_AS_TYPED + "#", "latin-1")))
            if (url.scheme, target.scheme) == ("https", "http") and not self._is_pinned:
                raise StagingFailed("it redirects from HTTPS to plain HTTP; add #sha256=HEX to allow that", NETWORK)
            if target.scheme in WEB_SCHEMES and target.hostname and target.port != 0:
                return target
        raise StagingFailed("it redirects to what is not an HTTP URL", NETWORK)


class _Cookies:
    """The cookies that one source's servers have set. They stay in memory, and go only where a browser's would."""

    def __init__(self) -> None:
        self._jar: CookieJar | None = None

    def take(self, url: SplitResult, response: HTTPResponse) -> None:
        if "Set-Cookie" in response.headers:
            from http.cookiejar import CookieJar

            self._jar = CookieJar() if self._jar is None else self._jar
            self._jar.extract_cookies(response, _request_for(url))

    def header_for(self, url: SplitResult) -> dict[str, str]:
        if self._jar is None:
            return {}
        self._jar.add_cookie_header(request := _request_for(url))
        return dict(request.unredirected_hdrs)


def _request_for(url: SplitResult) -> urllib.request.Request:
    return urllib.request.Request(url._replace(netloc=url.netloc.rpartition("@")[2]).geturl())


def _origin(url: SplitResult) -> tuple[str, str | None, int | None]:
    return url.scheme, url.hostname, url.port


def _check(response: HTTPResponse) -> None:
    if (status := response.status) in (200, 203, 206):
        return
    message = f"the server answered {status} {responses.get(status, '')}".rstrip()
    if status in (408, 429) or status >= 500:
        wait = response.headers.get("Retry-After", "")
        raise TransientError(message, float(wait) if wait.isdecimal() else 0)
    raise StagingFailed(message, PERMISSION_DENIED if status in (401, 403, 407) else MISSING_INPUT)


def _describe(response: HTTPResponse) -> tuple[SourceItem, bool]:
    """Describes the file, and says whether its version is the current second, which could hide another change."""
    tag, modified, size = response.headers.get("ETag"), response.headers.get("Last-Modified"), _whole_size(response)
    version = tag or (f"{modified} {size}" if modified else None)
    try:
        modified_ns = int(email.utils.parsedate_to_datetime(modified or "").timestamp()) * 10**9
    except (ValueError, OverflowError):
        modified_ns = None
    is_racy = not tag and modified is not None and modified == response.headers.get("Date")
    return SourceItem("", FILE, size, version, modified_ns), is_racy


def _validator(response: HTTPResponse) -> str | None:
    """Returns the value for If-Range, which must not be a weak tag."""
    tag = response.headers.get("ETag")
    return tag if tag and not tag.startswith("W/") else response.headers.get("Last-Modified")


def _whole_size(response: HTTPResponse) -> int | None:
    header = "Content-Range" if response.status == 206 else "Content-Length"
    size = response.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


class _HttpClient:
    """Sends requests over sockets that a cancellation cuts and that avoid cloud metadata services.

    It uses http.client, since urllib3 made a process's first request twice as slow and a cache hit a quarter slower.
    """

    def __init__(self, cancellation: Cancellation, may_ask_metadata: bool) -> None:
        self._cancellation = cancellation
        self._may_ask_metadata = may_ask_metadata

    @contextlib.contextmanager
    def request(self, method: str, url: SplitResult, headers: dict[str, str]) -> Iterator[HTTPResponse]:
        """Sends one request, and follows no redirect. A network error in the block becomes a StagingFailed."""
        proxy = _proxy_for(url)
        try:
            with contextlib.ExitStack() as stack:
                yield self._send(method, url, headers, proxy, stack)
        except (HTTPException, OSError, ValueError) as error:
            self._cancellation.check()
            raise _failure(f"the proxy {proxy.hostname}" if proxy else str(url.hostname), error) from None

    def _send(
        self,
        method: str,
        url: SplitResult,
        headers: dict[str, str],
        proxy: SplitResult | None,
        stack: contextlib.ExitStack,
    ) -> HTTPResponse:
        is_secure = url.scheme == "https"
        host, port = str(url.hostname).encode("idna").decode(), url.port or (443 if is_secure else 80)
        self._refuse_metadata(host)
        target = quote(url.path or "/", _LEFT_AS_TYPED) + (f"?{quote(url.query, _LEFT_AS_TYPED)}" if url.query else "")
        headers = headers | {"User-Agent": "jobtape", "Accept": "*/*", "Connection": "close"}
        address = (str(proxy.hostname), proxy.port or 80) if proxy else (host, port)
        trusted = map(os.getenv, ("SSL_CERT_FILE", "SSL_CERT_DIR"))
        connection = (
            HTTPSConnection(*address, context=_tls_context(*trusted)) if is_secure else HTTPConnection(*address)
        )
        stack.callback(connection.close)
        # http.client makes its socket with this hook. Ours can be cut while it connects or shakes hands.
        vars(connection)["_create_connection"] = lambda *_: self._connect(address, stack, is_proxy=bool(proxy))
        if proxy and is_secure:
            connection.set_tunnel(host, port, _login_header("Proxy-Authorization", proxy))
        elif proxy:
            headers |= _login_header("Proxy-Authorization", proxy)
            target = f"http://{url.netloc.rpartition('@')[2].encode('idna').decode()}{target}"
        connection.request(method, target, headers=headers)
        return stack.enter_context(connection.getresponse())

    def _connect(self, address: tuple[str, int], stack: contextlib.ExitStack, is_proxy: bool) -> socket.socket:
        failure = OSError("it has no address")
        for family, kind, protocol, _, place in socket.getaddrinfo(*address, type=socket.SOCK_STREAM):
            if not is_proxy:
                self._refuse_metadata(str(place[0]))
            try:
                # TLS takes over the socket that it is given, so it gets a duplicate.
                ours = stack.enter_context(socket.socket(family, kind, protocol))
                stack.enter_context(self._cancellation.on_cancel(functools.partial(ours.shutdown, socket.SHUT_RDWR)))
                self._cancellation.check()
                ours.settimeout(_CONNECT_S)
                ours.connect(place)
                self._cancellation.check()
                ours.settimeout(_SILENCE_S)
                return ours.dup()
            except OSError as error:
                failure = error
        raise failure

    def _refuse_metadata(self, address: str) -> None:
        if is_metadata_address(address) and not self._may_ask_metadata:
            message = f"{address} is a cloud's metadata address, which only --credentials instance may ask"
            raise StagingFailed(message, PERMISSION_DENIED)


def is_metadata_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return any((getattr(address, "ipv4_mapped", None) or address) in network for network in _METADATA_NETWORKS)


def _login_header(name: str, url: SplitResult) -> dict[str, str]:
    if url.username is None:
        return {}
    login = unquote_to_bytes(f"{url.username}:{url.password or ''}")
    return {name: f"Basic {base64.b64encode(login).decode()}"}


def _proxy_for(url: SplitResult) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    named = proxies.get(url.scheme) or proxies.get("all")
    if not named or urllib.request.proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    with contextlib.suppress(ValueError):
        proxy = urlsplit(named if "://" in named else f"http://{named}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return proxy
    raise StagingFailed(f"the proxy for {url.scheme} must be given as http://[USER:PASSWORD@]HOST:PORT", NETWORK)


@functools.cache
def _tls_context(*_trusted: str | None) -> ssl.SSLContext:
    """Returns a cached context, since loading the certificates takes longer than a cache hit."""
    return ssl.create_default_context()


def _failure(peer: str, error: Exception) -> StagingFailed:
    """Explains a network error. The server is not quoted, since it may repeat the URL."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return StagingFailed(f"its certificate is not trusted: {error.verify_message}; see SSL_CERT_FILE", NETWORK)
    if isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN:
        return StagingFailed(f"{peer}: {describe(error)}", NETWORK)
    if (text := str(error)).startswith("Tunnel connection failed: "):
        status = text.split()[3]
        if status.startswith("4"):
            return StagingFailed(f"{peer} answered {status}", PERMISSION_DENIED)
        return TransientError(f"{peer} answered {status}")
    if isinstance(error, TimeoutError):
        return TransientError(f"{peer}: no answer in time")
    return TransientError(
        f"{peer}: {describe(error) if isinstance(error, OSError) else 'its answer was garbled or cut short'}"
    )
