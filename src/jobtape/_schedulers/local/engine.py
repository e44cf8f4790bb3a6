"""Launches as background processes of this host.

Each launch has a keeper: a shell that leads its session, runs the script, and writes down how it ended. If the script
was cancelled or killed, the keeper kills what is left of its process group. All state is in the request's folder, so
any process here can take over.

- A request is accepted when its list of keepers appears. They wait for that, and start nothing if we die first.
- A cancel is written down before it is signalled, so a script that was too young for the signal never starts.
"""

import contextlib
import os
import signal
from collections.abc import Collection, Sequence

import msgspec

from jobtape._base.errors import describe
from jobtape._base.units import now_us
from jobtape._format.launches import ACTIVE, CANCELLED, COMPLETED, ENDED, EXITED, NODE_FAILURE, Report, Resources
from jobtape._schedulers import launch_output
from jobtape._schedulers.interface import INDEX_VARIABLE, Engine, Limit, Limits, Rejected, Request, Ticket, Unanswered
from jobtape._schedulers.placement import host_name, is_this_host
from jobtape._system import host
from jobtape._system.host import Process
from jobtape._system.own_processes import spawn_apart
from jobtape._system.visible_gpus import visible_gpus

_STEM_VARIABLE = "JOBTAPE_LOCAL_LAUNCH"
_KEEPER = f"""
trap : HUP INT QUIT TERM USR1 USR2 ALRM XCPU
read -r jobtape_go
[ -e "$1" ] || exit
([ -e "${_STEM_VARIABLE}.cancel" ] || exec /bin/sh "$2") </dev/null
set -- $?
echo "$1" >"${_STEM_VARIABLE}.exit"
if [ "$1" -gt 128 ] || [ -e "${_STEM_VARIABLE}.cancel" ]; then kill -s KILL 0; fi
"""
# Python ignores the first two, and `nohup` and `&` the next three. A launch must not inherit that.
_RESTORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


class _Accepted(msgspec.Struct, frozen=True):
    host: str
    time_us: int
    keepers: list[Process]


def connect(deadline_s: float) -> Engine:
    return LocalEngine()


