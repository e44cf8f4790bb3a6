"""Shipping what dead processes left in the spool. It can be repeated, raced and killed at any point."""

import contextlib
import itertools
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from jobtape._base.errors import Error
from jobtape._base.settings import S3_ENDPOINT_VARIABLES, Limits, Location
from jobtape._base.units import SECOND_US, now_us
from jobtape._format import gaps, keys
from jobtape._format.names import time_of_id
from jobtape._format.records import FORMAT_VERSION, CommandExit, Gap, abandoned
from jobtape._jobs.catalog import Catalog
from jobtape._recorder.messages import Closed, TapeMessage
from jobtape._recorder.shipping_thread import ShippingThread
from jobtape._secrets import detection
from jobtape._spool.folder import RecordingConfig, Spool, TapeFolder, read_journal
from jobtape._spool.tape import SpooledTape
from jobtape._store.backends.connect import backend_for, backend_for_writing, check_format, check_still_there
from jobtape._store.packing import Packer, tapes_in_journal
from jobtape._store.tombstones import removed_us
from jobtape._system import descriptors, host
from jobtape._system.own_processes import prepare_own_process

_MAY_BE_NEW_FOR_US = 60 * SECOND_US
_WAIT_FOR_RIVAL_S = 30.0
_WAIT_FOR_STORE_S = 40.0


class SalvageResult(NamedTuple):
    """What became of one tape. `problem` is None if it has left the spool."""

    name: str
    problem: str | None = None
    was_removed: bool = False
    config: RecordingConfig | None = None


def salvage(
    spool: Spool, credentials: str | None = None, likely: Location | None = None, redirects: bool = False
) -> Iterator[SalvageResult]:
    """Ships each abandoned tape to the store that it was recorded for. Live tapes are left alone.

    A tape whose config is damaged is looked for in the `likely` store. If `redirects`, that store also
    takes each tape whose own store never answered.
    """
    failing: dict[Location, str] = {}
    for folder in spool.folders():
        if folder.is_bare():
            if now_us() > time_of_id(folder.id) + _MAY_BE_NEW_FOR_US and not folder.is_locked():
                folder.remove()
            continue
        with contextlib.suppress(FileNotFoundError):  # Its owner, or a rival, has just finished with it.
            if (lock := _lock_if_abandoned(folder)) is None:
                continue
            try:
                if not folder.is_bare():
                    config = folder.read(RecordingConfig) or _find_config(folder, likely)
                    if config and likely and redirects and _is_unclaimed(config, folder):
                        config = replace(config, location=likely)
                    yield _salvage_one(folder, config, credentials, failing)
            finally:
                os.close(lock)


def _lock_if_abandoned(folder: TapeFolder) -> int | None:
    """Returns the folder's lock, or None. It waits for another `ship`, so that the work is done when we return."""
    config = folder.read(RecordingConfig)
    is_alive = host.is_alive(config.start.supervisor) if config and config.start.supervisor else None
    if is_alive and folder.is_recording():
        return None
    may_be_rival = is_alive is False and not folder.read(
        CommandExit
    )  # A tape with an exit record outlives its supervisor.
    deadline = time.monotonic() + (_WAIT_FOR_RIVAL_S if may_be_rival else 0.1)
    while (lock := folder.take_lock()) is None and time.monotonic() < deadline:
        time.sleep(0.02)
    return lock


def _find_config(folder: TapeFolder, location: Location | None) -> RecordingConfig | None:
    """Rebuilds a damaged config from the store's start record, which has all that still matters."""
    if location and not location.is_export:
        with contextlib.suppress(Error):
            catalog, began_us = Catalog(location), time_of_id(folder.id)
            for entry in itertools.takewhile(lambda entry: entry.time_us >= began_us, catalog.recent()):
                job = catalog.load_recorded(entry.job_key) if entry.time_us == began_us else None
                for tape in job.tapes if job else ():
                    if tape.start.id == folder.id:
                        ours = detection.values_to_mask([], os.environ)  # The job's own list was in the lost config.
                        return RecordingConfig(
                            tape.start, location, Limits(keep_bytes=None), store_was_seen=True, secrets=ours
                        )
    return None


