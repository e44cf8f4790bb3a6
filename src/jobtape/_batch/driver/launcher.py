"""Sends submissions to their engines, polls and cancels them, and writes all of that in the ledger.

A submission is in the ledger before it is sent. So after a time-out, one that has no id is looked up by its name, and
sent again only if the engine has never heard of it. A dead driver's is withdrawn instead, since its submit command may
outlive it. Workers that come late then find no assignment.
"""

import collections
import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from jobtape._base.errors import Outage, describe
from jobtape._base.text import storable
from jobtape._base.units import KIB, SECOND_US, now_us
from jobtape._batch import shares
from jobtape._batch.attempt_index import launched
from jobtape._batch.driver.open_batch import OpenBatch
from jobtape._batch.private.manifest import Assignment
from jobtape._batch.worker.script import LISTEN_EVERY_S, launch_script, launch_variables
from jobtape._format import keys, packs, ranges
from jobtape._format.batches import LaunchEnd, LaunchId, LedgerEntry, Submission, Waiting
from jobtape._format.launches import CANCELLED, ENDED, LAUNCH_FAILURE, QUEUED, WITHDRAWN, Report
from jobtape._format.schedule import Schedule
from jobtape._format.states import LISTING_LAG_US
from jobtape._schedulers import runs_locally, scheduler_named
from jobtape._schedulers.interface import QueueFull, Rejected, Request, Ticket, Unanswered
from jobtape._store.packing import ZipAppender

_MAX_OUTPUT_BYTES = 16 * KIB
_LONGEST_PAUSE_S = 30.0
_TRIES_AT_ONE_SIZE = 2
_LEAVES_QUEUE_S = 1.0
_FORGOTTEN = Report(ENDED, "the engine no longer knows of it")
_NOT_NEEDED = Report(ENDED, "other launches ran its tasks", verdict=WITHDRAWN)


