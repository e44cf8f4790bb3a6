"""What all the parts of a driver share: the batch's records, its engines, and the lease on its job."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobtape._base.errors import Error, Refused
from jobtape._base.text import storable
from jobtape._base.units import now_us
from jobtape._batch.attempt_index import AttemptIndex
from jobtape._batch.driver.pacing import Pacer
from jobtape._batch.private.encryption import KeyFile
from jobtape._batch.private.folder import PrivateFolder
from jobtape._batch.private.manifest import BatchOptions, Caller
from jobtape._batch.worker import script
from jobtape._batch.worker.start_records import KIND, StartRecords
from jobtape._format import keys, names, records
from jobtape._format.batches import DriverRecord, Waiting, need
from jobtape._format.names import time_of_id
from jobtape._format.ranges import Ranges
from jobtape._format.records import Start
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.ledger import Ledger
from jobtape._schedulers import engine_named
from jobtape._schedulers.interface import Engine, Limits, Unanswered
from jobtape._schedulers.placement import host_name
from jobtape._store import recent
from jobtape._system import host
from jobtape._system.loop import call_within

if TYPE_CHECKING:
    from jobtape._diagnosis.rules import Rulebook

_HOSTS_FRESH_S = 300.0
_HEARTBEAT_S = 30.0
_LEAVE_WITHIN_S = 2.0
_NEWS_AT_MOST_EVERY_S = 0.5


class HasDriver(Refused):
    pass


def has_driver(ledger: Ledger, job: str) -> HasDriver:
    where = f", on {ledger.claim.driver.host}" if ledger.claim.is_alive and ledger.claim.driver else ""
    return HasDriver(f"{job} already has a driver{where}; wait for it, or stop it")


def refuse_if_hopeless(engine: Engine, options: BatchOptions) -> None:
    """Raises Refused if the site's limits are certain to keep such a task from ever starting."""
    with contextlib.suppress(Unanswered):
        if objection := engine.limits(options.resources).objection_to(options.resources):
            raise Refused(f"no task could ever start: {objection}")


class Lease:
    """Makes sure that a job has one driver. A new one claims the next number, once the last one is stale."""

    def __init__(self, ledger: Ledger, job: str) -> None:
        """Claims the job, or raises HasDriver if another driver has it."""
        self._backend, self._job_key, self._job = ledger.backend, ledger.job_key, job
        self._record = DriverRecord(names.new_id(now_us()), host.user_name(), host_name(), host.identify(os.getpid()))
        self._key = keys.driver(self._job_key, ledger.claim.number + 1)
        if ledger.claim.is_alive or not self._backend.create(self._key, records.encode(self._record)):
            raise has_driver(ledger, job)
        self._written_at = time.monotonic()

    def announce(self) -> None:
        """Makes the job its user's newest."""
        entry = recent.RecentEntry.of_job(self._job_key, "map", time_of_id(self._record.id))
        recent.add(self._backend, self._record.user, entry)

    def check(self) -> None:
        """Raises HasDriver if the job was removed, or taken over while this process was suspended."""
        if max((entry.key for entry in self._backend.walk(keys.drivers(self._job_key))), default="") != self._key:
            raise HasDriver(f"{self._job} has been taken over by another driver, or removed")

    def beat(self, waiting: tuple[Waiting, ...], given_up: Ranges) -> None:
        record = replace(self._record, waiting=waiting, given_up=given_up)
        if time.monotonic() > self._written_at + (_HEARTBEAT_S if record == self._record else _NEWS_AT_MOST_EVERY_S):
            self._write(record)

    def leave(self, is_finished: bool) -> None:
        self._write(replace(self._record, has_left=True, is_finished=is_finished, waiting=(), given_up=()))

    @contextlib.contextmanager
    def given_up_if_terminated(self) -> Iterator[None]:
        """Gives up the job before SIGTERM ends this process, as when its allocation ends.

        Otherwise another host would have to wait two minutes to take over.
        """

        def leave_and_die(number: int, _: object) -> None:
            signal.signal(number, signal.SIG_DFL)
            with contextlib.suppress(Error, RuntimeError):
                call_within(_LEAVE_WITHIN_S, lambda: self.leave(is_finished=False))
            signal.raise_signal(number)

        is_main = threading.current_thread() is threading.main_thread()
        if is_ours := is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, leave_and_die)
        try:
            yield
        finally:
            if is_ours:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _write(self, record: DriverRecord) -> None:
        self.check()
        self._backend.put(self._key, [records.encode(record)])
        self._record, self._written_at = record, time.monotonic()


