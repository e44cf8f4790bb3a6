"""Opens the back end of a store's location, and checks or creates its format file."""

from jobtape._base.errors import Refused, StoreUnavailable, install_hint
from jobtape._base.settings import CLOUDS, Location
from jobtape._format import keys, records
from jobtape._format.records import FORMAT_VERSION, Format
from jobtape._store.backends.folder import FolderBackend
from jobtape._store.backends.interface import Backend, StoreMissing


def backend_for(location: Location) -> Backend:
    """Returns a location's back end without contacting it. Raises Refused if the location could never be used."""
    if location.is_export:
        from jobtape._store.backends.zip_file import open_export

        return open_export(location.url)
    if not location.is_remote:
        return FolderBackend(location.url)
    if (cloud := CLOUDS.get(location.url.partition("://")[0])) is None:
        raise Refused(f"the store {location.url} is of no kind that jobtape knows: a path, s3://, gs:// or az://")
    try:
        from jobtape._store.backends.objects import ObjectBackend

        return ObjectBackend(location, cloud)
    except ModuleNotFoundError as error:
        raise Refused(f"the store {location.url} needs {error.name}; {install_hint('cloud')}") from None


def backend_for_writing(location: Location) -> Backend:
    if location.is_export:
        raise Refused(f"the store {location.url} is an export, which can only be read")
    return backend_for(location)


def check_format(backend: Backend, url: str) -> int:
    """Returns the store's format, or 0 if there is none. Raises Refused if we might misread or damage it."""
    data = backend.get(keys.FORMAT)
    if not data:
        return 0
    found = records.decode(data, Format)
    if found is None:
        raise Refused(f"the store {url} has a damaged {keys.FORMAT}, so its format is unknown")
    if found.format > FORMAT_VERSION:
        raise Refused(
            f"the store {url} has format {found.format}, newer than this jobtape's {FORMAT_VERSION}; upgrade jobtape"
        )
    return max(found.format, 1)


def check_still_there(backend: Backend, url: str, is_batch: bool) -> None:
    """Raises StoreUnavailable if a known store has vanished, but makes a folder again if its file system is there.

    A bucket is never made again, since it may be another server's bucket of the same name. Nor does a batch make
    its store again, since it cannot go on without the records that it had there.
    """
    if isinstance(backend, FolderBackend) and not is_batch:
        create_if_absent(backend, url)
    elif not (found := check_format(backend, url)):
        problem = f"its {keys.FORMAT} is gone or empty (`jobtape doctor` restores it)"
        raise StoreUnavailable(f"cannot write the store {url}: {problem}")
    elif found < FORMAT_VERSION:
        create_if_absent(backend, url)


def create_if_absent(backend: Backend, url: str) -> bool:
    """Makes sure that there is a store of our format, and says whether this call created it.

    An older store keeps its objects. Only its number is raised, so that an older release does not misread it.
    """
    record = records.encode(Format(FORMAT_VERSION))
    try:
        if found := check_format(backend, url):
            if found < FORMAT_VERSION and isinstance(backend, FolderBackend):
                backend.overwrite(keys.FORMAT, record)
            elif found < FORMAT_VERSION:
                backend.put(keys.FORMAT, [record])
            return False
    except StoreMissing:
        if not isinstance(backend, FolderBackend):
            raise
        backend.make_root()
    if backend.create(keys.FORMAT, record):
        return True
    if not check_format(backend, url):  # It is empty, as a kill leaves it where there are no hard links.
        backend.put(keys.FORMAT, [record])
    return False
