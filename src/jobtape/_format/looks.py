"""The records of a look: where a job's threads were, and what each was doing. They hold no variable's value."""

import msgspec

LOOKS_KEPT = 3
PYTHON_LIBRARY = r"/(?:site|dist)-packages/|/lib(?:64)?/python\d[\d.]*t?/|^<frozen |/bin/[\w-]+$"
"""It finds the files of Python that are not a job's own source."""

# Why a look was taken. It was ASKED for by a user, or by another of the job's RANKS.
STALL, LIMIT, ASKED, RANKS = "stall", "limit", "asked", "ranks"

# What a thread did throughout a look. docs/format.md describes each.
WORKING, SLEEPING, POLLING, ON_DISK = "working", "sleeping", "polling", "on-disk"
BLOCKED, SUSPENDED, UNSEEN = "blocked", "suspended", "unseen"
ON_RANKS, ON_JOB, ON_CHILDREN, ON_OUTSIDE = "on-ranks", "on-job", "on-children", "on-outside"


class StackFrame(msgspec.Struct, frozen=True, omit_defaults=True):
    """One call. It `is_own` if it is in the job's own source, and not in a library."""

    function: str
    file: str | None = None
    line: int | None = None
    is_own: bool = False


class Stack(msgspec.Struct, frozen=True, omit_defaults=True):
    """The threads that were at one place, doing one thing. The innermost of its `frames` comes first.

    `detail` says what they wait for, and `wakes_in_s` is when a sleep ends. They `have_links` if their processes are
    connected to something outside the tape, which may be doing their work. They `may_wake` if something that the look
    cannot see could end their wait, such as an alarm or another job's write to a FIFO.
    """

    state: str
    program: str
    pids: tuple[int, ...]
    ranks: tuple[int, ...] = ()
    frames: tuple[StackFrame, ...] = ()
    detail: str = ""
    wakes_in_s: float = 0
    have_links: bool = False
    cpu_s: float = 0
    io_bytes: int = 0
    may_wake: bool = False


class Look(msgspec.Struct, frozen=True, omit_defaults=True):
    """What some samples of an attempt's processes showed, from `time_us` on.

    It `is_repeat` if nothing had moved since the look before. The silence that it lies in began at `quiet_since_us`,
    and ended at `resumed_us`. `stall_s` is the value of `--stall`. `world_size` is how many ranks there are on all
    hosts, where that is known, and `ended_ranks` are those that ran on this tape and have gone.
    `notes` say what could not be seen.
    """

    time_us: int
    seconds: float
    trigger: str
    stacks: tuple[Stack, ...]
    request: str = ""
    world_size: int = 0
    ended_ranks: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    is_repeat: bool = False
    quiet_since_us: int = 0
    resumed_us: int | None = None
    stall_s: float | None = None

    def is_stalled_at(self, time_us: int) -> bool:
        return self.stall_s is not None and time_us - self.quiet_since_us >= self.stall_s * 1e6