class OpenBatch:
    """A batch that this process has claimed. Notices go to `on_notice`, which may be replaced at any time."""

    def __init__(
        self, catalog: Catalog, private: PrivateFolder, lease: Lease, on_notice: Callable[[str], None]
    ) -> None:
        self.ledger = ledger = catalog.ledger(private.job_key)  # It is read again, now that nobody else can write it.
        assert ledger.batch
        if ledger.is_damaged:
            raise Refused(f"{ledger.batch.job} cannot be run: the record of its launches is damaged")
        self.batch, self.schedule, self.location = ledger.batch, ledger.schedule, catalog.location
        self.private, self.lease, self.on_notice = private, lease, on_notice
        self.options = functools.cache(private.options)
        self.rounds_begun = 1
        self.pacers: dict[str, Pacer] = {}
        self.notify_once = functools.cache(self.notify)
        self.attempt_index = AttemptIndex(catalog, ledger)
        self.read_manifest()
        self.caller: Caller | None = None  # Launches send their output to this process.
        self._hosts: dict[int, tuple[float, list[str] | None]] = {}
        self._rounds_with_old_hosts: set[int] = set()
        self.rounds_with_no_host: set[int] = set()
        self._limits: dict[int, Limits] = {}

    def read_manifest(self) -> None:
        """Reads what the batch's newest edition runs."""
        self.manifest = self.private.manifest(self.schedule.edition)
        folder, streams = storable(os.fsdecode(self.manifest.folder)), [names.STDOUT, names.STDERR]
        model = Start(self.batch.id, self.batch.job, "", KIND, self.batch.user, "", 0, [], folder, streams)
        self.start_records = StartRecords(model, self.ledger, self.manifest)

    @functools.cached_property
    def rulebook(self) -> "Rulebook":
        from jobtape._diagnosis.rules import load_usable_rules

        return load_usable_rules()

    @property
    def newest_rounds(self) -> range:
        """The last round, or all those that this driver's `redo` began."""
        return range(self.schedule.last_round - self.rounds_begun + 1, self.schedule.last_round + 1)

    def notify(self, text: str) -> None:
        self.on_notice(text)

    def pacer(self, name: str) -> Pacer:
        """Returns an engine's pacer. Raises Refused if this host cannot use that engine."""
        if name not in self.pacers:
            self.pacers[name] = Pacer(engine_named(name))
        return self.pacers[name]

    def engine(self, name: str) -> Engine:
        return self.pacer(name).engine

    def hosts(self, round_number: int) -> list[str] | None:
        """Returns the hosts that a round's tasks could run on, or None if the engine cannot tell.

        An old answer serves until the engine may be asked again.
        """
        if round_number not in self._hosts:
            self._ask_for_hosts(round_number)
        elif time.monotonic() > self._hosts[round_number][0] + _HOSTS_FRESH_S:
            self._rounds_with_old_hosts.add(round_number)
            self.renew_hosts()
        return self._hosts[round_number][1]

    def renew_hosts(self) -> None:
        """Renews the old lists of hosts that have been used, as far as their engines may be asked."""
        for number in list(self._rounds_with_old_hosts):
            pacer = self.pacers.get(self.options(number).engine)
            if pacer is None or time.monotonic() >= pacer.allowed_at:
                self._ask_for_hosts(number)

    def _ask_for_hosts(self, round_number: int) -> None:
        options, (_, hosts) = self.options(round_number), self._hosts.get(round_number, (0, None))
        with contextlib.suppress(Unanswered, Refused):  # An earlier round's engine may be out of reach.
            found = self.engine(options.engine).hosts(options.resources)
            hosts = [name for name in found or () if name not in options.resources.exclude] or None
            if found is not None and hosts is None:
                self.rounds_with_no_host.add(round_number)
        self._hosts[round_number] = time.monotonic(), hosts
        self._rounds_with_old_hosts.discard(round_number)

    def limits(self, round_number: int) -> Limits:
        """Returns the site's limits on a round's launches, or raises Unanswered."""
        if round_number not in self._limits:
            options = self.options(round_number)
            self.engine(options.engine).max_size()  # If the scheduler is down, this raises before more is asked.
            self.hosts(round_number)  # The size of the nodes is a limit too.
            self._limits[round_number] = self.engine(options.engine).limits(options.resources).on(options.resources)
        return self._limits[round_number]

    def needs(self, round_number: int) -> dict[str, str]:
        """Returns what each stage of a round's launches needs of its host."""
        setup = self.options(round_number).setup
        return {
            script.FOLDER: need("folder", storable(os.fsdecode(self.manifest.folder))),
            script.PYTHON: need("python", storable(sys.executable)),
            script.STORE: need("store", self.location.url),
            script.GPUS: need("gpus", str(self.options(round_number).resources.gpus)),
            script.SETUP: need("setup", KeyFile().digest(setup) if setup else ""),
        }
