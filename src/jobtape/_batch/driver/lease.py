"""Makes sure that a job has one driver. A new one claims the number after the last one's, once that one is stale."""

import os
import time

from msgspec.structs import replace

from jobtape._base.errors import Refused
from jobtape._base.units import now_us
from jobtape._format import keys, names, records
from jobtape._format.batches import DriverRecord, Waiting
from jobtape._format.ranges import Ranges
from jobtape._jobs.ledger import Ledger
from jobtape._schedulers.placement import host_name
from jobtape._store import recent
from jobtape._system import host

_HEARTBEAT_S = 30.0
_NEWS_AT_MOST_EVERY_S = 0.5


class HasDriver(Refused):
    pass


def has_driver(ledger: Ledger, job: str) -> HasDriver:
    where = f", on {ledger.claim.driver.host}" if ledger.claim.is_alive and ledger.claim.driver else ""
    return HasDriver(f"{job} already has a driver{where}; wait for it, or stop it")


class Lease:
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
        recent.add(self._backend, recent.JobStart(self._record.user, self._record.id, "map", self._job))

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

    def _write(self, record: DriverRecord) -> None:
        self.check()
        self._backend.put(self._key, [records.encode(record)])
        self._record, self._written_at = record, time.monotonic()
