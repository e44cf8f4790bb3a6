"""Tries the store, the spool and the input cache as a job would, and says what to fix."""

import contextlib
import fcntl
import os
import queue
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jobtape._base.errors import Error, describe
from jobtape._base.settings import Limits, Location
from jobtape._base.units import SECOND_US, count_of, format_duration, format_size, now_us
from jobtape._format import keys
from jobtape._inputs.cache import try_cache
from jobtape._inputs.spec import CacheSpec
from jobtape._spool.folder import Spool
from jobtape._store.backends.connect import backend_for_writing, create_if_absent
from jobtape._store.backends.folder import store_mode
from jobtape._system.mounts import mount_of

OK, WARNING, FAILED = "ok", "warning", "FAILED"

_DEADLINE_S = 10.0
_MAX_SKEW_S = 5.0
_IN_MEMORY = ("tmpfs", "ramfs")
_SHARED = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "panfs", "wekafs")


class Check(NamedTuple):
    level: str
    text: str


def check_store(location: Location) -> Iterator[Check]:
    advice = "check the URL and --credentials" if location.is_remote else "choose another with --store"
    return within_deadline(lambda: _try_store(location), location.url, advice)


def check_spool(spool: Spool, limits: Limits) -> Iterator[Check]:
    return within_deadline(lambda: _try_spool(spool, limits), spool.path, "choose another with --spool")


def check_cache(spec: CacheSpec) -> Iterator[Check]:
    return within_deadline(lambda: map(Check._make, try_cache(spec)), spec.path, "choose another with --cache")


def _try_store(location: Location) -> Iterator[Check]:
    backend, url = backend_for_writing(location), location.url
    if create_if_absent(backend, url):
        yield Check(OK, f"created a store at {url}")
    folder = keys.probe(os.urandom(8).hex())
    began = time.monotonic()
    backend.put(folder + "put", [b"probe"])
    took_s, written_us = time.monotonic() - began, now_us()
    try:
        is_exclusive = backend.create(folder + "new", b"1") and not backend.create(folder + "new", b"2")
        listed = list(backend.walk(folder))
        reads_back = backend.get(folder + "put", 1, 4) == b"rob" and len(listed) == 2
    finally:
        backend.delete([folder + "put", folder + "new"])
    if not reads_back:
        yield Check(FAILED, f"{url} does not give back what was just written to it")
        return
    yield Check(OK, f"{url} can be written, read, listed and deleted from; a write took {took_s * 1000:.0f} ms")
    if not is_exclusive:
        yield Check(FAILED, "it lets a second writer create an object that exists, so names and marks can collide")
    if (skew_s := abs(listed[-1].modified_us - written_us) / SECOND_US) > _MAX_SKEW_S:
        yield Check(
            WARNING, f"its clock and this host's differ by {format_duration(skew_s)}; marks need clocks that agree"
        )
    if not location.is_remote:
        if (kind := mount_of(url).kind) in _IN_MEMORY:
            yield Check(WARNING, f"it is on {kind}, so other hosts cannot see it and a reboot erases it")
        if store_mode(url) & stat.S_IROTH:
            yield Check(WARNING, f"every user may read what is recorded there; if that is not meant: chmod o-rwx {url}")


def _try_spool(spool: Spool, limits: Limits) -> Iterator[Check]:
    spool.prepare()
    with tempfile.TemporaryFile(dir=spool.path) as probe:
        probe.write(bytes(1 << 16))
        probe.flush()
        free = spool.free_bytes()
        yield Check(OK, f"{spool.path} can be written, and has {format_size(free)} free")
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield Check(WARNING, "it has no flock, so a dead tape is told by its supervisor's pid alone")
    if free < limits.spool_bytes:
        yield Check(
            WARNING,
            f"that is less than --spool-size, {format_size(limits.spool_bytes)}, so an outage drops output sooner",
        )
    if (kind := mount_of(spool.path).kind) in _IN_MEMORY:
        yield Check(WARNING, f"it is on {kind}, so it counts against a job's memory and a reboot erases it")
    elif kind in _SHARED:
        yield Check(WARNING, f"it is on {kind}, so a job waits whenever that does; a local disk is better")
    if left := spool.leftovers():
        yield Check(WARNING, f"it holds {count_of(len(left), 'tape')} that nothing is shipping; to send: jobtape ship")


def within_deadline(checks: Callable[[], Iterator[Check]], place: str, advice: str) -> Iterator[Check]:
    """Runs checks on a thread, and turns an error or a long silence into a failed check that gives `advice`."""
    found: queue.SimpleQueue[Check | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            for check in checks():
                found.put(check)
        except Error as error:
            found.put(Check(FAILED, str(error) if ";" in str(error) else f"{error}; {advice}"))
        except OSError as error:
            found.put(Check(FAILED, f"cannot write {place}: {describe(error)}; {advice}"))
        found.put(None)

    threading.Thread(target=run, daemon=True).start()
    with contextlib.suppress(queue.Empty):
        yield from iter(lambda: found.get(timeout=_DEADLINE_S), None)
        return
    yield Check(FAILED, f"{place} has not answered in {format_duration(_DEADLINE_S)}; {advice}")
