"""A parallel `map` for generators, which keeps their order and holds little.

Worker N of W takes items N, N + W, and so on, and pickles what they yield into a pipe of its own. The
caller reads the pipes in turn. So there is no queue and no lock: a worker that gets too far ahead waits
on its pipe, and one whose caller has died ends at its next write.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, TypeVar

from jobtape._base.errors import Error
from jobtape._base.units import MIB
from jobtape._system import host, linux

T = TypeVar("T")
R = TypeVar("R")

_MAX_WORKERS = 8  # Login nodes are shared.
_BYTES_AHEAD = 4 * MIB
_YIELDED, _RETURNED, _RAISED = range(3)


def chain_map(function: Callable[[T], Iterable[R]], items: Sequence[T]) -> Iterator[R]:
    """Yields what `function` yields for each item, and raises its first error. Both must pickle.

    It may run in another process or on another thread, so it must neither change nor lock what it shares.
    """
    count = min(len(items), worker_count())
    if count < 2:
        for item in items:
            yield from function(item)
        return
    start = _in_process if _can_fork() else _on_thread
    with contextlib.ExitStack() as stack:
        pipes: list[BinaryIO] = []
        for number in range(count):
            read_fd, write_fd = os.pipe()
            pipes.append(open(read_fd, "rb"))  # noqa: SIM115
            stack.enter_context(start(_Worker(function, items[number::count], write_fd), pipes))
            stack.enter_context(pipes[-1])
        for index in range(len(items)):
            yield from _receive(pipes[index % count])


def worker_count() -> int:
    if _uses_object_store():
        return _MAX_WORKERS  # They mostly wait.
    return min(_MAX_WORKERS, host.usable_cores())


def _uses_object_store() -> bool:
    return "obstore" in sys.modules


def _can_fork() -> bool:
    """Processes are better, since `re` and `bytes.find` hold the GIL. But no thread survives a fork."""
    return linux.is_available() and threading.active_count() == 1 and not _uses_object_store()


class _Worker:
    def __init__(self, function: Callable[[T], Iterable[object]], items: Sequence[T], fd: int) -> None:
        self.fd = fd
        self._results = map(function, items)

    def run(self) -> None:
        with contextlib.suppress(BrokenPipeError), open(self.fd, "wb", _BYTES_AHEAD) as pipe:
            try:
                for results in self._results:
                    for result in results:
                        pipe.write(pickle.dumps((_YIELDED, result)))
                    pipe.write(pickle.dumps((_RETURNED, None)))
                    pipe.flush()
            except Exception as error:
                pipe.write(pickle.dumps((_RAISED, error)))


def _receive(pipe: BinaryIO) -> Iterator[R]:
    while True:
        try:
            event, value = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            raise Error("a process that was reading tapes died; it may have run out of memory") from None
        if event == _RETURNED:
            return
        if event == _RAISED:
            raise value
        yield value


@contextlib.contextmanager
def _in_process(worker: _Worker, callers_pipes: list[BinaryIO]) -> Iterator[None]:
    if (pid := os.fork()) == 0:
        try:
            for pipe in callers_pipes:
                pipe.close()
            worker.run()
        finally:
            os._exit(0)
    os.close(worker.fd)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # Our caller may ignore SIGCHLD.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


@contextlib.contextmanager
def _on_thread(worker: _Worker, _callers_pipes: list[BinaryIO]) -> Iterator[None]:
    thread = threading.Thread(target=worker.run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join()
