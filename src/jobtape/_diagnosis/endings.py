"""What an attempt's end says by itself: its exit code or signal, the signals it was sent, its memory and its GPUs."""

import signal
from signal import Signals

from jobtape._base.units import SECOND_US, count_of, format_size
from jobtape._diagnosis.evidence import HANG, UNKNOWN, EndEvidence, Explanation
from jobtape._format import states
from jobtape._schedulers import scheduler_named

_NEAR_THE_LIMIT = 0.95
_LAST_SAMPLES = 3

_BY_SIGNAL = {
    signal.SIGSEGV: Explanation("crash", "segmentation fault"),
    signal.SIGBUS: Explanation("crash", "bus error"),
    signal.SIGILL: Explanation("crash", "illegal instruction"),
    signal.SIGFPE: Explanation("numerical", "arithmetic fault"),
    signal.SIGABRT: Explanation("crash", "it aborted"),
    signal.SIGTRAP: Explanation("crash", "it hit a trap"),
    signal.SIGSYS: Explanation("crash", "bad system call"),
    signal.SIGXCPU: Explanation("time-limit", "it reached its limit of CPU time"),
    signal.SIGXFSZ: Explanation("disk-full", "a file reached the limit on its size"),
    signal.SIGINT: Explanation("cancelled", "it was interrupted"),
}
_BY_EXIT_CODE = {
    124: Explanation("time-limit", "exit 124, as `timeout` gives when time is up"),
    126: Explanation("permission-denied", "exit 126, as a shell gives for a command that it may not run"),
    127: Explanation("missing-executable", "exit 127, as a shell gives for a command that it cannot find"),
}
# The other Xids are a program's own faults, or are survived.
_FATAL_XIDS = {
    48: "a double-bit memory error",
    64: "a failure to retire bad memory",
    74: "an NVLink error",
    79: "it fell off the bus",
    94: "an uncorrectable memory error",
    95: "an uncorrectable memory error",
    119: "its firmware did not answer",
    120: "a firmware error",
}
_FAULT_KILLS_WITHIN_US = 1900 * SECOND_US  # The other ranks wait for a dead one until a time-out of up to 30 minutes.


def fatal_signal(ending: EndEvidence) -> Signals | None:
    return states.fatal_signal(ending.exit_code, ending.signal)


def was_killed(ending: EndEvidence) -> bool:
    return states.was_killed(ending.exit_code, ending.signal)


def certain(ending: EndEvidence) -> Explanation | None:
    """Returns an explanation that no line of text can overrule, if there is one."""
    if explanation := ending.explanation or _by_gpu_fault(ending):
        return explanation
    if fatal_signal(ending) is signal.SIGKILL and (explanation := out_of_memory(ending) or _at_memory_limit(ending)):
        return explanation
    return None


def by_signals_received(ending: EndEvidence) -> Explanation | None:
    """Explains an attempt that was told to end. What it printed as it did so is no cause."""
    received = {one.signal for one in ending.vitals.signals}
    if signal.SIGXCPU in received:
        return _BY_SIGNAL[signal.SIGXCPU]
    scheduler = scheduler_named(ending.scheduler)
    if (number := scheduler.time_limit_signal) and number in received:
        return Explanation("time-limit", f"it was sent {number.name}, as {scheduler.title} does at the run limit")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number in received and scheduler.has_history:
            # A time limit, a preemption and a cancel all look alike from inside.
            return Explanation(UNKNOWN, f"it was sent {number.name}, and only the scheduler's own output says why")
        if number in received and (number is not signal.SIGHUP or fatal_signal(ending) is number):
            return Explanation("cancelled", f"it was sent {number.name}")
    return None


def out_of_memory(ending: EndEvidence) -> Explanation | None:
    """Explains by the cgroup's count of OOM kills, which may include a neighbour's processes."""
    if not (kills := ending.vitals.oom_kills):
        return None
    return Explanation("out-of-memory", f"the kernel made {count_of(kills, 'OOM kill')} in its cgroup")


def by_status(ending: EndEvidence) -> Explanation | None:
    number = fatal_signal(ending)
    return _BY_SIGNAL.get(number) if number else _BY_EXIT_CODE.get(ending.exit_code or 0)


def describe(ending: EndEvidence) -> str:
    """States the facts in one line, which is empty if there are none."""
    vitals, number = ending.vitals, fatal_signal(ending)
    received = dict.fromkeys(one.name for sent in vitals.signals for one in Signals if one == sent.signal)
    peak = f"peak memory {format_size(vitals.peak_memory_bytes)}" if vitals.peak_memory_bytes else ""
    facts = (
        status_of(ending),
        ending.explanation and ending.explanation.cause == HANG and "--kill-stalled ended it",
        received and f"was sent {', '.join(received)}",
        peak and vitals.memory_limit_bytes and f"{peak} of {format_size(vitals.memory_limit_bytes)}",
        "no OOM kill" if vitals.oom_kills == 0 and number is signal.SIGKILL else "",
    )
    return "; ".join(fact for fact in facts if isinstance(fact, str) and fact)


def status_of(ending: EndEvidence) -> str:
    number = fatal_signal(ending)
    if ending.exit_code is not None:
        return f"exit {ending.exit_code}" + (f" ({number.name})" if number else "")
    return f"killed by {number.name if number else f'signal {ending.signal}'}" if ending.signal else ""


def _at_memory_limit(ending: EndEvidence) -> Explanation | None:
    """Explains a kill by the last memory samples. A scheduler that kills by itself leaves no OOM count."""
    limit_bytes = ending.vitals.memory_limit_bytes
    used_bytes = max((sample.memory_bytes for sample in ending.vitals.samples[-_LAST_SAMPLES:]), default=0)
    if not limit_bytes or used_bytes < limit_bytes * _NEAR_THE_LIMIT:
        return None
    return Explanation("out-of-memory", "it was killed with its memory at the limit")


def _by_gpu_fault(ending: EndEvidence) -> Explanation | None:
    """Explains a failure by a fault in the hardware of one of its GPUs, shortly before its end."""
    last_us = max((sample.time_us for sample in ending.vitals.samples[-1:]), default=0)
    for gpu in ending.vitals.gpus:
        for fault in gpu.faults:
            if fault.xid in _FATAL_XIDS and fault.time_us >= last_us - _FAULT_KILLS_WITHIN_US:
                summary = f"the driver reported Xid {fault.xid} on its GPU: {_FATAL_XIDS[fault.xid]}"
                return Explanation("gpu-fault", summary, f"Xid {fault.xid} on GPU {gpu.index}, {gpu.name}, {gpu.uuid}")
    return None
