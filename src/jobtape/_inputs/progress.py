"""Following and stopping a staging from another thread: cancellation, progress reports, and bars on a terminal."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TextIO

from jobtape._base.units import format_size
from jobtape._inputs.entry import Lock
from jobtape._inputs.errors import StagingCancelled

LOOKING, WAITING, FETCHING, UNPACKING, DONE = "looking for", "waiting", "fetching", "unpacking", "done"

_HEARTBEAT_S = 0.1

_STDERR = 2
_FRAME_S = 0.2  # A staging that ends before the first frame never loads rich.


class Cancellation:
    """Stops work that may be blocked. Any thread or signal handler may call `cancel`, any number of times."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._is_cancelled = False
        self._lock = threading.RLock()
        self._wakers: list[Callable[[], object]] = []

    def cancel(self) -> None:
        with self._lock:
            if self._is_cancelled:
                return
            self._is_cancelled = True
            self._event.set()
            for wake in self._wakers:
                with contextlib.suppress(OSError):
                    wake()

    def check(self) -> None:
        if self._is_cancelled:
            raise StagingCancelled

    def sleep(self, seconds: float) -> None:
        self._event.wait(seconds)
        self.check()

    @contextlib.contextmanager
    def on_cancel(self, wake: Callable[[], object]) -> Iterator[None]:
        """Calls `wake` if cancelled before or during the block, and never after it."""
        with self._lock:
            self._wakers.append(wake)
        try:
            if self._is_cancelled:
                with contextlib.suppress(OSError):
                    wake()
            yield
        finally:
            with self._lock:
                self._wakers.remove(wake)


class Progress(NamedTuple):
    name: str
    phase: str
    done_bytes: int
    total_bytes: int | None


ProgressCallback = Callable[[Progress], object]
"""The callback runs for every chunk, so it must be quick."""


class ProgressMeter:
    """Reports one input's progress to the caller and to waiting tasks. `advance` also checks for cancellation."""

    def __init__(self, name: str, report: ProgressCallback | None, cancellation: Cancellation) -> None:
        self.cancellation = cancellation
        self.done_bytes = 0
        self.fetch_lock: Lock | None = None
        self._name = name
        self._report = report
        self._phase = LOOKING
        self._total_bytes: int | None = None
        self._due = 0.0

    def begin(self, phase: str, total_bytes: int | None = None) -> None:
        self._phase, self.done_bytes, self._total_bytes = phase, 0, total_bytes
        self._publish_progress()

    def advance(self, count: int) -> None:
        self.done_bytes += count
        self.cancellation.check()
        self._publish_progress()

    def finish(self) -> None:
        self._phase = DONE
        self._publish_progress()

    def _publish_progress(self) -> None:
        if self.fetch_lock and time.monotonic() >= self._due:
            self._due = time.monotonic() + _HEARTBEAT_S
            self.fetch_lock.touch()
        if self._report:
            with contextlib.suppress(Exception):  # A display that fails is no reason to fail the task.
                self._report(Progress(self._name, self._phase, self.done_bytes, self._total_bytes))


@contextlib.contextmanager
def progress_display(names: Iterable[str]) -> Iterator[ProgressCallback | None]:
    """Draws bars during the block, and gives the callback that feeds them, or None if stderr is no terminal.

    A timer redraws the bars, since a silent source sends no reports.
    """
    if not os.isatty(_STDERR):
        yield None
        return
    latest, is_over = {name: Progress(name, LOOKING, 0, None) for name in names}, threading.Event()
    thread = threading.Thread(target=_draw_until, args=(is_over, latest), daemon=True)
    thread.start()
    try:
        yield lambda progress: latest.update({progress.name: progress})
    finally:
        is_over.set()
        thread.join()


def _draw_until(is_over: threading.Event, latest: dict[str, Progress]) -> None:
    bars = None
    with contextlib.suppress(OSError), open(_STDERR, "w", closefd=False) as terminal:
        while not is_over.wait(_FRAME_S):
            if _is_in_foreground():
                bars = bars or _Bars(terminal)
                bars.draw(list(latest.values()))
        if bars and _is_in_foreground():
            bars.erase()


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(_STDERR) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, so there is no prompt to draw over.
        return True


class _Bars:
    def __init__(self, terminal: TextIO) -> None:
        from rich import console, progress

        self._tasks: dict[tuple[str, str], progress.TaskID] = {}
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[amount]}", markup=False),
            console=console.Console(file=terminal),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bars.start()
        self._bars.console.show_cursor(True)  # A kill would leave it hidden.

    def draw(self, inputs: list[Progress]) -> None:
        for over in self._tasks.keys() - {(one.name, one.phase) for one in inputs}:
            self._bars.remove_task(self._tasks.pop(over))
        for name, phase, done, total in inputs:
            if phase != DONE:
                amount = (format_size(done) if done else "") + (f" of {format_size(total)}" if done and total else "")
                if (name, phase) not in self._tasks:
                    self._tasks[name, phase] = self._bars.add_task(f"{phase} {name}", total=total, amount=amount)
                self._bars.update(self._tasks[name, phase], completed=done, amount=amount)
        self._bars.refresh()

    def erase(self) -> None:
        self._bars.stop()
