"""Records the end of each launch. If a launch ran none of its tasks, each gets a tape that says why.

Those tapes are in the store before the launch's end is in the ledger. So if a launch has ended and a task has no tape
from it, the task was handed back, and can be given to another launch. In a team, the end lists those tasks.
"""

import collections
import os
import time
from collections.abc import Container, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from jobtape._base.settings import Settings
from jobtape._base.units import SECOND_US, now_us
from jobtape._batch.driver.launcher import Launcher
from jobtape._batch.driver.open_batch import OpenBatch
from jobtape._batch.shares import DRIVERS_RUN, Shares
from jobtape._batch.worker import script
from jobtape._batch.worker.script import LaunchProgress
from jobtape._format import launches, ranges
from jobtape._format.batches import Halt, LaunchEnd, LaunchId, Submission, WorkerReceipt
from jobtape._format.launches import Report
from jobtape._format.names import STDERR
from jobtape._format.pieces import Frame
from jobtape._format.records import CANCELLED, FAILED, LOST, MAX_TASKS, NOT_LAUNCHED, RUNNING, Outcome, PlaceInBatch
from jobtape._format.states import LISTING_LAG_US
from jobtape._schedulers import runs_locally
from jobtape._secrets.detection import values_to_mask
from jobtape._secrets.masking import Masker
from jobtape._store.packing import InMemoryTape, Packer, make_short_tape

_MOST_TAPES_PER_LAUNCH = 100  # They would all say the same, and the rest are handed back.
_LINES_OF_A_QUIET_LAUNCH = 2
_WAIT_FOR_REASON_S = 5.0
_CAUSES = {script.FOLDER: "missing-input", script.PYTHON: "missing-executable", script.STORE: "filesystem"}


class _EndedLaunch(NamedTuple):
    """A launch that has ended, and all that it left."""

    launch: LaunchId
    submission: Submission
    report: Report
    receipt: WorkerReceipt | None
    output: bytes
    progress: LaunchProgress

    @property
    def host(self) -> str:
        return self.report.host or self.progress.host or ""


