"""Makes submissions of the tasks that are due, as far as there is room for them."""

import collections
import os
import sys
import time

from msgspec.structs import replace

from jobtape._base.settings import launch_folder
from jobtape._base.units import count_of, format_duration, format_size, now_us
from jobtape._batch.driver import policy
from jobtape._batch.driver.bad_hosts import HostWatch
from jobtape._batch.driver.launcher import Launcher
from jobtape._batch.driver.open_batch import OpenBatch
from jobtape._batch.driver.task_states import TaskStates
from jobtape._batch.private.manifest import Assignment
from jobtape._batch.worker.caller import fds_to_lend
from jobtape._format import keys, ranges
from jobtape._format.batches import LaunchId, Submission
from jobtape._format.launches import Resources
from jobtape._format.records import NOT_LAUNCHED
from jobtape._runner.spawning import most_open_tapes
from jobtape._schedulers import runs_locally
from jobtape._schedulers.interface import Limits, Unanswered
from jobtape._schedulers.placement import host_name
from jobtape._system import descriptors
from jobtape._system.cgroups import MemoryCgroup
from jobtape._system.visible_gpus import visible_gpus

_AT_ONCE_ON_A_CLUSTER = 1000
_SETTLE_BEFORE_RETRY_S = 1.0  # Failures come in bursts, and each submission costs the scheduler.