def _is_unclaimed(config: RecordingConfig, folder: TapeFolder) -> bool:
    """Whether no store has any of it, as when the store's name was mistyped."""
    with contextlib.closing(SpooledTape(config, folder)) as tape:
        return not config.store_was_seen and all(stream.is_whole() for stream in tape.streams.values())


def _salvage_one(
    folder: TapeFolder, config: RecordingConfig | None, credentials: str | None, failing: dict[Location, str]
) -> SalvageResult:
    if config is None:
        advice = "name its store with --store, or read its .seg files, which are raw output"
        return SalvageResult(folder.path, f"its order.json is damaged; {advice}")
    name = f"{config.start.job}'s short tasks" if config.is_journal else config.start.ref
    if config.format > FORMAT_VERSION:
        return SalvageResult(name, "a newer jobtape recorded it; upgrade jobtape")
    if credentials:
        config = replace(config, location=replace(config.location, credentials=credentials))
    if config.location in failing:
        return SalvageResult(name, failing[config.location], config=config)
    closed = _ship_journal(config, folder) if config.is_journal else _ship(config, folder)
    if closed.problem and (closed.is_unanswered or not _takes_writes(config.location)):
        failing[config.location] = closed.problem
    return SalvageResult(name, closed.problem, closed.was_removed, config)


def _takes_writes(location: Location) -> bool:
    """Whether the store takes a write. If so, the trouble was one tape's own, and must not hold up the others."""
    with contextlib.suppress(Error):
        backend, probe = backend_for_writing(location), keys.probe(os.urandom(8).hex()) + "put"
        if check_format(backend, location.url):
            backend.put(probe, [b"probe"])
            backend.delete([probe])
            return True
    return False


def _ship_journal(config: RecordingConfig, folder: TapeFolder) -> Closed:
    job_key = keys.key_of(config.start.job)
    try:
        backend = backend_for(config.location)
        check_still_there(backend, config.location.url, is_batch=True)
        if not (was_removed := config.start.time_us <= removed_us(backend, job_key)):
            Packer(backend, job_key).add(tapes_in_journal(read_journal(folder), folder.modified_us()), is_last=True)
    except Error as error:
        return Closed(folder.id, str(error))
    folder.remove()
    return Closed(folder.id, None, was_removed)


def _ship(config: RecordingConfig, folder: TapeFolder) -> Closed:
    with contextlib.closing(SpooledTape(config, folder)) as tape:
        if tape.outcome is None:
            for stream in map(tape.stream, tape.exit.open_streams if tape.exit else ()):
                tape.declare(stream, Gap(stream.size, stream.size, gaps.LEFT_BEHIND))
            tape.finish(tape.exit.outcome if tape.exit else abandoned(folder.modified_us()))
        reports: queue.SimpleQueue[TapeMessage] = queue.SimpleQueue()
        shipping = ShippingThread(tape, reports.put, is_late=True)
        shipping.finish()
        threading.Thread(target=shipping.run, name="shipping", daemon=True).start()
        while not isinstance(closed := shipping.abandon_if_silent(_WAIT_FOR_STORE_S), Closed):
            with contextlib.suppress(queue.Empty):
                if isinstance(report := reports.get(timeout=1), Closed):
                    return report
        return closed


def main() -> NoReturn:
    """Ships in the background, for a `run` that found leftovers. It is given the spool and its lock's descriptor."""
    prepare_own_process("jobtape-ship")
    for fd in descriptors.open_fds():
        if fd > 2 and fd != int(sys.argv[2]):  # Whoever reads the other end would wait for us.
            os.close(fd)
    for name in S3_ENDPOINT_VARIABLES:  # They are about that run's store, and each config names its own.
        os.environ.pop(name, None)
    for _ in salvage(Spool(sys.argv[1])):
        pass
    os._exit(0)