class LaunchCloser:
    def __init__(self, batch: OpenBatch, launcher: Launcher) -> None:
        self._batch, self._launcher = batch, launcher
        self._schedule, self._attempt_index = batch.schedule, batch.attempt_index
        self._first_seen_at: dict[LaunchId, float] = {}

    @property
    def has_new_end(self) -> bool:
        return any(launch not in self._first_seen_at for launch in self._ended_launches())

    def step(self) -> set[int]:
        """Closes the launches that can be closed, and returns the tasks that there is news of."""
        closing = [ended for ended in map(self._examine, self._ended_launches()) if self._can_close(ended)]
        if not closing:
            return set()
        local = (ended for ended in closing if runs_locally(ended.submission.engine))
        if any(ended.progress.receipt or not ended.receipt for ended in local):
            self._salvage()
        news = self._attempt_index.look()
        held = self._held_by(closing)
        if in_memory := [tape for ended in closing for tape in self._missing_tapes(ended, held[ended.launch])]:
            Packer(self._batch.ledger.backend, self._batch.ledger.job_key).add(in_memory)
            news |= self._attempt_index.look()
        self._halt_cancelled([ended for ended in closing if ended.report.verdict == launches.CANCELLED], held)
        outputs = {ended.launch: ended.output for ended in closing if _is_worth_keeping(ended)}
        ends = [self._end_of(ended, held[ended.launch], ended.launch in outputs) for ended in closing]
        self._launcher.close(ends, outputs, keeps_output=bool(self._batch.manifest.options.get("no_stdout")))
        spent = {number for number, _ in held} - {number for number, _ in self._launcher.reports}
        shares = (share for number in spent for share in self._schedule.submissions[number].launches)
        return news.union(*held.values(), *map(ranges.spread, shares))

    def _end_of(self, ended: _EndedLaunch, held: list[int], has_output: bool) -> LaunchEnd:
        untried = set(held) - self._attempt_index.tried_by(ended.launch) if ended.submission.teams else ()
        report = replace(ended.report, host=ended.host or None)
        return LaunchEnd(ended.launch, now_us(), report, has_output, ranges.gather(untried))

    def _held_by(self, closing: list[_EndedLaunch]) -> dict[LaunchId, list[int]]:
        """Returns the tasks that each launch has to answer for, whether or not it has tried them."""
        held: dict[LaunchId, list[int]] = {}
        teams: dict[LaunchId, list[LaunchId]] = collections.defaultdict(list)
        for ended in closing:
            if not (ended.submission.teams and ended.submission.id):
                held[ended.launch] = list(self._schedule.tasks_of(ended.launch))
            elif ended.receipt and ended.receipt.is_spent:
                held[ended.launch] = list(ranges.spread(ended.receipt.tasks))
            elif ended.report.verdict == launches.WITHDRAWN:
                held[ended.launch] = []
            else:
                teams[self._schedule.team_of(ended.launch)[0]].append(ended.launch)
        for own in teams.values():
            held |= self._settle_shares(own, closing=held)
        return held

    def _settle_shares(self, ended: list[LaunchId], closing: Container[LaunchId]) -> dict[LaunchId, list[int]]:
        """Reads what some launches of one team held. They also get what is left of every ended launch's share.

        That can then go to new launches, which fill the slots of those that have ended.
        """
        (number, first), ledger = ended[0], self._batch.ledger
        shares = Shares(ledger.backend, ledger.job_key, self._schedule.submissions[number], first)
        held: dict[LaunchId, list[int]] = {launch: [] for launch in ended}
        shares.look()
        for share in shares.team:
            holders = shares.held(share)
            if (owner := (number, share)) in held or owner in closing or owner in self._schedule.ends:
                heir = share if owner in held else first
                left = shares.take(share, (heir, DRIVERS_RUN), least=MAX_TASKS, most=MAX_TASKS)
                holders.setdefault(heir, []).extend(ranges.spread(left))
            for launch, tasks in held.items():
                tasks += holders.get(launch[1], ())
        return held

    def _ended_launches(self) -> list[LaunchId]:
        return [launch for launch, report in self._launcher.reports.items() if report.phase == launches.ENDED]

    def _examine(self, launch: LaunchId) -> _EndedLaunch:
        self._first_seen_at.setdefault(launch, time.monotonic())
        submission, report = self._schedule.submissions[launch[0]], self._launcher.reports[launch]
        output = self._masked(self._launcher.output(launch), launch, submission)
        progress = script.read_progress(output)
        receipt = self._batch.private.receipt(launch) or progress.receipt
        return _EndedLaunch(launch, submission, report, receipt, output, progress)

    def _masked(self, output: bytes, launch: LaunchId, submission: Submission) -> bytes:
        if self._batch.manifest.options.get("mask") is False:
            return output
        values = [*self._batch.manifest.secrets, *values_to_mask([], os.environ)]
        if (options := self._batch.options(submission.round)).setup:
            values += [*options.secrets, *self._batch.private.secrets_of(launch)]
        return Masker(values).mask(output)

    def _can_close(self, ended: _EndedLaunch) -> bool:
        """Tells whether all that a launch wrote has shown up.

        A shared file system may hide it for a while, and a scheduler may forget a launch that still runs.
        """
        index = self._attempt_index
        if runs_locally(ended.submission.engine):
            return True
        if ended.receipt is None and ended.report.verdict is None:
            summaries = (index.of_launch(task, ended.launch) for task in index.running_in(ended.launch))
            return not any(summary and index.tape(summary).state == RUNNING for summary in summaries)
        if time.monotonic() > self._first_seen_at[ended.launch] + LISTING_LAG_US / SECOND_US:
            return True
        if ended.receipt is None and ended.report.is_unexplained_kill:
            pacer = self._batch.pacer(ended.submission.engine)
            known_at = self._first_seen_at[ended.launch] + _WAIT_FOR_REASON_S
            if pacer.polled_at < known_at < time.monotonic():
                pacer.expect_news()
            return pacer.polled_at > known_at
        if ended.receipt is None:
            return ended.report.verdict != launches.COMPLETED or ended.progress.problem is not None
        summaries = (index.of_launch(task, ended.launch) for task in ranges.spread(ended.receipt.tasks))
        return all(summary and summary.state != RUNNING for summary in summaries)

    def _salvage(self) -> None:
        """Ships what a dead worker left in this host's spool. Otherwise its finished tasks would run again."""
        from jobtape._recorder.salvage import salvage
        from jobtape._spool.folder import Spool

        for _ in salvage(Spool(Settings(spool=self._batch.manifest.options.get("spool")).spool())):
            pass

    def _halt_cancelled(self, closing: list[_EndedLaunch], held: dict[LaunchId, list[int]]) -> None:
        """Halts a cancelled launch's other tasks, since whoever cancelled it did not mean them to run elsewhere."""
        schedule = self._schedule
        for number in {ended.submission.round for ended in closing}:
            cancelled = [ended.launch for ended in closing if ended.submission.round == number]
            tasks = (task for one in cancelled for task in held[one] if (schedule.launch_of(task) or [0])[0] == one[0])
            if unhalted := ranges.gather(task for task in tasks if not schedule.halt_of(task, number)):
                self._batch.ledger.halt(Halt(number, "its launch was cancelled", unhalted))

    def _missing_tapes(self, ended: _EndedLaunch, held: list[int]) -> Iterator[InMemoryTape]:
        taped = self._attempt_index.tried_by(ended.launch)
        untaped = sorted(set(held).difference(*map(self._attempt_index.tried_by, self._schedule.team_of(ended.launch))))
        if ended.receipt:
            missing = sorted(set(ranges.spread(ended.receipt.tasks)) - taped)
            outcome = Outcome(LOST, now_us(), message="it ran, and its tape has not reached the store")
        elif taped or ended.report.verdict == launches.WITHDRAWN:
            return
        elif ended.progress.has_worker:
            missing = untaped[: ended.submission.slots_of(ended.launch[1])]
            outcome = Outcome(LOST, now_us(), message="its launch ended before anything was shipped")
        else:
            missing, outcome = untaped[:_MOST_TAPES_PER_LAUNCH], self._never_started(ended)
        began_us = min(ended.progress.began_us or outcome.time_us, outcome.time_us)
        output = {STDERR: Frame(0, ended.output, [(0, began_us)])} if ended.output and not outcome.started else {}
        for task in missing:
            start = self._batch.start_records.of(PlaceInBatch(task, *ended.launch, -1), ended.host, began_us)
            yield make_short_tape(start, outcome, output, masker=None)

    def _never_started(self, ended: _EndedLaunch) -> Outcome:
        report, submission, stage = ended.report, ended.submission, ended.progress.stage
        state, cause = FAILED, _CAUSES.get(stage or "")
        if report.verdict == launches.CANCELLED:
            state, cause, message = CANCELLED, "cancelled", "it was cancelled before it started"
        elif ended.progress.problem:
            message = ended.progress.problem
        elif not submission.id:
            message = f"{submission.engine} refused it: {report.text}"
        elif not ended.output and report.verdict == launches.LAUNCH_FAILURE:
            cause, message = "filesystem", f"its launch left no output; can the node write to {submission.folder}?"
        else:
            message = "its launch ended before jobtape could run"
            stage = script.PYTHON if report.verdict == launches.EXITED else None
        needed = self._batch.needs(submission.round).get(stage or "")
        return Outcome(state, now_us(), started=False, reason=NOT_LAUNCHED, message=message, cause=cause, need=needed)


def _is_worth_keeping(ended: _EndedLaunch) -> bool:
    is_quiet = ended.report.verdict == launches.COMPLETED and ended.output.count(b"\n") <= _LINES_OF_A_QUIET_LAUNCH
    return bool(ended.output) and not is_quiet
