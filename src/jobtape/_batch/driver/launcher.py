"""Sends submissions to their engines, polls and cancels them, and writes all of that in the ledger.

A submission is in the ledger before it is sent. So after a time-out, one that has no id is looked up by its name, and
sent again only if the engine has never heard of it. A dead driver's is withdrawn instead, since its submit command may
outlive it. Workers that come late then find no assignment.
"""

import collections
import contextlib
import os
import sys
import time
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from jobtape._base.errors import Outage, describe
from jobtape._base.text import storable
from jobtape._base.units import KIB, SECOND_US, now_us
from jobtape._batch.attempt_index import launched
from jobtape._batch.driver.open_batch import OpenBatch
from jobtape._batch.private.manifest import Assignment
from jobtape._batch.worker.script import launch_script, launch_variables
from jobtape._format import keys, packs, ranges
from jobtape._format.batches import LaunchEnd, LaunchId, LedgerEntry, Submission, Waiting
from jobtape._format.launches import CANCELLED, ENDED, LAUNCH_FAILURE, QUEUED, WITHDRAWN, Report
from jobtape._format.schedule import Schedule
from jobtape._format.states import LISTING_LAG_US
from jobtape._schedulers import runs_locally
from jobtape._schedulers.interface import Rejected, Request, Ticket, Unanswered
from jobtape._store.packing import ZipAppender

_MAX_OUTPUT_BYTES = 16 * KIB
_LONGEST_PAUSE_S = 30.0
_TRIES_AT_ONE_SIZE = 2
_FORGOTTEN = Report(ENDED, "the engine no longer knows of it")


