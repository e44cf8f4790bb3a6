"""One launch, as a Ray task. It travels by value, so it may use nothing of jobtape's but constants.

The script leads a session, in which a watcher reads from a pipe that only this task holds. So a cancel, a time limit
and the death of Ray's worker all end it in one way: SIGTERM to the group, time to ship last words, and SIGKILL.
If the script ends by itself, a line on the pipe sends the watcher away, and what the script left running is left alone.
"""

import contextlib
import glob
import os
import signal
import subprocess
import tempfile
import threading
import time
from typing import IO, Any

import ray

from jobtape._schedulers.interface import INDEX_VARIABLE
from jobtape._schedulers.ray import NODE_VARIABLE

_MAX_OUTPUT_BYTES = 1 << 16
_MARK_VARIABLE = "JOBTAPE_RAY_LAUNCH"
_STRAYS_GRACE_S = 5
_WATCHED = """
exec 3<&0 </dev/null
( (trap '' TERM; read -r over <&3 && exit; kill -s TERM 0; kill -s CONT 0; sleep 30; kill -s KILL 0) >/dev/null 2>&1 & )
exec /bin/sh -c "$1" sh 3<&-
"""


def run_launch(keeper: Any, index: int, order: dict[str, Any]) -> tuple[int, bool, bytes] | None:
    """Returns the script's status, whether it ran out of time and the end of its output, or None if cancelled."""
    host = ray.get(keeper.begin.remote(index, ray.get_runtime_context().get_node_id()))
    if host is None:
        return None
    rays_own = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    mark = os.urandom(8).hex()
    ours = {INDEX_VARIABLE: str(index), _MARK_VARIABLE: mark, NODE_VARIABLE: f"{host}@{os.uname().nodename}"}
    with _open_output(f"{order['stem']}.{index}.out") as output:
        script = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "jobtape-watcher", order["script"]],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | order["environment"] | rays_own | ours,
            start_new_session=True,
            preexec_fn=_restore_signals,
        )
        assert script.stdin
        with script.stdin as lifeline:
            keeper.cancellation.remote(index).future().add_done_callback(lambda _: lifeline.close())
            is_late = _wait_for_script(script, lifeline, output, keeper, index, order["time_s"])
            with contextlib.suppress(OSError, ValueError):
                if lifeline.closed or script.returncode < 0:
                    os.killpg(script.pid, signal.SIGKILL)  # The watcher keeps the group's number from being used again.
                else:
                    os.write(lifeline.fileno(), b"\n")
            if lifeline.closed:
                _end_strays(mark)
        return script.returncode, is_late, _end_of(output)


def _wait_for_script(
    script: "subprocess.Popen[bytes]", lifeline: IO[bytes], output: IO[bytes], keeper: Any, index: int, time_s: float
) -> bool:
    """Returns whether it ran out of time. The keeper gets its output as it comes, since the node may not last."""
    waiter = threading.Thread(target=script.wait, daemon=True)
    waiter.start()
    began, told, is_late = time.monotonic(), b"", False
    while waiter.is_alive():
        if (end := _end_of(output)) != told:
            keeper.note_output.remote(index, told := end)
        if is_late := (age_s := time.monotonic() - began) > time_s:
            lifeline.close()
        waiter.join(min(0.05 + age_s / 20, 5))
    return is_late


def _end_strays(mark: str) -> None:
    """Ends the processes that left the group. Ray has no cgroup for a task, so their environment tells them."""
    deadline = time.monotonic() + _STRAYS_GRACE_S
    _signal_marked(mark, signal.SIGTERM)
    while _signal_marked(mark, 0) and time.monotonic() < deadline:
        time.sleep(0.1)
    _signal_marked(mark, signal.SIGKILL)


def _signal_marked(mark: str, number: int) -> bool:
    """Signals the processes that have the mark, and returns whether there were any."""
    entry, were_any = f"{_MARK_VARIABLE}={mark}".encode(), False
    for path in glob.glob("/proc/[0-9]*/environ"):
        with contextlib.suppress(OSError), open(path, "rb") as environment:
            if entry in environment.read().split(b"\0"):
                os.kill(int(path.split("/")[2]), number)
                were_any = True
    return were_any


def _open_output(path: str) -> IO[bytes]:
    try:
        return open(path, "ab+", buffering=0)
    except OSError:  # This node does not share the driver's folder.
        return tempfile.TemporaryFile("ab+", buffering=0)


def _end_of(output: IO[bytes]) -> bytes:
    size = os.fstat(output.fileno()).st_size
    return os.pread(output.fileno(), _MAX_OUTPUT_BYTES, max(size - _MAX_OUTPUT_BYTES, 0))


def _restore_signals() -> None:
    # Ray blocks SIGINT, and a node that was started with `nohup` or `&` ignores these.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
