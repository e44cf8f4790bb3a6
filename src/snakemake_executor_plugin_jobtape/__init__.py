"""`snakemake --executor jobtape`. Snakemake finds this package by its name, and loads it each time that it starts.

So it imports nothing of jobtape until a run needs that.

run   is one run as a job: its tasks, their resources, and Snakemake's own tape
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

_CHECK_EVERY_S = 0.1  # A check reads only what the driver has learnt, and asks no scheduler.

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    auto_deploy_default_storage_provider=False,
    pass_envvar_declarations_to_cmd=False,  # They may be secrets, and anyone on the node can see a command line.
)


def _setting(help_text: str) -> Any:
    return field(default=None, metadata={"help": help_text, "type": str})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    on: str | None = _setting("The engine, as for `jobtape map --on`. By default jobs run on this host.")
    job: str | None = _setting("The name of the run's job. By default it is snakemake, with the time.")
    store: str | None = _setting("The store, in place of JOBTAPE_STORE.")
    queue: str | None = _setting("The queue or partition, for the rules that name none.")
    account: str | None = _setting("The account to charge, for the rules that name none.")
    exclude: str | None = _setting("Hosts to keep away from, such as n2,n7.")
    setup: str | None = _setting("Shell lines to run on the node before each job, such as `module load R`.")


class Executor(RemoteExecutor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        from jobtape._base.errors import Error
        from snakemake_executor_plugin_jobtape.run import RecordedRun

        self.next_seconds_between_status_checks = _CHECK_EVERY_S
        self._run: RecordedRun | None = None
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("jobtape cannot do --immediate-submit, since it does not make jobs wait for others")
        if len(self.dag):  # With nothing to do, Snakemake leaves without shutting its executor down.
            try:
                self._run = RecordedRun(vars(self.executor_settings), self.workflow.nodes, self.logger.info)
            except Error as error:
                raise WorkflowError(f"jobtape: {error}") from None

    def run_jobs(self, jobs: list[Any]) -> None:
        assert self._run
        # Making a command is slow, and jobs that are handed over together become one array.
        scripts = [self.format_job_exec(job) for job in jobs]
        for job in jobs:
            self.run_job_pre(job)
        for job, (ref, future) in zip(jobs, self._run.submit(jobs, scripts, self.envvars()), strict=True):
            self.report_job_submission(SubmittedJobInfo(job, ref, {"future": future}))

    def run_job(self, job: Any) -> None:
        self.run_jobs([job])

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        for info in active_jobs:
            if not (future := info.aux["future"]).done():
                yield info
            elif trouble := future.result():
                self.report_job_error(info, msg=trouble)
            else:
                self.report_job_success(info)

    def print_job_error(self, job_info: SubmittedJobInfo, msg: str | None = None, **kwargs: Any) -> None:
        assert self._run
        more = self._run.why_command(job_info.external_jobid)
        job_info.job.log_error(f"{msg}. More: {more}", external_jobid=job_info.external_jobid, **kwargs)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        if self._run:
            self._run.cancel()

    def shutdown(self) -> None:
        super().shutdown()
        run, self._run = self._run, None
        if run:
            run.finish(is_complete=all(map(self.dag.finished, self.dag.needrun_jobs())))
