"""The process behind `--notify`. It follows one job until there is something to tell, and tells it.

It is in a session of its own, and outlives the command that started it unless a scheduler kills it. Inside a job it
cannot wait for that job's end, so it tells of the first failure, and goes by the tapes alone.
"""

import contextlib
import os
import sys
import threading
import time

import msgspec

from jobtape._base.errors import Error, InvalidArgument, StoreUnavailable
from jobtape._format import keys
from jobtape._format.records import Start
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.recent_jobs import RecentJob, listed_job
from jobtape._jobs.scheduler_answers import Patience
from jobtape._jobs.stacks import rank_of
from jobtape._jobs.verdict_pages import default_name_of, element_named
from jobtape._notify.events import Event, event_of
from jobtape._notify.link import SENDING, Order, tag_of
from jobtape._notify.receipts import is_in_hand
from jobtape._notify.sender import Sender
from jobtape._system import descriptors, host
from jobtape._system.own_processes import prepare_own_process

_PAUSE_S, _SHORT_PAUSE_S = 10.0, 0.25
_HURRIES_FOR_S = 10.0
_REST_FACTOR = 20
_GIVES_UP_AFTER_S = 86400.0
_PATIENCE = Patience(_PAUSE_S, 25)
_FIRST_RANK_IN_CROWD = 8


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
                if event := job and event_of(job, self._order.policy.tells_of_end, self._order.start is not None):
                    if not self._can_leave(event):
                        self._deliver(event)
                    return
                if job.status.is_settled if job else is_let_go:
                    return
                seen_at = began
            self._pause(time.monotonic() - began, is_let_go)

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
        catalog, element = self._catalog, element_named(self._order.job)
        key = keys.key_of(default_name_of(element) if element and not self._order.start else self._order.job)
        if stored := catalog.load_recorded(key) if self._order.start else catalog.skimmed_job(key):
            return RecentJob.of(stored)
        if self._order.start:
            raise StoreUnavailable("its tape has yet to reach the store")
        if not element:
            return None
        answer = catalog.answers.get(element[0], [element[1]], _PATIENCE).get(element[1])
        return listed_job(element[0], answer.inquiries) if answer and answer.inquiries else None

    def _is_spoken_for(self) -> bool:
        """Tells whether another of many ranks or elements has come first, so that this one need not read them all."""
        if not (start := self._order.start) or not _is_one_of_many(start) or not (place := start.placement):
            return False
        tags = ".".join(map(tag_of, self._order.policy.urls))
        key = keys.spokesman(host.user_name(), keys.key_of(start.job), f"{place.job_id}.{place.restarts}.{tags}")
        return not self._catalog.backend.create(key, b"")

    def _can_leave(self, event: Event) -> bool:
        """Tells whether an earlier step of this job has seen to the message, so that a script waits only once."""
        urls = self._order.policy.urls
        return self._order.start is not None and all(is_in_hand(self._catalog, url, event) for url in urls)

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
