"""The process behind `--notify`. It follows one job until there is something to tell, and tells it.

It is in a session of its own, and outlives the command that started it unless a scheduler kills it. Inside a job it
cannot wait for that job's end, so it tells of the first failure, and goes by the tapes.
"""

import contextlib
import os
import sys
import threading
import time

import msgspec
from msgspec.structs import replace

from jobtape._base.errors import Error, InvalidArgument, StoreUnavailable
from jobtape._diagnosis.review import is_hung
from jobtape._format import keys
from jobtape._format.launches import Element
from jobtape._format.records import HUNG, Start
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.recent_jobs import FAILING, RecentJob, joined, listed_job
from jobtape._jobs.scheduler_answers import Patience
from jobtape._jobs.scheduler_ids import jobs_holding, with_scheduler
from jobtape._jobs.scheduler_verdicts import verdict_of
from jobtape._jobs.stacks import rank_of
from jobtape._jobs.verdict_pages import default_name_of, element_named, element_of, own_lines, plain_placement
from jobtape._notify.events import Event, event_of
from jobtape._notify.link import SENDING, Order, is_monitored, tag_of
from jobtape._notify.receipts import is_in_hand
from jobtape._notify.sender import Sender
from jobtape._store.tape import StoredTape
from jobtape._system import descriptors, host
from jobtape._system.own_processes import prepare_own_process

_PAUSE_S, _SHORT_PAUSE_S = 10.0, 0.25
_HURRIES_FOR_S = 10.0
_REST_FACTOR = 20
_GIVES_UP_AFTER_S = 86400.0
_PATIENCE = Patience(_PAUSE_S, 25)
_FIRST_RANK_IN_CROWD = 8
_SPOKESMAN_LASTS_S = 300


