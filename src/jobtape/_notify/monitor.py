"""Follows all of a user's jobs, recorded or not, and tells of each that fails, hangs or is lost.

A full pass reads every job of the time that it covers. Between those, it reads only the jobs that had not ended and
the index's new entries, and asks each scheduler for its last few minutes.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from jobtape._base.errors import NotFound, Outage
from jobtape._base.settings import NotifyPolicy, state_path
from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.recent_jobs import RecentJob, SchedulerLists, jobs_since, joined
from jobtape._jobs.scheduler_answers import Patience
from jobtape._notify import receipts
from jobtape._notify.events import event_of
from jobtape._notify.link import pulse_paths, tag_of
from jobtape._notify.sender import Sender
from jobtape._store.recent import RecentEntry
from jobtape._system import host

PAUSE_S = 10.0

_REST_FACTOR = 4  # A slow scheduler or store is asked less often.
_FULL_PASS_EVERY_US = 600 * SECOND_US
_LATE_BY_US = 3600 * SECOND_US  # A job is found lost, or its tapes are shipped, well after it has ended.
_ENTRIES_LATE_BY_US, _ENDS_LATE_BY_US = 600 * SECOND_US, 120 * SECOND_US
_GIVES_UP_AFTER_US = 7 * 86400 * SECOND_US
_PATIENCE = Patience(PAUSE_S / 2, 25, is_shared=False)


class Monitor:
    """It begins at `since_us`, or else where the last monitor of this store and these destinations left off."""

    def __init__(
        self,
        catalog: Catalog,
        policy: NotifyPolicy,
        sender: Sender,
        since_us: int | None,
        notify: Callable[[str], None],
    ) -> None:
        self._catalog, self._policy, self._sender, self._notify = catalog, policy, sender, notify
        catalog.answers.usual_patience = _PATIENCE
        self._lists = SchedulerLists(self._notify_once)
        name = " ".join([*sorted(map(tag_of, policy.urls)), catalog.location.url])
        self._path = state_path("monitor", keys.key_of(name))
        self._since_us = since_us
        self._notices: set[str] = set()
        self._open_keys: set[str] = set()
        self._entries: set[RecentEntry] = set()
        self._ended: set[tuple[str, int]] = set()
        self._told: set[tuple[str, str, int, int]] = set()
        self._polled_us = self._full_pass_us = 0

    def run(self) -> NoReturn:
        outage = Outage(self._notify)
        while True:
            began = time.monotonic()
            with outage.tolerate():
                self.poll()
                self._pulse()
            time.sleep(max(PAUSE_S, (time.monotonic() - began) * _REST_FACTOR))

    def once(self) -> bool:
        """Makes one pass, and tells whether it saw all that it should and could send all that it tried to."""
        self.poll()
        self._sender.join()
        self._save()
        return self._lists.is_complete and not self._sender.has_failed

    def poll(self) -> None:
        """Looks at the jobs, and starts sending what is new."""
        began_us = now_us()
        entries = set(self._entries_since((self._polled_us or began_us) - _ENTRIES_LATE_BY_US))
        new_keys = {one.job_key for one in entries - self._entries} if self._polled_us else set()
        stored = self._load(self._open_keys | new_keys)
        is_full = began_us > self._full_pass_us + _FULL_PASS_EVERY_US or self._has_listed_news()
        jobs = joined(self._catalog, stored, [], 0)
        if is_full:
            jobs = list({job.name: job for job in (*jobs, *self._full_pass(began_us))}.values())
        self._entries, self._polled_us = entries, began_us
        self._open_keys = {job.stored.key for job in jobs if job.stored and not job.status.is_settled}
        events = {
            (event.job_key, event.kind, event.began_us, job.failures): event
            for job in sorted(jobs, key=lambda job: job.end_us)
            if (event := event_of(job, self._policy.tells_of_end))
        }
        for key in (key for key in events if key not in self._told):
            self._sender.add(events[key])
        self._told = set(events) if is_full else self._told | events.keys()
        self._sender.start()
        if is_full:
            self._save()

    def _full_pass(self, began_us: int) -> list[RecentJob]:
        self._full_pass_us = 0  # If the store fails us, the pass is still due.
        if self._since_us is None:
            self._since_us = self._first_us()
        jobs = jobs_since(self._catalog, self._since_us, self._lists)
        self._full_pass_us = began_us
        if self._lists.is_complete:
            self._since_us = max(self._since_us, began_us - _LATE_BY_US)
        return jobs

    def _has_listed_news(self) -> bool:
        """Tells whether a scheduler lists something new that may be worth a message, or answers after a silence."""
        was_complete, listed = self._lists.is_complete, self._lists.since(self._polled_us - _ENDS_LATE_BY_US)
        wanted = (job for job in listed if event_of(job, self._policy.tells_of_end))
        ended = {(job.name, job.end_us if job.spans_us and job.status.is_settled else 0) for job in wanted}
        before, self._ended = self._ended, ended
        return not ended <= before or (self._lists.is_complete and not was_complete)

    def _entries_since(self, time_us: int) -> list[RecentEntry]:
        return list(itertools.takewhile(lambda one: one.time_us >= time_us, self._catalog.recent(host.user_name())))

    def _load(self, job_keys: set[str]) -> list[StoredJob]:
        jobs: list[StoredJob] = []
        for key in job_keys:
            with contextlib.suppress(NotFound):  # It is being removed.
                jobs += filter(None, [self._catalog.skimmed_recorded(key)])
        return jobs

    def _first_us(self) -> int:
        """Returns where the last monitor left off. The first goes back an hour, or to any message that is unsent."""
        with contextlib.suppress(OSError, ValueError), open(self._path) as file:
            return max(int(file.read()), now_us() - _GIVES_UP_AFTER_US)
        unsent_us = receipts.oldest_unsent_us(self._catalog, self._policy.urls) or now_us()
        return max(min(unsent_us, now_us() - _LATE_BY_US), now_us() - _GIVES_UP_AFTER_US)

    def _save(self) -> None:
        """Notes where the next monitor should begin. Without the note, it only has less to catch up on."""
        since_us = min([self._since_us or 0, *(event.job.end_us for event in self._sender.waiting)])
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            with open(draft := f"{self._path}.{os.getpid()}", "w") as file:
                file.write(str(since_us))
            os.replace(draft, self._path)

    def _pulse(self) -> None:
        """Shows jobs that they need not stay for their messages, unless this host cannot send them either."""
        with contextlib.suppress(OSError):
            for path in () if self._sender.has_failed else pulse_paths(self._catalog.location, self._policy):
                Path(path).touch(0o600)

    def _notify_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            self._notify(text)
