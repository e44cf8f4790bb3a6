"""One run of Snakemake as a job, with a task for each job that it submits.

Snakemake has a task of its own too, which holds its output and that of its local rules. So the job runs between
steps, and fails if the run does, whatever became of the other tasks.
"""

import contextlib
import functools
import glob
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from jobtape._api.capture import Redirection
from jobtape._base.settings import store_flag
from jobtape._base.units import now_us
from jobtape._batch.client import SubmitOptions, make_options
from jobtape._batch.feeding import FedBatch, Step
from jobtape._batch.private.manifest import BatchOptions, OwnCommand
from jobtape._diagnosis.workflows.snakemake import job_notice
from jobtape._format.records import CANCELLED, FAILED, STOPPED, SUCCEEDED, TASKS_FAILED, Outcome
from jobtape._runner.plan import make_plan
from jobtape._schedulers import runs_locally
from jobtape._system import host

_OWN_TASK = "snakemake-run"  # No rule can have a dash in its name.
_INTERRUPTED = "cancelled, since Snakemake was interrupted"
_NOT_PASSED_ON = ("constraint", "gres", "gpu_model", "mpi", "nodes", "qos", "tasks")


class RecordedRun:
    """Making one makes the job. `settings` are the plugin's, and `at_once` is Snakemake's --jobs."""

    def __init__(self, settings: Mapping[str, Any], at_once: int, log: Callable[[str], None]) -> None:
        self._store_flag = store_flag(settings["store"])
        self._log_once = functools.cache(log)
        usual: Any = {name: settings[name] for name in ("on", "queue", "account", "exclude", "setup")}
        self._options = make_options(BatchOptions(), **usual, chunk=1)
        if not runs_locally(self._options.engine):  # Here the limit is the number of cores.
            self._options = make_options(self._options, jobs=min(at_once, 1 << 30))
        plan = make_plan(
            "capture",
            sys.orig_argv,
            "snakemake",
            is_scheduled=False,
            job=settings["job"],
            task=_OWN_TASK,
            store=settings["store"],
            line_buffer=False,
        ).with_start(is_overall=True)
        self._job = plan.config.start.job
        self._batch = FedBatch(plan, self._options)
        self._tape = Redirection(plan, {})
        log(job_notice(self._job, plan.config.location.url))

    def submit(
        self, jobs: Sequence[Any], scripts: Sequence[str], variables: Mapping[str, str]
    ) -> list[tuple[str, Future[str | None]]]:
        """Returns each job's reference, with a future of why it failed."""
        steps = [self._step_of(job, script, dict(variables)) for job, script in zip(jobs, scripts, strict=True)]
        return [(f"{self._job}/{name}", future) for name, future in self._batch.feed(steps)]

    def why_command(self, ref: str) -> str:
        return f"jobtape why {shlex.quote(ref)}{self._store_flag}"

    def cancel(self) -> None:
        self._tape.outcome = Outcome(CANCELLED, now_us(), reason=STOPPED, message=_INTERRUPTED)
        self._batch.close(_INTERRUPTED)

    def finish(self, is_complete: bool) -> None:
        self._batch.close()
        if is_complete:
            outcome = Outcome(SUCCEEDED, now_us(), 0)
        else:
            outcome = Outcome(FAILED, now_us(), 1, reason=TASKS_FAILED, message="Snakemake left jobs undone")
        self._tape.outcome = self._tape.outcome or outcome
        self._tape.__exit__(None, None, None)

    def _step_of(self, job: Any, script: str, variables: dict[str, str]) -> Step:
        logs = [os.fsencode(path) for path in job.log]
        for path in filter(os.path.isfile, logs):
            with contextlib.suppress(OSError):
                os.unlink(path)  # Snakemake does this as the job starts, when the old text would be on the tape.
        command = OwnCommand([b"bash", b"-c", os.fsencode(script)], [glob.escape(path) for path in logs], variables)
        members = sorted(job.jobs, key=lambda one: one.name) if job.is_group() else [job]
        values = {"rule": "+".join(dict.fromkeys(one.name for one in members))}
        for member in members:
            values |= {name: str(value) for name, value in member.wildcards_dict.items() if name not in values}
        return Step(job.jobid, values, command, make_options(self._options, **self._options_of(job)))

    def _options_of(self, job: Any) -> SubmitOptions:
        """Turns a rule's resources into options. Those of one scheduler have the names that its own plugin reads."""
        engine, resources = self._options.engine, dict(job.resources.items())
        if runs_locally(engine):  # Snakemake itself holds a local job to no memory or time.
            return {"cpus": max(1, min(job.threads, host.usable_cores()))}

        def number(name: str) -> int | None:
            value = resources.get(name)  # A value that waits for the job's input is the text "<TBD>".
            return int(value) or None if str(value).isdecimal() and value is not None else None

        def text(*kinds: str) -> str | None:
            return next((str(resources[name]) for kind in kinds if (name := f"{engine}_{kind}") in resources), None)

        for name in filter(resources.get, _NOT_PASSED_ON):
            self._log_once(f"jobtape does not pass on the resource {name}; give its option in {engine}_extra")
        cpus = number("cpus_per_task") or max(1, job.threads)
        memory_mb = cpus * (number("mem_mb_per_cpu") or 0) or number("mem_mb")
        runtime = number("runtime")
        return {
            "cpus": cpus,
            "mem": f"{memory_mb}M" if memory_mb else None,
            "time": runtime and 60 * runtime,
            "gpus": number("gpu"),
            "queue": text("partition", "queue"),
            "account": text("account", "project"),
            "engine_arg": _words_of(text("extra") or ""),
        }


def _words_of(text: str) -> list[str]:
    """Splits a scheduler's options. Profiles often have a second pair of quotes around them all."""
    words = shlex.split(text)
    return shlex.split(words[0]) if len(words) == 1 and text.strip()[0] in "'\"" else words