class Submitter:
    def __init__(self, batch: OpenBatch, launcher: Launcher, task_states: TaskStates, host_watch: HostWatch) -> None:
        self._batch, self._schedule, self._launcher = batch, batch.schedule, launcher
        self._task_states, self._host_watch = task_states, host_watch
        self._submit_at = 0.0
        self._lent_fds: dict[int, int] = {}

    def close(self) -> None:
        while self._lent_fds:
            os.close(self._lent_fds.popitem()[1])

    def step(self) -> None:
        for round_number, due in self._task_states.due().items() if time.monotonic() >= self._submit_at else ():
            options = self._batch.options(round_number)
            pacer, is_local = self._batch.pacer(options.engine), runs_locally(options.engine)
            if self._launcher.has_unsent and self._launcher.most_launches < sys.maxsize:
                return
            try:
                limits = self._batch.limits(round_number)
                most = options.at_once or pacer.engine.capacity(options.resources) or _AT_ONCE_ON_A_CLUSTER
                max_size = pacer.engine.max_size()
                slots = pacer.engine.slots_by_host(options.resources)
            except Unanswered as error:
                self._launcher.outage.note(error)
                self._submit_at = pacer.allowed_at
                continue
            excluded = [] if is_local else self._host_watch.excluded(round_number)
            if slots and (slots := policy.usable_slots(slots, options, {*excluded, *self._unreached(round_number)})):
                self._fill_hosts(due, round_number, slots)
                continue
            if is_local:
                most = self._within_own_limits(most, len(due), options.resources)
            most = self._within(limits, most, len(due))
            room = limits.queued.amount - len(self._launcher.reports) if limits.queued else sys.maxsize
            room, (busy, _, unfinished) = min(room, self._launcher.most_launches), self._load()
            if (free := most - busy) <= 0 or room <= 0:
                continue
            # A full queue does not make launches longer, or the batch could not widen again when there is room.
            due, hosts = policy.fair_share(due, unfinished - busy, free, most), self._batch.hosts(round_number)
            for draft in policy.drafts(due, options, free, max_size, hosts, excluded, limits):
                if launches := draft.launches[:room]:
                    room -= len(launches)
                    self._tell_of_fitting(draft, options.resources, limits)
                    fitted = draft._replace(launches=launches, at_once=min(draft.at_once, len(launches)))
                    self._submit(fitted, round_number, has_choice_of_host=hosts is None or len(hosts) > 1)
            self._submit_at = 0 if is_local else time.monotonic() + _SETTLE_BEFORE_RETRY_S

    def _fill_hosts(self, due: dict[int, policy.RetryRequest], round_number: int, slots: dict[str, int]) -> None:
        """Gives tasks to the free slots of an allocation."""
        _, busy, unfinished = self._load()
        if free := sum(max(slots[host] - busy[host], 0) for host in slots):
            due = policy.fair_share(due, unfinished - busy.total(), free, sum(slots.values()))
            for draft in policy.drafts_on_hosts(due, self._batch.options(round_number), slots, busy):
                self._submit(draft, round_number, has_choice_of_host=len(slots) > 1)
                self._submit_at = time.monotonic() + _SETTLE_BEFORE_RETRY_S

    def _unreached(self, round_number: int) -> set[str]:
        """Returns the hosts where a round's launch could not start. Being always free, they would get every retry."""
        own = {launch for launch in self._schedule.ends if self._schedule.submissions[launch[0]].round == round_number}
        failed = (one for one in self._task_states.failed_attempts.values() if one.launch in own)
        return {one.host for one in failed if one.failure and one.failure.reason == NOT_LAUNCHED}

    def _within(self, limits: Limits, wanted: int, due: int) -> int:
        if (limit := limits.queued) and min(wanted, due) > limit.amount:
            self._batch.notify_once(f"queuing {count_of(limit.amount, 'job')} at a time, which is {limit.source}")
        return min(wanted, limit.amount) if limit else wanted

    def _tell_of_fitting(self, draft: policy.SubmissionDraft, asked: Resources, limits: Limits) -> None:
        notify, time_limit, memory_limit = self._batch.notify_once, limits.time_s, limits.memory_bytes
        if time_limit and draft.was_shortened:
            notify(f"fitting each launch into {format_duration(time_limit.amount)}, which is {time_limit.source}")
        if time_limit and asked.time_s != draft.time_s == time_limit.amount:
            notify(f"a retry gets {format_duration(time_limit.amount)} at most, which is {time_limit.source}")
        if memory_limit and asked.memory_bytes != draft.resources.memory_bytes == memory_limit.amount:
            notify(f"a retry gets {format_size(memory_limit.amount)} at most, which is {memory_limit.source}")

    def _within_own_limits(self, wanted: int, due: int, each: Resources) -> int:
        bounds = [most_open_tapes()]
        if each.memory_bytes:
            there_is = _own_memory_bytes()
            reason = f"--mem is {format_size(each.memory_bytes)} and this host has {format_size(there_is)}"
            bounds.append((max(there_is // each.memory_bytes, 1), reason))
        if each.gpus and (there_are := len(visible_gpus(os.environ).ids)):
            bounds.append((max(there_are // each.gpus, 1), f"--gpus is {each.gpus} and this host shows {there_are}"))
        elif each.gpus:
            self._batch.notify_once("this host shows no GPU, so --gpus has no effect")
        most, limit = min(bounds)
        if min(wanted, due) > most:
            self._batch.notify_once(f"running {most} at once and not {wanted}, since {limit}")
        return min(wanted, most)

    def _submit(self, draft: policy.SubmissionDraft, round_number: int, has_choice_of_host: bool) -> None:
        options, number = self._batch.options(round_number), max(self._schedule.submissions, default=0) + 1
        name = f"{keys.slug_of(self._batch.ledger.job_key) or 'job'}-{number}-{os.urandom(4).hex()}"
        submission = Submission(
            number=number,
            round=round_number,
            engine=options.engine,
            name=f"jobtape-{name}",
            host=host_name(),
            folder=launch_folder(name),
            time_us=now_us(),
            launches=draft.launches,
            slots=draft.slots,
            at_once=draft.at_once,
            resources=replace(draft.resources, arguments=()),
            teams=policy.teams_for(draft.launches, None if draft.slots_on else options.chunk),
            slots_on=draft.slots_on,
        )
        if submission.teams and not draft.slots_on:
            lasts_s = draft.resources.time_s or self._batch.engine(options.engine).default_time_s(options.resources)
            submission = replace(submission, lasts_s=lasts_s)
        tasks = [task for launch in draft.launches for task in ranges.spread(launch)]
        is_patient = not has_choice_of_host or any(map(self._schedule.launch_of, tasks))
        fds = self._lend_fds(is_first=number == 1) if runs_locally(options.engine) else {}
        manifest, caller = self._batch.manifest, self._batch.caller
        assignment = Assignment(manifest, options, submission, draft.resources, draft.time_s, is_patient, caller, fds)
        self._launcher.submit(assignment)
        self._task_states.assigned(tasks)

    def _lend_fds(self, is_first: bool) -> dict[int, int]:
        wanted = fds_to_lend(self._batch.caller, is_first, bool(self._batch.manifest.options.get("no_stdout")))
        self._lent_fds |= {fd: descriptors.copy_of(fd) for fd in wanted if fd not in self._lent_fds}
        return {fd: self._lent_fds[fd] for fd in wanted}

    def _load(self) -> tuple[int, collections.Counter[str], int]:
        """Returns how many slots the launches hold, in all and by host, and how many tasks they have yet to finish.

        A launch holds those in which tasks run, and as many more as its team has tasks for.
        """
        schedule, index, in_all = self._schedule, self._batch.attempt_index, 0
        busy, by_host, waiting = collections.Counter[int](), collections.Counter[str](), dict[LaunchId, int]()
        for launch in self._launcher.reports:
            submission, team = schedule.submissions[launch[0]], schedule.team_of(launch)[0]
            if team not in waiting:
                waiting[team] = sum(index.awaits_start(task, launch[0]) for task in schedule.tasks_open_to(launch))
                in_all += waiting[team]
            running = len(index.running_in(launch))
            held = min(submission.slots_of(launch[1]), running + waiting[team])
            waiting[team] -= max(held - running, 0)
            in_all += running
            busy[launch[0]] += held
            if submission.slots_on:
                by_host[submission.slots_on[launch[1]][0]] += held
        most = {number: schedule.submissions[number].at_once * schedule.submissions[number].slots for number in busy}
        return sum(min(used, most[number]) for number, used in busy.items()), by_host, in_all


def _own_memory_bytes() -> int:
    in_all = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(in_all, MemoryCgroup().limit_bytes() or in_all)