class Launcher:
    """Keeps, in `reports`, the latest report on each launch whose end is not in the ledger.

    `most_launches` is the largest submission to make, which shrinks if the engine turns large ones away.
    """

    def __init__(self, batch: OpenBatch) -> None:
        self.most_launches = sys.maxsize
        self.outage = Outage(batch.notify)
        self.reports: dict[LaunchId, Report] = {}
        self._batch, self._schedule, ledger = batch, batch.schedule, batch.ledger
        self._pages: ZipAppender[LedgerEntry] = ZipAppender(
            ledger.backend, lambda _: keys.ledger_page(ledger.job_key, os.urandom(6).hex())
        )
        self._never_sent: set[int] = set()
        self._tries = collections.Counter[int]()
        self._accepted: dict[int, str] = {}
        self._missing_since: dict[LaunchId, float] = {}
        self._cancelled: set[LaunchId] = set()
        self.polled_at = self._submitted_at = float("-inf")
        self._pause_s = self._send_at = self._send_pause_s = 0.0
        for submission in self._schedule.submissions.values():
            self._track(submission)

    @property
    def poll_at(self) -> float:
        return self.polled_at + self._pause_s if self.reports else float("inf")

    @property
    def is_in_doubt(self) -> bool:
        """Whether a launch is missing from its engine's listing, and not yet taken for ended."""
        return any(launch in self._missing_since and one.phase != ENDED for launch, one in self.reports.items())

    def record(self, entries: Sequence[LedgerEntry], outputs: dict[LaunchId, bytes] | None = None) -> None:
        members = [packs.Member(keys.launch_output(one), data, now_us()) for one, data in (outputs or {}).items()]
        self._pages.push(entries, members)
        for entry in entries:
            self._schedule.apply(entry)

    def submit(self, assignment: Assignment) -> None:
        self._batch.lease.check()
        self._batch.private.put_assignment(assignment)
        self.record([assignment.submission])
        self._never_sent.add(assignment.submission.number)
        self._track(assignment.submission)

    def send(self) -> None:
        """Sends each submission that has no id yet."""
        for submission in self._live():
            if not submission.id and not self._has_ended(submission) and time.monotonic() >= self._send_at:
                try:
                    self._send(submission)
                    self._send_pause_s = 0
                except Unanswered as error:
                    self.outage.note(error)
                    self._send_pause_s = min(2 * self._send_pause_s or 2, _LONGEST_PAUSE_S)
                    self._send_at = time.monotonic() + self._send_pause_s

    def poll(self) -> None:
        """Asks each engine once for all its launches. It backs off while nothing changes, and as the batch ages."""
        live = [submission for submission in self._live() if submission.id]
        before, least_s = dict(self.reports), _LONGEST_PAUSE_S if live else 0.1
        for name in {submission.engine for submission in live}:
            own = [submission for submission in live if submission.engine == name]
            least_s = min(least_s, self._batch.engine(name).least_poll_s)
            try:
                self._update_reports(own, self._batch.engine(name).poll([_ticket(submission) for submission in own]))
            except Unanswered as error:
                self.outage.note(error)
        self.polled_at = time.monotonic()
        age_s = self.polled_at - self._submitted_at
        floor_s = max(least_s, min(age_s / 50, 10 * least_s))
        self._pause_s = floor_s if before != self.reports else max(floor_s, min(1.3 * self._pause_s, age_s / 10))
        self._pause_s = min(self._pause_s, 30 * least_s, _LONGEST_PAUSE_S)

    def expect_news(self) -> None:
        engines = {submission.engine for submission in self._live()}
        self._pause_s = min([self._pause_s, *(self._batch.engine(name).least_poll_s for name in engines)])

    def cancel(self, launches: Iterable[LaunchId]) -> None:
        """Cancels launches. This is safe to repeat, and should be repeated until they have ended."""
        indices = collections.defaultdict(list)
        for number, index in launches:
            if (number, index) not in self._cancelled and self.reports[number, index].phase != ENDED:
                indices[number].append(index)
        for number, own in indices.items():
            submission = self._schedule.submissions[number]
            with contextlib.suppress(Unanswered):
                if submission.id:
                    self._batch.engine(submission.engine).cancel(_ticket(submission), own)
                    self._cancelled.update((number, index) for index in own)
                    self.expect_news()
                else:  # If it was accepted after all, its workers will find no assignment.
                    self.reports |= {(number, index): Report(ENDED, "cancelled", verdict=CANCELLED) for index in own}

    def output(self, launch: LaunchId) -> bytes:
        submission = self._schedule.submissions[launch[0]]
        with contextlib.suppress(Unanswered, OSError):
            if submission.id:
                return (
                    self._batch.engine(submission.engine).output(_ticket(submission), launch[1], _MAX_OUTPUT_BYTES)
                    or b""
                )
        return b""

    def close(self, ends: Sequence[LaunchEnd], outputs: dict[LaunchId, bytes], keeps_output: bool) -> None:
        self.record(ends, outputs)
        for end in ends:
            del self.reports[end.launch]
        spent = {end.launch[0] for end in ends} - {number for number, _ in self.reports}
        for submission in (self._schedule.submissions[number] for number in spent):
            with contextlib.suppress(Unanswered, OSError):
                if not keeps_output or runs_locally(submission.engine):
                    self._batch.engine(submission.engine).discard(_ticket(submission))
                    os.rmdir(submission.folder)
        self._batch.private.discard([end.launch for end in ends], spent)

    def tidy(self) -> None:
        self._pages.push([], is_last=True)

    def waiting(self) -> tuple[Waiting, ...]:
        indices = collections.defaultdict(list)
        for (number, index), report in self.reports.items():
            if report.phase != ENDED and report.reason:
                indices[number, report.reason].append(index)
        return tuple(Waiting(number, ranges.gather(own), reason) for (number, reason), own in indices.items())

    def _track(self, submission: Submission) -> None:
        launches = ((submission.number, index) for index in range(len(submission.launches)))
        self.reports |= {launch: Report(QUEUED) for launch in launches if launch not in self._schedule.ends}
        self._submitted_at, self._pause_s = time.monotonic(), 0

    def _live(self) -> list[Submission]:
        return [self._schedule.submissions[number] for number in sorted({number for number, _ in self.reports})]

    def _has_ended(self, submission: Submission) -> bool:
        return all(report.phase == ENDED for launch, report in self.reports.items() if launch[0] == submission.number)

    def _send(self, submission: Submission) -> None:
        engine, number = self._batch.engine(submission.engine), submission.number
        if number not in self._never_sent and (found := engine.find(submission.name, submission.folder)):
            self._accepted[number] = found
        if number not in self._accepted and self._tries[number] >= _TRIES_AT_ONE_SIZE and len(submission.launches) > 1:
            # The engine answers, and yet will not take it: a site may limit how many jobs a user has queued.
            self.most_launches = len(submission.launches) // 2
            self._end_all(submission, Report(ENDED, "it was too large to be taken", verdict=WITHDRAWN))
            return
        if number not in self._accepted:
            assignment = self._batch.private.assignment(number)
            taped = (launched(summary).submission for summary in self._batch.attempt_index)
            if assignment is None or (number not in self._never_sent and number in taped):
                self._end_all(submission, _FORGOTTEN)
                return
            if number not in self._never_sent and not self._tries[number]:
                self._end_all(submission, Report(ENDED, "its driver went before it was taken", verdict=WITHDRAWN))
                return
            self._batch.lease.check()
            self._never_sent.discard(number)
            self._tries[number] += 1
            try:
                self._accepted[number] = self._submit_to_engine(assignment)
            except Rejected as error:
                self._end_all(submission, Report(ENDED, storable(str(error)), verdict=LAUNCH_FAILURE))
                return
        self.record([replace(submission, id=self._accepted[number])])

    def _submit_to_engine(self, assignment: Assignment) -> str:
        submission, users_own = assignment.submission, assignment.options.resources.exclude
        try:
            os.makedirs(submission.folder, 0o700, exist_ok=True)
        except OSError as error:
            raise Rejected(f"cannot make {submission.folder} for the launches' output: {describe(error)}") from None
        script = launch_script(assignment, self._batch.location, self._batch.ledger.job_key)
        variables = launch_variables(assignment, self._batch.private.cipher)
        name, size, at_once, folder = submission.name, len(submission.launches), submission.at_once, submission.folder
        request = Request(name, script, size, at_once, assignment.resources, folder, variables, assignment.fds.values())
        engine = self._batch.engine(submission.engine)
        try:
            return engine.submit(request)
        except Rejected:
            if request.resources.exclude == users_own:
                raise
        # Only the hosts that we avoid may be able to run it.
        return engine.submit(request._replace(resources=replace(request.resources, exclude=users_own)))

    def _end_all(self, submission: Submission, report: Report) -> None:
        self.reports |= {launch: report for launch in self.reports if launch[0] == submission.number}

    def _update_reports(self, asked: Collection[Submission], heard: dict[tuple[str, int], Report]) -> None:
        """Takes in a poll's answer. A listing may miss a launch for a while, so one absence proves nothing."""
        ids = {submission.number: submission.id or "" for submission in asked}
        for launch in [launch for launch in self.reports if launch[0] in ids]:
            if report := heard.get((ids[launch[0]], launch[1])):
                self._missing_since.pop(launch, None)
                self.reports[launch] = report
            elif self.reports[launch].phase != ENDED:
                missing_s = time.monotonic() - self._missing_since.setdefault(launch, time.monotonic())
                is_local = runs_locally(self._schedule.submissions[launch[0]].engine)  # Its listing cannot lag.
                if is_local or missing_s > LISTING_LAG_US / SECOND_US or self._batch.private.receipt(launch):
                    self.reports[launch] = replace(_FORGOTTEN, host=self.reports[launch].host)


