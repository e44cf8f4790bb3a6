"""Stages all of a task's inputs in parallel."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence

from jobtape._base.errors import InvalidArgument
from jobtape._base.text import printable
from jobtape._format.records import CANCELLED, FAILED, Staged
from jobtape._inputs import entry
from jobtape._inputs.cache import Cache, cache_errors
from jobtape._inputs.entry import Lock
from jobtape._inputs.errors import StagingCancelled, StagingFailed, cache_failure
from jobtape._inputs.fetching import HeldEntry, InputFetcher
from jobtape._inputs.progress import Cancellation, ProgressCallback, ProgressMeter
from jobtape._inputs.spec import CacheSpec, Input

_MAX_THREADS = 8


class StagedInputs:
    """A task's inputs, which stay until they are released and every process that inherited `fds` has ended.

    `folder` holds a link for each input, and is None if there are none. `paths` gives, by name, the place that
    the link leads to, which ends in the source's own file name. `records` is for the tape.
    """

    def __init__(self, cache: Cache) -> None:
        self.folder: str | None = None
        self.paths: dict[str, str] = {}
        self.records: list[Staged] = []
        self.cache = cache
        self._links: Lock | None = None
        self._entries: list[Lock] = []
        self._releasing = threading.Lock()

    @property
    def fds(self) -> list[int]:
        """The descriptors of the locks that keep the inputs in use. They are close-on-exec."""
        return [lock.fd for lock in (self._links, *self._entries) if lock and lock.fd is not None]

    def release(self) -> None:
        """Lets the inputs go. It is safe to repeat and never raises: the next process clears what it cannot."""
        with self._releasing:
            links, entries, self._links, self._entries = self._links, self._entries, None, []
        for lock in entries:
            if lock.fd is None:
                self.cache.discard(lock)
            lock.touch()
            lock.close()
        if links:
            self.cache.discard(links)
            with contextlib.suppress(OSError):
                self.cache.trim_if_due()

    def __enter__(self) -> "StagedInputs":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def open(self) -> None:
        self.cache.prepare()
        self.cache.sweep()
        self._links = self.cache.new_folder("links")
        self._links.let_children_inherit()
        self.folder = self._links.path

    def add(self, name: str, held: HeldEntry) -> None:
        self._entries.append(held.lock)
        held.lock.let_children_inherit()
        held.lock.touch()
        self.paths[name] = entry.data_path(held.lock.path, held.label.name)
        os.symlink(self.paths[name], f"{self.folder}/{name}")


def stage_inputs(
    inputs: Sequence[Input],
    cache: CacheSpec,
    cancellation: Cancellation | None = None,
    report: ProgressCallback | None = None,
    on_failure: Callable[[list[Staged]], object] = lambda records: None,
) -> StagedInputs:
    """Blocks until every input is staged. Any number of threads may be in here at once.

    Raises StagingFailed for the first input that fails, which stops the others, or else StagingCancelled.
    Either way nothing is held, no thread is left, and `on_failure` is told how far each input got.
    `report` is called from other threads.
    """
    staged = StagedInputs(Cache(cache))
    if not inputs:
        return staged
    threads = _StagingThreads(staged, inputs, report)
    try:
        with (cancellation or Cancellation()).on_cancel(threads.cancellation.cancel):
            with cache_errors(cache):
                staged.cache.with_room(staged.open)
            threads.run()
    except BaseException:
        staged.release()
        on_failure(staged.records)
        raise
    return staged


class _StagingThreads:
    """The threads of one `stage_inputs`. The caller's thread only waits, so Ctrl-C cannot land inside a step."""

    def __init__(self, staged: StagedInputs, inputs: Sequence[Input], report: ProgressCallback | None) -> None:
        self.cancellation = Cancellation()
        self._staged = staged
        self._report = report
        self._count = len(inputs)
        self._left = iter(list(enumerate(inputs)))
        self._records: dict[int, Staged] = {}
        self._errors: list[BaseException] = []
        self._changed = threading.Condition()
        self._busy = 0

    def run(self) -> None:
        threads = [threading.Thread(target=self._work, daemon=True) for _ in range(min(self._count, _MAX_THREADS))]
        try:
            for thread in threads:
                thread.start()
            with self._changed:
                self._changed.wait_for(lambda: len(self._records) == self._count)
        except BaseException:
            self.cancellation.cancel()
            with self._changed:  # A thread whose start was interrupted cannot be joined, but finds nothing to do.
                self._left = iter([])
                self._changed.wait_for(lambda: not self._busy)
            raise
        finally:
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
        self._staged.records = [record for _, record in sorted(self._records.items())]
        if self._errors:
            raise self._errors[0]

    def _work(self) -> None:
        while True:
            with self._changed:
                if (work := next(self._left, None)) is None:
                    return
                self._busy += 1
            record = self._stage(work[1])
            with self._changed:
                self._records[work[0]] = record
                self._busy -= 1
                self._changed.notify()

    def _stage(self, wanted: Input) -> Staged:
        began, meter = time.monotonic(), ProgressMeter(wanted.name, self._report, self.cancellation)
        try:
            self.cancellation.check()
            wanted = wanted.filled(str)  # Braces that are left are part of the name.
            cache = self._staged.cache
            held = cache.with_room((fetcher := InputFetcher(cache, wanted, meter)).obtain)
            self._staged.add(wanted.name, held)
            how, size, stamp = held.how, held.label.bytes, fetcher.stamp
        except BaseException as error:
            how, size, stamp = CANCELLED if isinstance(error, StagingCancelled) else FAILED, meter.done_bytes, None
            self._errors.append(self._explain(wanted, error))
            self.cancellation.cancel()
        meter.finish()
        return Staged(wanted.name, wanted.masked, how, size, round(time.monotonic() - began, 4), stamp)

    def _explain(self, wanted: Input, error: BaseException) -> BaseException:
        if isinstance(error, OSError):
            error = cache_failure(self._staged.cache.spec.path, error)
        elif isinstance(error, InvalidArgument):
            error = StagingFailed(str(error))
        if not isinstance(error, StagingFailed):
            return error
        return StagingFailed(printable(f"cannot stage {wanted.masked}: {error}"), error.cause, error.blames_node)