class Launcher:
    """Keeps, in `reports`, the latest report on each launch whose end is not in the ledger.

    `most_launches` is the largest submission to make. A full queue halves it, and room doubles it.
    """

    def __init__(self, batch: OpenBatch) -> None:
        self.most_launches = sys.maxsize
        self.outage = Outage(batch.notify)
        self.reports: dict[LaunchId, Report] = {}
        self._batch, self._schedule, ledger = batch, batch.schedule, batch.ledger
        self._pages: ZipAppender[LedgerEntry] = ZipAppender(
            ledger.backend, lambda _items, _size: keys.ledger_page(ledger.job_key, os.urandom(6).hex())
        )
        self._never_sent: set[int] = set()
        self._tries = collections.Counter[int]()
        self._accepted: dict[int, str] = {}
        self._missing_since: dict[LaunchId, float] = {}
        self._cancelled: set[LaunchId] = set()
        self._idle: set[LaunchId] = set()
        self._send_at = self._send_pause_s = 0.0
        self._was_refused = False
        for submission in self._schedule.submissions.values():
            self._track(submission)

    @property
    def poll_at(self) -> float:
        return min((self._batch.pacer(one.engine).poll_at for one in self._live() if one.id), default=float("inf"))

    @property
    def has_unsent(self) -> bool:
        """Whether a submission is still waiting for its engine to take it."""
        return any(not one.id and not self._has_ended(one) for one in self._live())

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
                except QueueFull as error:
                    self._make_way(submission, str(error))
                except Unanswered as error:
                    self.outage.note(error)
                    self._put_off_sending()
                    self._send_at = max(self._send_at, self._batch.pacer(submission.engine).allowed_at)

    def poll(self, is_urgent: bool = False) -> None:
        """Asks each engine whose turn it is, once for all its launches. An urgent poll does not wait for its turn."""
        live = [submission for submission in self._live() if submission.id]
        for name in {submission.engine for submission in live}:
            pacer = self._batch.pacer(name)
            if not is_urgent and time.monotonic() < pacer.poll_at:
                continue
            own, before = [submission for submission in live if submission.engine == name], dict(self.reports)
            try:
                self._update_reports(own, pacer.engine.poll([_ticket(submission) for submission in own]))
            except Unanswered as error:
                self.outage.note(error)
            cancelled = self._cancelled.intersection(self.reports)
            pacer.note_poll(before != self.reports, any(self.reports[one].phase != ENDED for one in cancelled))
            self._report_endless_waits()

    def read_receipts(self, news: Iterable[int]) -> None:
        """Learns from the store which launches have ended, so that a rationed engine need not be asked.

        `news` has the tasks whose attempts have changed. Only a launch that is between tasks is looked at.
        """
        index = self._batch.attempt_index
        concerned = set(filter(None, map(index.launch_of, news)))
        for launch in {mate for one in concerned for mate in self._schedule.team_of(one)}.intersection(self.reports):
            if launch in concerned or (self.reports[launch].phase != QUEUED and not index.tried_by(launch)):
                self._idle.discard(launch) if index.running_in(launch) else self._idle.add(launch)
        self._idle.intersection_update(self.reports)
        for launch in list(self._idle):
            submission = self._schedule.submissions[launch[0]]
            pacer = self._batch.pacer(submission.engine)
            is_open = pacer.is_rationed and submission.id and self.reports[launch].phase != ENDED
            if not (is_open and (receipt := self._batch.private.receipt(launch))):
                continue
            if not receipt.finished_on:
                if self.reports[launch].reason is None:  # Otherwise it has been requeued, and waits.
                    pacer.expect_news()
                continue
            with contextlib.suppress(Unanswered):
                if report := pacer.engine.completion_of(_ticket(submission), launch[1]):
                    self.reports[launch] = replace(report, host=receipt.finished_on)

    def withdraw_spare(self) -> None:
        """Withdraws the launches that have not begun, once others have begun all the tasks of their submission."""
        index, spare = self._batch.attempt_index, collections.defaultdict(list)
        for launch, report in self.reports.items():
            if report.phase == QUEUED and self._schedule.submissions[launch[0]].teams and not index.tried_by(launch):
                spare[launch[0]].append(launch)
        for number, launches in spare.items():
            submission = self._schedule.submissions[number]
            # The last task of a share is the likeliest to be waiting.
            lasts = (share[-1][1] - 1 for share in submission.launches)
            tasks = itertools.chain(lasts, *map(ranges.spread, submission.launches))
            if submission.id and not any(index.awaits_start(task, number) for task in tasks):
                with contextlib.suppress(Unanswered):
                    self._batch.engine(submission.engine).cancel(_ticket(submission), [one[1] for one in launches])
                    self.reports |= dict.fromkeys(launches, _NOT_NEEDED)

    def expect_news(self) -> None:
        """Has the engines that cost nothing to ask polled soon."""
        for pacer in self._batch.pacers.values():
            if not pacer.is_rationed:
                pacer.expect_news()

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
                    self._batch.pacer(submission.engine).note_cancel()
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
        if any(end.report.verdict != WITHDRAWN for end in ends) and self._was_refused:
            self._send_at = min(self._send_at, time.monotonic() + _LEAVES_QUEUE_S)
        spent = {end.launch[0] for end in ends} - {number for number, _ in self.reports}
        for submission in (self._schedule.submissions[number] for number in spent):
            with contextlib.suppress(Unanswered, OSError):
                if not keeps_output or runs_locally(submission.engine):
                    self._batch.engine(submission.engine).discard(_ticket(submission))
                    os.rmdir(submission.folder)
        self._batch.private.discard([end.launch for end in ends], spent)
        for number in (number for number in spent if self._schedule.submissions[number].teams):
            backend, folder = self._batch.ledger.backend, shares.folder_of(self._batch.ledger.job_key, number)
            teams = (folder + team for team in backend.names(folder))
            backend.delete([team + name for team in teams for name in backend.names(team)])

    def tidy(self) -> None:
        self._pages.push([], is_last=True)

    def waiting(self) -> tuple[Waiting, ...]:
        indices = collections.defaultdict(list)
        for (number, index), report in self.reports.items():
            if report.phase != ENDED and report.reason:
                indices[number, report.reason].append(index)
        return tuple(
            Waiting(number, ranges.gather(own), "; ".join(filter(None, (reason, self._advice(number, reason)))))
            for (number, reason), own in indices.items()
        )

    def _advice(self, number: int, reason: str) -> str | None:
        return self._batch.engine(self._schedule.submissions[number].engine).advice_on(reason)

    def _report_endless_waits(self) -> None:
        waits = {(number, report.reason) for (number, _), report in self.reports.items() if report.phase == QUEUED}
        for number, reason in waits:
            submission = self._schedule.submissions[number]
            if reason and (advice := self._advice(number, reason)):
                then = "to change its options, `jobtape stop` the batch and then `jobtape redo` it"
                self._batch.notify_once(f"job {submission.id} will not start as it is ({reason}): {advice}; {then}")
            elif reason and submission.round in self._batch.rounds_with_no_host:
                advice = "check --cpus, --mem, --gpus, --time, --queue and --exclude"
                self._batch.notify_once(f"no node that is up fits the request, so it may wait for ever; {advice}")

    def _put_off_sending(self) -> None:
        self._send_pause_s = min(2 * self._send_pause_s or 2, _LONGEST_PAUSE_S)
        self._send_at = time.monotonic() + self._send_pause_s

    def _make_way(self, submission: Submission, reason: str) -> None:
        """Answers a full queue. A submission of several launches is withdrawn, and a single launch waits for room."""
        self._batch.notify_once(f"the queue has no room for more of your jobs ({reason}); submitting as it makes room")
        self._was_refused, self.most_launches = True, max(len(submission.launches) // 2, 1)
        if len(submission.launches) > 1:
            self._set_all(submission, Report(ENDED, "it was too large to be taken", verdict=WITHDRAWN))
        else:
            self._set_all(submission, Report(QUEUED, reason=storable(reason)))
            self._put_off_sending()

    def _widen(self, taken: int) -> None:
        """Doubles the largest submission, if two in a row have been taken."""
        if taken >= self.most_launches and not self._was_refused:
            self._batch.notify_once("the queue has room again; submitting more at a time")
            self.most_launches *= 2
        self._was_refused = False

    def _track(self, submission: Submission) -> None:
        launches = ((submission.number, index) for index in range(len(submission.launches)))
        self.reports |= {launch: Report(QUEUED) for launch in launches if launch not in self._schedule.ends}

    def _live(self) -> list[Submission]:
        return [self._schedule.submissions[number] for number in sorted({number for number, _ in self.reports})]

    def _has_ended(self, submission: Submission) -> bool:
        return all(report.phase == ENDED for launch, report in self.reports.items() if launch[0] == submission.number)

    def _send(self, submission: Submission) -> None:
        engine, number = self._batch.engine(submission.engine), submission.number
        if number not in self._never_sent and (found := engine.find(submission.name, submission.folder)):
            self._accepted[number] = found
        if number not in self._accepted and self._tries[number] >= _TRIES_AT_ONE_SIZE and len(submission.launches) > 1:
            raise QueueFull("it answers, and yet does not take them")
        if number not in self._accepted:
            assignment = self._batch.private.assignment(number)
            taped = (launched(summary).submission for summary in self._batch.attempt_index)
            if assignment is None or (number not in self._never_sent and number in taped):
                self._set_all(submission, _FORGOTTEN)
                return
            if number not in self._never_sent and not self._tries[number]:
                self._set_all(submission, Report(ENDED, "its driver went before it was taken", verdict=WITHDRAWN))
                return
            self._batch.lease.check()
            is_first_try = number in self._never_sent
            self._never_sent.discard(number)
            self._tries[number] += 1
            try:
                self._accepted[number] = self._submit_to_engine(assignment)
            except QueueFull:
                if is_first_try:  # It was certainly not taken, so there is no need to look it up.
                    self._never_sent.add(number)
                    del self._tries[number]
                raise
            except Rejected as error:
                self._set_all(submission, Report(ENDED, storable(str(error)), verdict=LAUNCH_FAILURE))
                return
        self.record([replace(submission, id=self._accepted[number])])
        self._set_all(submission, Report(QUEUED))
        self._widen(len(submission.launches))
        self._batch.pacer(submission.engine).note_submission(is_alone=len(self._live()) == 1)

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
        request = request._replace(hosts=[host for host, _ in submission.slots_on])
        engine = self._batch.engine(submission.engine)
        try:
            return engine.submit(request)
        except Rejected:
            if request.resources.exclude == users_own:
                raise
        # Only the hosts that we avoid may be able to run it.
        return engine.submit(request._replace(resources=replace(request.resources, exclude=users_own)))

    def _set_all(self, submission: Submission, report: Report) -> None:
        self.reports |= {launch: report for launch in self.reports if launch[0] == submission.number}

    def _update_reports(self, asked: Collection[Submission], heard: dict[tuple[str, int], Report]) -> None:
        """Takes in a poll's answer. A listing may miss a launch for a while, so one absence proves nothing."""
        ids = {submission.number: submission.id or "" for submission in asked}
        for launch in [launch for launch in self.reports if launch[0] in ids]:
            if self.reports[launch] is _NOT_NEEDED:
                continue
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
        """Has every launch cancelled at the next step, with no grace, unless its worker would get no warning."""
        self._cancel_at = dict.fromkeys(filter(self._is_warned, self._launcher.reports), 0.0)

    def step(self) -> None:
        reports, now = self._launcher.reports, time.monotonic()
        grace_of_team = functools.cache(self._grace_s)
        for launch in reports if self._has_new_halts else ():
            if (grace_s := grace_of_team(self._schedule.team_of(launch)[0])) is not None:
                cancel_at = now + grace_s + _CANCEL_AFTER_GRACE_S + (0 if self._is_warned(launch) else LISTEN_EVERY_S)
                self._cancel_at[launch] = min(self._cancel_at.get(launch, cancel_at), cancel_at)
        if self._has_new_halts and self._cancel_at:
            self._launcher.poll(is_urgent=True)  # One that has just begun must not be taken for one that is queued.
        self._has_new_halts = False
        self._cancel_at = {launch: at for launch, at in self._cancel_at.items() if launch in reports}
        self._launcher.cancel([one for one, at in self._cancel_at.items() if now >= at or reports[one].phase == QUEUED])

    def _grace_s(self, launch: LaunchId) -> float | None:
        """Returns how long a launch's tasks may take to end, or None unless all that it might run are halted."""
        in_round = self._schedule.submissions[launch[0]].round
        halts = [self._schedule.halt_of(task, in_round) for task in self._schedule.tasks_open_to(launch)]
        return max(one.stop.grace_s if one and one.stop else float("inf") for one in halts) if all(halts) else None

    def _is_warned(self, launch: LaunchId) -> bool:
        """Tells whether a cancel reaches the worker. In an allocation it ends only the command that started that."""
        return not scheduler_named(self._schedule.submissions[launch[0]].engine).is_allocation