def _ticket(submission: Submission) -> Ticket:
    return Ticket(submission.id or "", submission.name, len(submission.launches), submission.folder)


_CANCEL_AFTER_GRACE_S = 3.0


class Canceller:
    """Cancels the launches whose tasks are all halted.

    A worker that sees a halt ends its own tasks, with their grace. Cancelling through the engine is the last resort.
    """

    def __init__(self, schedule: Schedule, launcher: Launcher) -> None:
        self._schedule, self._launcher = schedule, launcher
        self._cancel_at: dict[LaunchId, float] = {}
        self._has_new_halts = True

    def note_halt(self) -> None:
        self._has_new_halts = True

    def cancel_all_now(self) -> None:
        """Has every launch cancelled at the next step, with no grace."""
        self._cancel_at = dict.fromkeys(self._launcher.reports, 0.0)

    def step(self) -> None:
        reports, now = self._launcher.reports, time.monotonic()
        for launch in reports if self._has_new_halts else ():
            in_round = self._schedule.submissions[launch[0]].round
            halts = [self._schedule.halt_of(task, in_round) for task in self._schedule.tasks_of(launch)]
            if all(halts):
                grace_s = max(halt.stop.grace_s if halt and halt.stop else float("inf") for halt in halts)
                cancel_at = now + grace_s + _CANCEL_AFTER_GRACE_S
                self._cancel_at[launch] = min(self._cancel_at.get(launch, cancel_at), cancel_at)
        if self._has_new_halts and self._cancel_at:
            self._launcher.poll()  # One that has just begun must not be taken for one that is queued.
        self._has_new_halts = False
        self._cancel_at = {launch: at for launch, at in self._cancel_at.items() if launch in reports}
        self._launcher.cancel([one for one, at in self._cancel_at.items() if now >= at or reports[one].phase == QUEUED])