class LocalEngine(Engine):
    name = "local"
    least_poll_s = 0.01

    def __init__(self) -> None:
        self._children: set[Process] = set()

    def max_size(self) -> int:
        return 1000

    def capacity(self, resources: Resources) -> int | None:
        return max(1, host.usable_cores() // (resources.cpus or 1))

    def limits(self, resources: Resources) -> Limits:
        count = len(visible_gpus(os.environ).ids) if resources.gpus else 0
        limit = Limit(count, "the number of GPUs that this host shows", advice="run it elsewhere with --on")
        return Limits(gpus=limit if count else None)

    def hosts(self, resources: Resources) -> list[str] | None:
        return [host_name()]

    def submit(self, request: Request) -> str:
        ticket = Ticket(request.name, request.name, request.size, request.folder)
        keepers: list[Process] = []
        try:
            write(path_of(ticket, "sh"), os.fsencode(request.script))
            gate, opener = os.pipe()
            try:
                keepers.extend(_start_keeper(ticket, index, gate, request) for index in range(ticket.size))
                write(path_of(ticket, "new"), msgspec.json.encode(_Accepted(host_name(), now_us(), keepers)))
                os.replace(path_of(ticket, "new"), path_of(ticket, "json"))
                os.write(opener, b"\n" * ticket.size)
            finally:
                os.close(gate)
                os.close(opener)
                self._children.update(keepers)
        except OSError as error:
            kind = Unanswered if isinstance(error, BlockingIOError) else Rejected  # Out of processes, for now.
            raise kind(f"cannot start a launch in {ticket.folder}: {describe(error)}") from None
        return ticket.id

    def find(self, name: str, folder: str) -> str | None:
        return name if _read_accepted(Ticket(name, name, 0, folder)) else None

    def poll(self, tickets: Sequence[Ticket]) -> dict[tuple[str, int], Report]:
        reports = {}
        for ticket in tickets:
            if accepted := _read_accepted(ticket):
                for index, keeper in enumerate(accepted.keepers):
                    reports[ticket.id, index] = report = _report(accepted, keeper, path_of(ticket, index))
                    if report.phase == ENDED:
                        self._reap(keeper)
        return reports

    def cancel(self, ticket: Ticket, indices: Collection[int]) -> None:
        accepted = _read_accepted(ticket)
        for index in indices:
            if accepted and _report(accepted, accepted.keepers[index], path_of(ticket, index)).phase != ENDED:
                with contextlib.suppress(OSError):  # A full disk must not prevent a cancel.
                    write(path_of(ticket, f"{index}.cancel"), b"")
                _signal_group(accepted.keepers[index], signal.SIGTERM, signal.SIGCONT)

    def output(self, ticket: Ticket, index: int, max_bytes: int) -> bytes | None:
        return launch_output.read_end(path_of(ticket, f"{index}.out"), max_bytes)

    def discard(self, ticket: Ticket) -> None:
        endings = [f"{index}.{kind}" for index in range(ticket.size) for kind in ("out", "exit", "cancel")]
        launch_output.delete(path_of(ticket, ending) for ending in ("json", "new", "sh", *endings))

    def _reap(self, keeper: Process) -> None:
        if keeper in self._children:
            self._children.discard(keeper)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(keeper.pid, os.WNOHANG)


def path_of(ticket: Ticket, ending: str | int) -> str:
    return f"{ticket.folder}/{ticket.name}.{ending}"


def write(path: str, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)


def _start_keeper(ticket: Ticket, index: int, gate: int, request: Request) -> Process:
    output = path_of(ticket, f"{index}.out")
    pid = spawn_apart(
        ["/bin/sh", "-c", _KEEPER, "jobtape-keeper", path_of(ticket, "json"), path_of(ticket, "sh")],
        {**os.environ, **request.variables, INDEX_VARIABLE: str(index), _STEM_VARIABLE: path_of(ticket, index)},
        file_actions=[
            (os.POSIX_SPAWN_DUP2, gate, 0),
            # A copy there and back is inheritable. Old C libraries do not make it so for a copy onto itself.
            *((os.POSIX_SPAWN_DUP2, *pair) for fd in request.fds for pair in ((fd, 2), (2, fd))),
            (os.POSIX_SPAWN_OPEN, 1, output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ],
        setsigmask=(),
        setsigdef=_RESTORED_SIGNALS,
    )
    return host.identify(pid)


def _read_accepted(ticket: Ticket) -> _Accepted | None:
    try:
        with open(path_of(ticket, "json"), "rb", buffering=0) as file:
            return msgspec.json.decode(file.read(), type=_Accepted)
    except (FileNotFoundError, msgspec.DecodeError):  # Only a power cut tears it, and that ended the launches too.
        return None
    except OSError as error:
        raise Unanswered(f"cannot read {path_of(ticket, 'json')}: {describe(error)}") from None


def _report(accepted: _Accepted, keeper: Process, stem: str) -> Report:
    report = Report(ACTIVE, "running", accepted.host, submit_us=accepted.time_us, start_us=accepted.time_us)
    if is_alive := host.is_alive(keeper):
        return report
    status, end_us = _read_exit(f"{stem}.exit")
    if status is None and is_alive is None:
        if not _has_rebooted(accepted, keeper):
            raise Unanswered(f"the job's launches run on {accepted.host}, and only a process there can see them")
        return msgspec.structs.replace(report, phase=ENDED, verdict=NODE_FAILURE, text=f"{accepted.host} was restarted")
    if status is None:
        _kill_orphaned_group(keeper, stem)
    code, number = (None, int(signal.SIGKILL)) if status is None else launch_output.code_or_signal(status)
    verdict = CANCELLED if os.path.exists(f"{stem}.cancel") else COMPLETED if code == 0 else EXITED
    text = f"{'cancelled' if verdict == CANCELLED else 'ended'} with {launch_output.ending_words(code, number)}"
    return msgspec.structs.replace(
        report, phase=ENDED, text=text, verdict=verdict, exit_code=code, signal=number, end_us=end_us
    )


def _read_exit(path: str) -> tuple[int | None, int | None]:
    try:
        with open(path, "rb", buffering=0) as file:
            return int(file.read()), os.fstat(file.fileno()).st_mtime_ns // 1000
    except (OSError, ValueError):
        return None, None


def _has_rebooted(accepted: _Accepted, keeper: Process) -> bool:
    (then, _, was_linux), (now, _, is_linux) = (one.space.partition("/") for one in (keeper, host.identify(1)))
    return is_this_host(accepted.host) and bool(was_linux and is_linux) and then != now


def _kill_orphaned_group(keeper: Process, stem: str) -> None:
    """Kills the process group of a keeper that was itself killed, unless a stranger has its number by now."""
    if not _signal_group(keeper, 0):
        return
    import psutil

    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(pid) == keeper.pid and psutil.Process(pid).environ().get(_STEM_VARIABLE) == stem:
                _signal_group(keeper, signal.SIGKILL)
                return


def _signal_group(keeper: Process, *numbers: int) -> bool:
    try:
        for number in numbers:
            os.killpg(keeper.pid, number)
    except OSError:
        return False
    return True
