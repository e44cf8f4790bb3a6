"""The part of `doctor --on` that runs on a node. It prints a line for each check."""

import contextlib
import os
import sys
from collections.abc import Iterator

import msgspec

from jobtape._base.settings import Location, Settings
from jobtape._doctor.storage_checks import FAILED, OK, WARNING, Check, check_cache, check_spool, within_deadline
from jobtape._inputs.spec import CacheSpec
from jobtape._schedulers.placement import host_name
from jobtape._spool.folder import Spool
from jobtape._store.backends.connect import backend_for

LINE_START = "jobtape-probe: "


class ProbeRequest(msgspec.Struct, frozen=True):
    """It tells a probe job what to try.

    `key` names an object in the store. The first job leaves the file `marker` in the spool, and the second looks for
    it.
    """

    location: Location
    key: str
    marker: str
    spool: str | None
    cache: str | None
    is_second: bool = False


def main() -> None:
    probe = msgspec.json.decode(sys.argv[1], type=ProbeRequest)
    for check in _look_for_marker(probe) if probe.is_second else _try_node(probe):
        print(LINE_START + msgspec.json.encode(check).decode(), flush=True)
    os._exit(0)  # A check may be stuck in a frozen file system.


def _try_node(probe: ProbeRequest) -> Iterator[Check]:
    settings, url = Settings(spool=probe.spool, cache=probe.cache), probe.location.url
    yield from within_deadline(lambda: _try_store(probe), url, "choose a store that all nodes share, with --store")
    spool = Spool(settings.spool())
    for part, checks in (
        ("spool", check_spool(spool, settings.limits())),
        ("cache", check_cache(CacheSpec.of(settings))),
    ):
        yield from (check._replace(text=f"its {part}: {check.text}") for check in checks)
    with contextlib.suppress(OSError):
        os.close(os.open(os.path.join(spool.path, probe.marker), os.O_CREAT | os.O_WRONLY, 0o600))


def _try_store(probe: ProbeRequest) -> Iterator[Check]:
    backend, url, node = backend_for(probe.location), probe.location.url, host_name()
    if (not probe.location.is_remote and not os.path.isdir(url)) or backend.get(probe.key) is None:
        yield Check(FAILED, f"{node} does not see the store {url}; choose one that all nodes share, with --store")
        return
    backend.put(probe.key, [b"seen"])
    yield Check(OK, f"{node} can read and write the store")


def _look_for_marker(probe: ProbeRequest) -> Iterator[Check]:
    spool = Settings(spool=probe.spool).spool()
    try:
        os.unlink(os.path.join(spool, probe.marker))
    except OSError:
        advice = "a killed job loses what it had not shipped; choose a lasting folder with --spool, or ship more often"
        yield Check(WARNING, f"the spool does not outlive a job, so {advice}")
    else:
        yield Check(OK, "the spool outlives a job, so what a killed job had not shipped can be sent later")
