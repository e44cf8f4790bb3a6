"""A store in S3, GCS or Azure, through obstore."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import obstore.exceptions
import obstore.store

from jobtape._base.errors import Refused, StoreUnavailable
from jobtape._base.settings import S3, Location, s3_endpoint
from jobtape._base.units import to_us
from jobtape._secrets.detection import mask_url
from jobtape._store.backends.credentials import signing_in
from jobtape._store.backends.interface import Entry, StoreMissing

# obstore's own defaults would wait three minutes on a frozen server. Longer outages are our callers' to wait out.
_RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=3)}
_DEADLINES = {"connect_timeout": "3s", "timeout": "30s"}
_ENDPOINT_VARIABLES = ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "GOOGLE_BASE_URL")


class ObjectBackend:
    """A bucket as a back end. It must not be used after a fork."""

    def __init__(self, location: Location, cloud: str) -> None:
        self._url = location.url
        with signing_in(cloud, location.credentials, location.url) as arguments:
            if cloud == S3 and (endpoint := s3_endpoint() or location.endpoint or arguments.get("endpoint")):
                arguments["endpoint"] = endpoint
            endpoints = [arguments.get("endpoint", ""), *(os.environ.get(name, "") for name in _ENDPOINT_VARIABLES)]
            client = _DEADLINES | {"allow_http": any(endpoint.startswith("http://") for endpoint in endpoints)}
            build: Any = obstore.store.from_url
            try:
                self.client = build(location.url, client_options=client, retry_config=_RETRIES, **arguments)
            except (obstore.exceptions.BaseError, ValueError) as error:
                raise Refused(f"cannot use the store {self._url}: {cause_of(error)}") from None

    def put(self, key: str, parts: Sequence[bytes]) -> None:
        with self._errors("write"):
            self.client.put(key, b"".join(parts), use_multipart=False)

    def create(self, key: str, data: bytes) -> bool:
        with self._errors("write"), contextlib.suppress(obstore.exceptions.AlreadyExistsError):
            self.client.put(key, data, mode="create")
            return True
        return False

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        if end is not None and end <= start:  # HTTP has no empty range.
            return None if self.get(key, 0, 1) is None else b""
        wanted = {"range": {"offset": start}} if end is None else {"range": (start, end)}
        with self._errors("read"):
            try:
                return bytes(self.client.get(key, options=wanted if start or end else {}).bytes())
            except FileNotFoundError as error:
                if lacks_bucket(error):
                    raise
                return None
            except obstore.exceptions.GenericError as error:
                # Servers have many ways to say that a range starts at the end, and all have this word.
                if "range" not in str(error).partition("\n")[0].lower() or self.client.head(key)["size"] > start:
                    raise
                return b""

    def walk(self, prefix: str) -> Iterator[Entry]:
        with self._errors("read"):
            for page in self.client.list(prefix or None):
                for found in page:
                    yield Entry(found["path"], found["size"], to_us(found["last_modified"]))

    def folders(self, prefix: str) -> list[str]:
        with self._errors("read"):
            found = self.client.list_with_delimiter(prefix or None)["common_prefixes"]
        return sorted(path.rstrip("/").rpartition("/")[2] for path in found)

    def delete(self, keys: Sequence[str]) -> None:
        with self._errors("write"):
            try:
                self.client.delete(list(keys))
            except FileNotFoundError:  # GCS and Azure say so of a missing object, and stop there.
                for key in keys:
                    with contextlib.suppress(FileNotFoundError):
                        self.client.delete(key)
                try:
                    self.client.get(keys[0])
                except FileNotFoundError as error:
                    if lacks_bucket(error):  # A delete's answer does not tell which was missing.
                        raise

    def tidy(self, prefix: str, before_us: int) -> None:
        """Does nothing, since an interrupted put leaves nothing behind."""

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (obstore.exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
            if lacks_bucket(error):
                raise StoreMissing(f"cannot {verb} the store {self._url}: there is no such bucket") from None
            raise StoreUnavailable(f"cannot {verb} the store {self._url}: {cause_of(error)}") from None


def lacks_bucket(error: Exception) -> bool:
    return "NoSuchBucket" in str(error) or "ContainerNotFound" in str(error)


def cause_of(error: Exception) -> str:
    """Picks the cause out of an obstore error, whose message goes on to dump a chain of Rust errors."""
    text = str(error)
    if server_said := re.search(r"<Code>(\w+)</Code>\s*<Message>([^<\n]*)", text):
        return f"{server_said[1]}: {server_said[2]}"
    host = re.search(r"https?://(?:[^/\s@]*@)?([^/\s?]+)", text)
    if host and (system_said := re.findall(r'message: "([^"]+)"|(TimedOut)', text)):
        return f"{host[1]}: {system_said[-1][0] or 'no answer in time'}"
    if host and "error sending request" in text:
        return f"{host[1]}: the connection was closed"
    # A parser quotes what it could not read, and that may be a key.
    return mask_url(re.sub(r'string ".*"', "string", text.partition("\n")[0]))[:300]
