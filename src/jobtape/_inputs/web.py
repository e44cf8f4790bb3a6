"""An HTTP or HTTPS URL as a source."""

import contextlib
import email.utils
import re
from collections.abc import Generator, Iterator
from http.client import HTTPResponse, responses
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from jobtape._base.units import KIB
from jobtape._inputs.cancel import Cancellation
from jobtape._inputs.connection import Client, basic_login
from jobtape._inputs.errors import MISSING_INPUT, NETWORK, PERMISSION_DENIED, StagingFailed, StartOver, TransientError
from jobtape._inputs.source import CHUNK_BYTES, FILE, Item
from jobtape._inputs.spec import WEB_SCHEMES, Input

_TLS_RECORD_BYTES = 16 * KIB  # A read gives one record at most, and asking for more costs an mmap each time.
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_SIGNING_FIELDS = r"(?i)(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|signature|expires|policy|key-pair-id|sig|s[et])="


class WebSource:
    def __init__(self, wanted: Input, credentials: str, cancellation: Cancellation) -> None:
        self._url = url = urlsplit(wanted.source)
        self._is_pinned = wanted.sha256 is not None
        self._cancellation = cancellation
        self._client = Client(cancellation, may_ask_metadata=credentials == "instance")
        self._answers_head = True
        self._versions: list[str | None] = []
        self._reading: str | None = None
        # A URL that is signed afresh for each task still names one file.
        query = [field for field in url.query.split("&") if not re.match(_SIGNING_FIELDS, field)]
        is_signed = re.search(r"(?i)(^|&)(x-amz-|x-goog-)?sig(nature)?=", url.query)
        self.identity = repr((_origin(url), url.username, url.path, query if is_signed else url.query))

    def look(self) -> list[Item]:
        item, is_racy = self._ask()
        if is_racy and not self._is_pinned:
            self._cancellation.sleep(1)
            item, is_racy = self._ask()
        if item.version not in self._versions[-1:]:
            self._versions.append(item.version)
        is_fickle = len(self._versions) > 2  # Some servers make up a tag for each answer.
        return [item._replace(version=None) if is_racy or is_fickle else item]

    def read(self, item: Item, offset: int) -> Generator[bytes, None, None]:
        if offset and not self._reading:
            raise StartOver("the connection kept breaking, and the server gives no way to resume", NETWORK)
        resume = {"Range": f"bytes={offset}-", "If-Range": str(self._reading)} if offset else {}
        with self._open("GET", resume) as response:
            is_rest = response.getheader("Content-Range", "").startswith(f"bytes {offset}-")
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

    def _ask(self) -> tuple[Item, bool]:
        if self._answers_head:
            with self._open("HEAD", {}) as response:
                if response.status == 200:
                    return _describe(response)
            self._answers_head = False  # A signed URL is good for GET alone, and some servers know no HEAD.
        with self._open("GET", {"Range": "bytes=0-0"}) as response:
            if response.status == 416:
                return Item("", version="empty"), False
            _check(response)
            return _describe(response)

    @contextlib.contextmanager
    def _open(self, method: str, headers: dict[str, str]) -> Iterator[HTTPResponse]:
        url = self._url
        for _ in range(_MAX_REDIRECTS + 1):
            login = basic_login(self._url if _origin(url) == _origin(self._url) else url, "Authorization")
            with self._client.request(method, url, headers | login) as response:
                if response.status not in _REDIRECTS or not (location := response.getheader("Location")):
                    yield response
                    return
            url = self._follow(url, location)
        raise StagingFailed(f"it redirects more than {_MAX_REDIRECTS} times", NETWORK)

    def _follow(self, url: SplitResult, location: str) -> SplitResult:
        with contextlib.suppress(ValueError):
            # Headers are read as Latin-1, so this gives back the bytes that were sent.
            target = urlsplit(urljoin(url.geturl(), quote(location, "%/:=&?~#+!$,;'@()*[]", "latin-1")))
            if (url.scheme, target.scheme) == ("https", "http") and not self._is_pinned:
                raise StagingFailed("it redirects from HTTPS to plain HTTP; add #sha256=HEX to allow that", NETWORK)
            if target.scheme in WEB_SCHEMES and target.hostname and target.port != 0:
                return target
        raise StagingFailed("it redirects to what is not an HTTP URL", NETWORK)


def _origin(url: SplitResult) -> tuple[str, str | None, int | None]:
    return url.scheme, url.hostname, url.port


def _check(response: HTTPResponse) -> None:
    if (status := response.status) in (200, 203, 206):
        return
    message = f"the server answered {status} {responses.get(status, '')}".rstrip()
    if status in (408, 429) or status >= 500:
        wait = response.getheader("Retry-After", "")
        raise TransientError(message, float(wait) if wait.isdecimal() else 0)
    raise StagingFailed(message, PERMISSION_DENIED if status in (401, 403, 407) else MISSING_INPUT)


def _describe(response: HTTPResponse) -> tuple[Item, bool]:
    """Also says whether the version is a time of this very second, which a further change would leave as it is."""
    tag, modified, size = response.getheader("ETag"), response.getheader("Last-Modified"), _whole_size(response)
    version = tag or (f"{modified} {size}" if modified else None)
    try:
        modified_ns = int(email.utils.parsedate_to_datetime(modified or "").timestamp()) * 10**9
    except (ValueError, OverflowError):
        modified_ns = None
    is_racy = not tag and modified is not None and modified == response.getheader("Date")
    return Item("", FILE, size, version, modified_ns), is_racy


def _validator(response: HTTPResponse) -> str | None:
    """What If-Range may be given. A weak tag will not do."""
    tag = response.getheader("ETag")
    return tag if tag and not tag.startswith("W/") else response.getheader("Last-Modified")


def _whole_size(response: HTTPResponse) -> int | None:
    header = "Content-Range" if response.status == 206 else "Content-Length"
    size = response.getheader(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None
