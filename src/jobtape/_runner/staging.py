"""Staging a task's inputs on a thread, while its tape is open and its supervisor sees to signals and stops."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from jobtape._base.units import now_us
from jobtape._format.records import CACHE_NEED, CANCELLED, FAILED, NOT_STAGED, STAGING, Outcome, Staged
from jobtape._inputs.errors import StagingCancelled, StagingFailed
from jobtape._inputs.progress import Cancellation, progress_display
from jobtape._inputs.spec import CacheSpec, Input
from jobtape._inputs.staging import StagedInputs, stage_inputs
from jobtape._runner.outcomes import StopReason
from jobtape._system.descriptors import set_inheritable
from jobtape._system.loop import Loop

_WAIT_FOR_CANCEL_S = 2.0  # A name look-up or a dead mount cannot be interrupted.


class Staging:
    """Once `is_over`, either `failure` says why the command must not start, or `paths` has its inputs.

    `on_records` is given the state of each input at the start and at the end. Both callbacks run in the loop.
    """

    def __init__(
        self,
        loop: Loop,
        inputs: Sequence[Input],
        cache: CacheSpec,
        shows_progress: bool,
        on_records: Callable[[list[Staged]], None],
        on_over: Callable[[], None],
    ) -> None:
        self.is_over = False
        self.failure: Outcome | None = None
        self._loop, self._inputs, self._on_records, self._on_over = loop, inputs, on_records, on_over
        self._cancellation = Cancellation()
        self._staged: StagedInputs | None = None
        self._records = [Staged(one.name, one.masked, STAGING, 0, 0) for one in inputs]
        on_records(self._records)
        loop.start_thread(lambda: self._run(cache, shows_progress), "staging")

    @property
    def paths(self) -> dict[str, str]:
        return self._staged.paths if self._staged else {}

    @property
    def variables(self) -> dict[str, str]:
        return {"JOBTAPE_INPUTS": self._staged.folder} if self._staged and self._staged.folder else {}

    def cancel(self, intervention: StopReason, number: int | None = None) -> None:
        """Gives up staging. `number` is the signal that asked for that, if one did."""
        if not self.is_over and self.failure is None:
            message = f"{intervention.message}, while staging {', '.join(one.name for one in self._inputs)}"
            self.failure = Outcome(intervention.state, now_us(), None, number, False, intervention.reason, message)
            self._cancellation.cancel()
            self._loop.call_later(_WAIT_FOR_CANCEL_S, self._give_up)

    @contextlib.contextmanager
    def sharing_locks(self) -> Iterator[None]:
        """A command that is started in the block shares our locks, and so keeps its inputs even if it outlives us."""
        fds = self._staged.fds if self._staged and not self.failure else []
        set_inheritable(fds, True)
        try:
            yield
        finally:
            set_inheritable(fds, False)

    def release(self) -> None:
        if self._staged:
            self._staged.release()

    def _run(self, cache: CacheSpec, shows_progress: bool) -> None:
        failure, records = None, list[Staged]()
        try:
            names = [one.name for one in self._inputs]
            with progress_display(names) if shows_progress else contextlib.nullcontext() as report:
                self._staged = stage_inputs(self._inputs, cache, self._cancellation, report, records.extend)
            records = self._staged.records
        except StagingCancelled:
            pass
        except StagingFailed as error:
            failure = not_staged(str(error), error.cause, error.blames_node)
        except Exception as error:  # Whatever it was, the tape must end.
            failure, records = not_staged(f"staging failed: {error!r}", None), self._records
        self._loop.call_from_thread(lambda: self._conclude(records, failure))

    def _give_up(self) -> None:
        self._conclude([replace(record, how=CANCELLED) for record in self._records], None)

    def _conclude(self, records: list[Staged], failure: Outcome | None) -> None:
        if not self.is_over:
            self.is_over, self.failure = True, self.failure or failure
            self._on_records(records)
            self._on_over()


def not_staged(message: str, cause: str | None, blames_node: bool = False) -> Outcome:
    need = CACHE_NEED if blames_node else None
    return Outcome(FAILED, now_us(), started=False, reason=NOT_STAGED, message=message, cause=cause, need=need)
