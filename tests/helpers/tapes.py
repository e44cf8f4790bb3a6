"""Making tapes inside the test's own process, where a test must choose each write and each round."""

import contextlib
import os
from unittest import mock

from msgspec.structs import replace

from jobtape._base.units import now_us
from jobtape._format.names import new_id
from jobtape._format.records import Outcome
from jobtape._recorder.messages import Announced
from jobtape._recorder.shipping_thread import ShippingThread
from jobtape._runner.admission import admit
from jobtape._runner.plan import make_plan
from jobtape._spool.folder import TapeFolder
from jobtape._spool.tape import SpooledTape
from jobtape._store.backends.connect import backend_for
from jobtape._store.shipping import Shipper


class Taping:
    """The recorder's own spool and shipper, without its processes. `start` overrides the start record."""

    def __init__(self, job="j", task="t", start=None, **options):
        is_exact = isinstance(options.get("segment_size"), int)  # It may then be smaller than a user may ask for.
        exact = {"segment_bytes": options.pop("segment_size")} if is_exact else {}
        config = make_plan("run", ["test"], "test", job=job, task=task, **options).config
        config = replace(config, limits=replace(config.limits, **exact))
        self.config = replace(config, start=replace(config.start, **(start or {})))
        self.folder = TapeFolder(config.start.spool)
        self._lock = self.folder.create(self.config)
        self.restart()
        self.ship()

    def restart(self):
        """As when the recorder is killed: all that it knew is forgotten."""
        if hasattr(self, "tape"):
            self.tape.close()
        self.tape = SpooledTape(self.config, self.folder)
        self._shipper = Shipper(self.tape, backend_for(self.config.location))

    def write(self, data, stream="stdout", time_us=None):
        self.tape.write(self.tape.stream(stream), data, time_us)
        return self

    def ship(self):
        self._shipper.ship()
        return self

    def finish(self, state="succeeded", time_us=None):
        self.tape.finish(Outcome(state, time_us or now_us(), 0 if state == "succeeded" else 1))
        self.ship()
        self.folder.remove()
        self.die()

    def die(self):
        self.tape.close()
        os.close(self._lock)


def record(job="j", task="t", output=b"output\n", state="succeeded", age_s=0, **start):
    """A finished tape, which may have ended some time ago."""
    time_us = now_us() - age_s * 1_000_000
    Taping(job, task, {"time_us": time_us, "id": new_id(time_us)} | start).write(output).finish(state, time_us)


def short_run(job=None, task=None, output=b"output\n", state="succeeded", age_s=0, tidies=None):
    """All that a short `run` does to the store, from admission to upkeep. `tidies` overrides its chance of that."""
    plan, time_us = make_plan("run", ["test"], "test", job=job, task=task), now_us() - age_s * 1_000_000
    attempt_id = new_id(time_us) if tidies is None else new_id(time_us)[:-1] + "10"[tidies]
    start = replace(plan.config.start, time_us=time_us, id=attempt_id)
    start = replace(start, spool=os.path.join(os.path.dirname(start.spool), attempt_id))
    config, _ = admit(replace(plan, config=replace(plan.config, start=start)))
    lock = (folder := TapeFolder(start.spool)).create(config)

    def report(message):
        if isinstance(message, Announced):
            tape.write(tape.stream("stdout"), output, time_us)
            tape.finish(Outcome(state, time_us, int(state != "succeeded")))
            shipping.finish()

    with contextlib.closing(SpooledTape(config, folder)) as tape, open(lock), _clock_at(time_us if age_s else None):
        (shipping := ShippingThread(tape, report)).run()
    return config.start


def _clock_at(time_us):
    """Sets back the time that goes into a tape's last status."""
    return mock.patch("jobtape._spool.tape.now_us", lambda: time_us) if time_us else contextlib.nullcontext()
