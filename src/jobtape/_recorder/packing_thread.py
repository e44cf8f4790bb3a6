"""The thread that takes a worker's small tapes to the store, in packs. Until then the journal has them."""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from jobtape._base.errors import Error
from jobtape._base.units import MIB
from jobtape._format import keys, records
from jobtape._format.records import FAILED, Start
from jobtape._spool.folder import RecordingConfig, TapeFolder
from jobtape._spool.journal import Journal
from jobtape._store.backends.connect import backend_for
from jobtape._store.packing import InMemoryTape, Packer

_MAX_HELD_BYTES = 32 * MIB
_FAILURE_IS_NEWS_WITHIN_S = 0.25
_WAIT_FOR_STORE_S = 20.0


class PackingThread:
    """`on_room` is called on its thread, after each round."""

    def __init__(self, config: RecordingConfig, every_s: float, on_room: Callable[[], None]) -> None:
        assert config.start.spool
        self._every_s, self._on_room = every_s, on_room
        self._journal = Journal(replace(config, is_journal=True), TapeFolder(config.start.spool))
        self._packer = Packer(backend_for(config.location), keys.key_of(config.start.job))
        self._lock = threading.Lock()
        self._parcels: list[InMemoryTape] = []
        self._loose: list[str] = []
        self._held_bytes = 0
        self._problem = f"the store {config.location.url} does not answer"
        self._is_urgent, self._is_closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="packing", daemon=True)
        self._thread.start()

    @property
    def has_room(self) -> bool:
        return self._held_bytes < _MAX_HELD_BYTES

    def note_start(self, start: Start) -> None:
        """So that a kill of the worker leaves a tape of it."""
        with self._lock:
            self._journal.append([(_prefix_of(start) + keys.START, records.encode(start))])

    def take_back(self, start: Start) -> None:
        with self._lock:
            self._journal.append([(_prefix_of(start) + keys.START, None)])

    def add(self, parcel: InMemoryTape) -> None:
        with self._lock:
            self._journal.append([(member.key, member.data) for member in parcel.members])
            self._parcels.append(parcel)
            self._held_bytes += sum(len(member.data) for member in parcel.members)
        if parcel.gist.state == FAILED or not self.has_room:
            self._is_urgent.set()

    def add_loose(self, start: Start) -> None:
        """A tape that the store has whole. It is moved into a pack if it is small."""
        with self._lock:
            self._loose.append(_prefix_of(start))

    def hurry(self) -> None:
        self._is_urgent.set()

    def close(self) -> str | None:
        """Ships what is left. Returns why the journal is kept, if it is, and may then be called again."""
        self._is_closing.set()
        self._is_urgent.set()
        self._thread.join(_WAIT_FOR_STORE_S)
        if self._parcels:
            return f"{self._problem}; tapes are kept in {self._journal.folder.path}; to send them: jobtape ship"
        self._journal.folder.remove()
        return None

    def _run(self) -> None:
        while True:
            self._is_urgent.wait(self._every_s)
            self._is_urgent.clear()
            is_last = self._is_closing.is_set()
            try:
                self._round(is_last)
                if is_last:
                    return
            except Error as error:
                self._problem = str(error)
                self._is_urgent.set()
                time.sleep(1)
            self._on_room()
            self._is_closing.wait(_FAILURE_IS_NEWS_WITHIN_S)

    def _round(self, is_last: bool) -> None:
        with self._lock:
            parcels, loose, held_bytes = list(self._parcels), list(self._loose), self._held_bytes
            page = self._journal.turn_page()
        if parcels or loose or is_last:
            self._packer.add(parcels, loose, is_last)
            with self._lock:
                del self._parcels[: len(parcels)], self._loose[: len(loose)]
                self._held_bytes -= held_bytes
        self._journal.drop_through(page - (not parcels))


def _prefix_of(start: Start) -> str:
    return keys.tape(start.job, start.task, start.id)
