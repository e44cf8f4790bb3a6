"""An object, or all the objects under a prefix, as a source."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, TypeVar

import obstore.exceptions

from jobtape._base.errors import Refused
from jobtape._base.settings import Location
from jobtape._base.units import to_us
from jobtape._inputs.errors import PERMISSION_DENIED, StagingCancelled, StagingFailed, TransientError, source_changed
from jobtape._inputs.progress import Cancellation
from jobtape._inputs.sources import CHUNK_BYTES, FILE, FOLDER, SourceItem
from jobtape._store.backends import connect, objects

T = TypeVar("T")

_DENIALS = (obstore.exceptions.PermissionDeniedError, obstore.exceptions.UnauthenticatedError, PermissionError)


class ObjectSource:
    """Reads through obstore's async calls, since only those can be cancelled."""

    def __init__(self, url: str, credentials: str, cancellation: Cancellation) -> None:
        scheme, _, rest = url.partition("://")
        bucket, _, self._key = rest.partition("/")
        self._bucket = Location(f"{scheme}://{bucket}", credentials)
        self._cancellation = cancellation
        variables = sorted(one for one in os.environ.copy().items() if one[0].startswith(("AWS_", "AZURE_", "GOOGLE_")))
        self._variables = tuple(variables)
        # Two servers may each have a bucket of this name.
        places = [value for name, value in variables if name.endswith(("ENDPOINT", "_URL", "_URL_S3", "ACCOUNT_NAME"))]
        self.identity = repr((url.rstrip("/"), credentials, places))

    def list_items(self) -> list[SourceItem]:
        with self._session() as (store, wait):
            if self._key and not self._key.endswith("/"):
                with contextlib.suppress(FileNotFoundError):
                    return [_item("", wait(lambda: store.head_async(self._key)))]
            prefix = self._key.rstrip("/")
            listed = wait(lambda: store.list(prefix or None).collect_async())
        found = {one["path"].removeprefix(prefix).lstrip("/"): one for one in listed}
        if not found:
            raise StagingFailed("there is no such object, and none under it")
        folders = {path[:end] for path in found for end, char in enumerate(path) if char == "/"} | {""}
        if any({"..", "."} & set(path.split("/")) or (path in folders and one["size"]) for path, one in found.items()):
            raise StagingFailed("the objects under it have names that no folder could hold")
        files = [_item(path, one) for path, one in sorted(found.items()) if path not in folders]
        return [SourceItem(path, FOLDER) for path in sorted(folders)] + files

    def read(self, item: SourceItem, offset: int) -> Generator[bytes, None, None]:
        if offset == item.size:
            return
        key = f"{self._key.rstrip('/')}/{item.path}".lstrip("/") if item.path else self._key
        options: dict[str, object] = {"if_match": item.version} if item.version else {}
        if offset:
            options["range"] = {"offset": offset}
        with self._session() as (store, wait):
            stream = wait(lambda: store.get_async(key, options=options)).stream(CHUNK_BYTES)
            try:
                while (chunk := wait(lambda: anext(stream, None))) is not None:
                    yield chunk
            finally:
                stream = None  # That closes the connection, which a traceback would otherwise keep.

    @contextlib.contextmanager
    def _session(self) -> Iterator[tuple[Any, Callable[[Callable[[], Awaitable[Any]]], Any]]]:
        try:
            with contextlib.closing(asyncio.new_event_loop()) as loop:
                yield _store_at(self._bucket, self._variables, os.getpid()), functools.partial(self._wait, loop)
        except Refused as error:
            raise StagingFailed(str(error), PERMISSION_DENIED) from None
        except obstore.exceptions.PreconditionError:
            raise source_changed() from None
        except (obstore.exceptions.BaseError, OSError, ValueError) as error:
            raise _failure(error) from None

    def _wait(self, loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await call()

        task = loop.create_task(run())
        try:
            with self._cancellation.on_cancel(lambda: loop.call_soon_threadsafe(task.cancel)):
                return loop.run_until_complete(task)
        except asyncio.CancelledError:
            raise StagingCancelled from None


@functools.lru_cache(maxsize=8)
def _store_at(bucket: Location, _variables: object, _pid: int) -> Any:
    """Returns a signed-in client. It is cached until the keys change or we fork, since signing in is slow."""
    backend: Any = connect.backend_for(bucket)
    return backend.client


def _item(path: str, found: dict[str, Any]) -> SourceItem:
    return SourceItem(
        path, FILE, found["size"], found["e_tag"], to_us(found["last_modified"]) * 1000, is_executable=not path
    )


def _failure(error: Exception) -> StagingFailed:
    if objects.lacks_bucket(error):
        return StagingFailed("there is no such bucket")
    if isinstance(error, FileNotFoundError):
        return StagingFailed("there is no such object")
    if isinstance(error, _DENIALS) or "403 Forbidden" in str(error):
        return StagingFailed("the store refused these credentials; see --credentials", PERMISSION_DENIED)
    if isinstance(error, ValueError | obstore.exceptions.InvalidPathError):
        return StagingFailed(objects.cause_of(error))
    return TransientError(objects.cause_of(error))
