"""Makes submissions of the tasks that are due, as far as there is room for them."""

import collections
import functools
import os
import time
from collections.abc import Callable, Collection

from msgspec.structs import replace

from jobtape._base.errors import Refused
from jobtape._base.settings import launch_folder
from jobtape._base.units import now_us
from jobtape._batch.driver import dispatch
from jobtape._batch.driver.attempt_index import AttemptIndex
from jobtape._batch.driver.launcher import Launcher
from jobtape._batch.driver.task_states import TaskStates
from jobtape._batch.private.manifest import Assignment, BatchOptions, Caller, Manifest
from jobtape._batch.worker.caller import fds_to_lend
from jobtape._format import keys, ranges
from jobtape._format.batches import Submission
from jobtape._format.records import RUNNING
from jobtape._jobs.ledger import Ledger
from jobtape._runner import capacity
from jobtape._schedulers import runs_locally
from jobtape._schedulers.interface import Engine, Unanswered
from jobtape._schedulers.placement import host_name
from jobtape._system import descriptors

_SETTLE_BEFORE_RETRY_S = 1.0  # Failures come in bursts, and each submission costs the scheduler.


class Submitter:
    """It is given functions for a round's options and hosts, and for which of those hosts are known to be bad."""

    def __init__(
        self,
        ledger: Ledger,
        manifest: Manifest,
        launcher: Launcher,
        attempt_index: AttemptIndex,
        task_states: TaskStates,
        options: Callable[[int], BatchOptions],
        hosts: Callable[[int], list[str] | None],
        excluded: Callable[[BatchOptions, Collection[str] | None], list[str]],
        notify: Callable[[str], None],
    ) -> None:
        self._schedule, self._job_key, self._manifest = ledger.schedule, ledger.job_key, manifest
        self._launcher, self._attempt_index, self._task_states = launcher, attempt_index, task_states
        self._options, self._hosts, self._excluded = options, hosts, excluded
        self._notify_once = functools.cache(notify)
        self._submit_at = 0.0
        self.caller: Caller | None = None
        self._lent_fds: dict[int, int] = {}

    def close(self) -> None:
        while self._lent_fds:
            os.close(self._lent_fds.popitem()[1])

    def step(self) -> None:
        for round_number, due in self._task_states.due().items() if time.monotonic() >= self._submit_at else ():
            options = self._options(round_number)
            try:
                engine = self._launcher.engine(options.engine)
                most = dispatch.most_at_once(options, engine.capacity(options.resources))
                most = self._within_own_limits(most, len(due)) if runs_locally(options.engine) else most
                most, (busy, unfinished) = min(most, self._launcher.most_launches), self._load()
                if (free := most - busy) <= 0:
                    continue
                max_size = min(engine.max_size(), self._launcher.most_launches)
            except Unanswered as error:
                self._launcher.outage.note(error)
                continue
            due = dispatch.fair_share(due, unfinished - busy, free, most)
            is_local, hosts = runs_locally(options.engine), self._hosts(round_number)
            excluded = [] if is_local else self._excluded(options, hosts)
            for draft in dispatch.drafts(due, options, free, max_size, hosts, excluded):
                self._submit(draft, round_number, has_choice_of_host=hosts is None or len(hosts) > 1)
            self._submit_at = 0 if is_local else time.monotonic() + _SETTLE_BEFORE_RETRY_S

    def _within_own_limits(self, wanted: int, due: int) -> int:
        most, limit = capacity.most_open_tapes()
        if min(wanted, due) > most:
            self._notify_once(f"running {most} at once and not {wanted}, since {limit}")
        return min(wanted, most)

    def _submit(self, draft: dispatch.SubmissionDraft, round_number: int, has_choice_of_host: bool) -> None:
        options, number = self._options(round_number), max(self._schedule.submissions, default=0) + 1
        name, folder = _new_name(self._job_key, number)
        submission = Submission(
            number=number,
            round=round_number,
            engine=options.engine,
            name=name,
            host=host_name(),
            folder=folder,
            time_us=now_us(),
            launches=draft.launches,
            slots=draft.slots,
            at_once=draft.at_once,
            resources=replace(draft.resources, arguments=()),
        )
        tasks = [task for launch in draft.launches for task in ranges.spread(launch)]
        is_patient = not has_choice_of_host or any(map(self._schedule.launch_of, tasks))
        fds = self._lend_fds(is_first=number == 1) if runs_locally(options.engine) else {}
        self._launcher.submit(
            Assignment(self._manifest, options, submission, draft.resources, draft.time_s, is_patient, self.caller, fds)
        )
        self._task_states.assigned(tasks)

    def _lend_fds(self, is_first: bool) -> dict[int, int]:
        wanted = fds_to_lend(self.caller, is_first, bool(self._manifest.options.get("no_stdout")))
        self._lent_fds |= {fd: descriptors.copy_of(fd) for fd in wanted if fd not in self._lent_fds}
        return {fd: self._lent_fds[fd] for fd in wanted}

    def _load(self) -> tuple[int, int]:
        """Returns how many slots the launches hold, and how many tasks they have yet to finish."""
        submissions, busy, in_all = self._schedule.submissions, collections.Counter[int](), 0
        for launch in self._launcher.reports:
            summaries = (self._attempt_index.of_launch(task, launch) for task in self._schedule.tasks_of(launch))
            unfinished = sum(summary is None or summary.state == RUNNING for summary in summaries)
            busy[launch[0]] += min(submissions[launch[0]].slots, unfinished)
            in_all += unfinished
        return sum(min(used, submissions[one].at_once * submissions[one].slots) for one, used in busy.items()), in_all


def _new_name(job_key: str, number: int) -> tuple[str, str]:
    """Returns a new submission's name and folder."""
    name = f"{keys.slug_of(job_key) or 'job'}-{number}-{os.urandom(4).hex()}"
    return f"jobtape-{name}", launch_folder(name)


_CACHE_FOR_S = 300.0


class EligibleHosts:
    """The hosts that a batch's tasks could run on, as their engine last listed them."""

    def __init__(self, options: Callable[[int], BatchOptions], engine: Callable[[str], Engine]) -> None:
        self._options, self._engine = options, engine
        self._seen: dict[int, tuple[float, list[str] | None]] = {}

    def of_round(self, round_number: int) -> list[str] | None:
        """Returns None if the engine cannot tell."""
        seen_at, hosts = self._seen.get(round_number, (float("-inf"), None))
        if time.monotonic() > seen_at + _CACHE_FOR_S:
            options = self._options(round_number)
            try:
                hosts = self._engine(options.engine).hosts(options.resources)
            except (Unanswered, Refused):  # An earlier round's engine may be out of reach.
                return hosts
            hosts = [name for name in hosts or () if name not in options.resources.exclude] or None
            self._seen[round_number] = time.monotonic(), hosts
        return hosts