class Notifier:
    def __init__(self, order: Order) -> None:
        self.is_let_go = threading.Event()
        self._order, self._catalog = order, Catalog(order.location)
        self._catalog.answers.usual_patience = _PATIENCE
        self._sender = Sender(self._catalog, order.policy, order.store_flag)
        self._sender.on_sending, self._sender.on_error = self._after_preparing, self._after_error
        self._is_sending = False
        self._let_go_at = float("inf")

    def run(self) -> None:
        with contextlib.suppress(StoreUnavailable):
            if self._order.has_failed and self._is_spoken_for():
                return
        seen_at = time.monotonic()
        while time.monotonic() < seen_at + _GIVES_UP_AFTER_S:
            began, is_let_go = time.monotonic(), self.is_let_go.is_set()
            self._let_go_at = min(self._let_go_at, began) if is_let_go else self._let_go_at
            with contextlib.suppress(StoreUnavailable):
                job = self._load()
                if event := job and event_of(job, self._tells_of_end(), self._order.start is not None):
                    if not self._can_leave(event):
                        self._deliver(event)
                    if event.kind != HUNG or not self._tells_of_end():  # A job that hangs may yet succeed.
                        return
                if job.status.is_settled if job else is_let_go:
                    return
                seen_at = began
            self._pause(time.monotonic() - began, is_let_go)

    def _tells_of_end(self) -> bool:
        """Inside a scheduler's job, a success is left to any monitor that runs, since that sees the whole job's."""
        order = self._order
        if not (order.policy.tells_of_end and order.start and (place := order.start.placement)):
            return order.policy.tells_of_end
        return place.array_index is None and not is_monitored(order.location, order.policy)

    def _pause(self, took_s: float, is_let_go: bool) -> None:
        """Waits for the next look. A rank that has ended looks often at first, since the others are about to end."""
        start = self._order.start
        if not is_let_go:
            self.is_let_go.wait(max(_PAUSE_S, took_s * _REST_FACTOR))
        elif start and rank_of(start) is not None and time.monotonic() < self._let_go_at + _HURRIES_FOR_S:
            time.sleep(max(_SHORT_PAUSE_S, took_s))
        else:
            descriptors.point_at_null(1)
            time.sleep(max(_PAUSE_S, took_s * _REST_FACTOR))

    def _load(self) -> RecentJob | None:
        catalog, name = self._catalog, self._order.job
        if self._order.start:
            if not (stored := catalog.load_recorded(keys.key_of(name))):
                raise StoreUnavailable("its tape has yet to reach the store")
            self._learn_why_signalled(stored)
            return RecentJob.of(stored)
        element = element_named(with_scheduler(catalog, name))
        if stored := catalog.skimmed_job(keys.key_of(default_name_of(element) if element else name)):
            return RecentJob.of(stored)
        return element and self._listed(element)

    def _learn_why_signalled(self, job: StoredJob) -> None:
        """A cancel and a time limit look alike from inside. Only the scheduler's lines in the job's output differ."""
        if not (job.verdicts and (own := self._order.start and element_of(self._order.start))):
            return
        if signalled := {element_of(tape.start) for tape in job.newest if _was_signalled(tape)}:
            scheduler, job_id, _ = own
            answer = self._catalog.answers.get(scheduler, [job_id], Patience()).get(job_id)
            job.verdicts.learn(
                replace(verdict_of(scheduler, one), lines=own_lines(scheduler, one.output_paths))
                for one in (answer.inquiries if answer else ())
                if (scheduler, one.id, one.array_index) in signalled
            )

    def _listed(self, element: Element) -> RecentJob | None:
        """Returns a scheduler's job as a monitor would name it, so that they do not both tell of it."""
        answer = self._catalog.answers.get(element[0], [element[1]], _PATIENCE).get(element[1])
        if not (answer and answer.inquiries):
            return None
        listed = listed_job(element[0], answer.inquiries)
        jobs = joined(self._catalog, jobs_holding(self._catalog, element), [listed], 0)
        troubled = [job for job in jobs if job.failures or is_hung(job)]
        return next(iter(troubled or (jobs if listed.status.is_settled else [])), listed)

    def _is_spoken_for(self) -> bool:
        """Tells whether another of many ranks or elements has come first, so that this one need not read them all.

        That one may have been killed before it could send, so another takes its turn every few minutes.
        """
        if not (start := self._order.start) or not _is_one_of_many(start) or not (place := start.placement):
            return False
        tags = ".".join(map(tag_of, self._order.policy.urls))
        turn = f"{place.job_id}.{place.restarts}.{tags}.{time.time() // _SPOKESMAN_LASTS_S:.0f}"
        key = keys.spokesman(host.user_name(), keys.key_of(start.job), turn)
        return not self._catalog.backend.create(key, b"")

    def _can_leave(self, event: Event) -> bool:
        """Tells whether the message is better left to another.

        An earlier step of this job may have it in hand. If the job was only told to end, a monitor will know why,
        and if it has been requeued, its next run will tell.
        """
        order, stored = self._order, event.job.stored
        if not (order.start and stored):
            return False
        failed = [tape for tape in stored.newest if tape.state in FAILING]
        if (place := plain_placement(order.start)) and failed and all(map(_was_signalled, failed)):
            run = stored.verdicts and stored.verdicts.last_run((place.scheduler, place.job_id, place.array_index))
            if (run and run.report.restarts > place.restarts) or is_monitored(order.location, order.policy):
                return True
        return all(is_in_hand(self._catalog, url, event) for url in order.policy.urls)

    def _deliver(self, event: Event) -> None:
        """Tries until every destination has been told, by us or by another, or a day has gone by."""
        self._sender.add(event)
        until = time.monotonic() + _GIVES_UP_AFTER_S
        for tries in range(sys.maxsize):
            self._sender.start()
            self._sender.join()
            if not self._sender.waiting or time.monotonic() > until:
                return
            if self._sender.has_failed:
                descriptors.point_at_null(1)
            else:  # Another rank is sending, and a launcher may kill it as soon as ours ends.
                self._after_preparing()
            time.sleep(_SHORT_PAUSE_S if tries * _SHORT_PAUSE_S < _HURRIES_FOR_S else _PAUSE_S / 2)

    def _after_preparing(self) -> None:
        if not self._is_sending:
            self._is_sending = True
            _reply(SENDING)

    def _after_error(self, error: Error) -> None:
        later = "" if isinstance(error, InvalidArgument) else "; `jobtape monitor` sends it if this host cannot"
        _reply(f"{error}{later}\n".encode(errors="replace"))


def _was_signalled(tape: StoredTape) -> bool:
    return tape.state in FAILING and tape.was_told_to_end


def _is_one_of_many(start: Start) -> bool:
    is_element = start.placement is not None and start.placement.array_index is not None
    return is_element or (rank_of(start) or 0) >= _FIRST_RANK_IN_CROWD


def _reply(data: bytes) -> None:
    with contextlib.suppress(OSError):  # Whoever started us may have gone.
        os.write(1, data)


def main() -> None:
    """Reads its order from the first line of its input. A second line, or the end, means that it is let go."""
    prepare_own_process("jobtape-notify")
    descriptors.close_all(fd for fd in descriptors.inheritable_fds() if fd > 2)
    os.chdir("/")
    notifier = Notifier(msgspec.json.decode(sys.stdin.buffer.readline(), type=Order))

    def listen() -> None:
        sys.stdin.buffer.readline()
        notifier.is_let_go.set()

    threading.Thread(target=listen, name="listening", daemon=True).start()
    try:
        notifier.run()
    finally:
        os._exit(0)
