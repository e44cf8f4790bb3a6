"""Jobs that hang, and healthy jobs that are only quiet, with the right answer for each.

Each program takes a case's name and the odd rank. It prints "begun" once it is set up, and then nothing. A comment
`stuck: NAME` marks the line at which a hang is stuck. A healthy job stays quiet for $QUIET_S seconds, and exits 0.
"""

from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent
PROGRAMS = {"torch": "train.py", "c": "solver.c", "mpi4py": "sampler.py", "python": "workers.py", "shell": "steps.sh"}


class Case(NamedTuple):
    kind: str
    name: str
    launcher: str = "alone"
    """With `-each`, every rank has a tape. Otherwise the whole job has one."""
    ranks: int = 1
    odd: int | None = None
    """The rank that is stuck, or in a healthy job the one that keeps the others waiting."""
    command: str | None = None
    """The command of a pipeline that is stuck."""
    options: tuple[str, ...] = ()
    """More options for `jobtape run`."""

    @property
    def title(self):
        return f"{self.kind}.{self.name}"

    @property
    def place(self):
        """Where a hang is stuck: `FILE:LINE`, or a pipeline's command."""
        if self.command:
            return self.command
        lines = (FOLDER / PROGRAMS[self.kind]).read_text().splitlines()
        [number] = (number for number, line in enumerate(lines, 1) if line.endswith(f" stuck: {self.name}"))
        return f"{PROGRAMS[self.kind]}:{number}"


HANGS = [
    Case("torch", "dead_mount", "srun-each", 3, 2),
    Case("torch", "silent_server", "srun-each", 3, 0),
    Case("torch", "barrier_on_one_rank", "srun-each", 3, 0),
    Case("torch", "tensor_never_sent", "srun-each", 4, 1),
    Case("torch", "cache_lock", "srun-each", 2, 1),
    Case("torch", "dead_prefetcher", "srun-each", 3, 1),
    Case("torch", "late_to_rendezvous", "srun-each", 3, 2),
    Case("torch", "uneven_batches", "torchrun", 3, 1),
    Case("torch", "loader_worker", "torchrun", 3, 2),
    Case("torch", "child_fills_pipe", "torchrun", 2, 0),
    Case("torch", "lock_taken_twice", "torchrun", 4, 3),
    Case("torch", "group_on_one_rank", "torchrun", 3, 0),
    Case("torch", "key_never_set", "torchrun-each", 3, 2),
    Case("torch", "stopped", "torchrun-each", 2, 1),
    Case("c", "wrong_tag", "mpirun", 3, 1),
    Case("c", "large_send", "mpirun", 4, 2),
    Case("c", "pipe_left_open", "mpirun", 2, 0),
    Case("c", "mutex_not_released", "mpirun", 3, 2),
    Case("c", "never_converges", "mpirun", 3, 1),
    Case("c", "early_finalize", "mpirun-each", 3, 2),
    Case("c", "request_never_done", "srun-mpi-each", 3, 0),
    Case("c", "client_never_comes", "srun-mpi-each", 3, 1),
    Case("mpi4py", "bcast_in_a_branch", "mpirun", 3, 2),
    Case("mpi4py", "one_result_too_many", "mpirun", 4, 0),
    Case("mpi4py", "polls_for_a_file", "mpirun", 3, 1),
    Case("mpi4py", "future_never_set", "mpirun-each", 2, 1),
    Case("mpi4py", "child_asks_a_question", "srun-mpi-each", 3, 2),
    Case("python", "forked_with_lock_held"),
    Case("python", "join_before_drain"),
    Case("python", "pool_worker_killed"),
    Case("python", "one_sentinel_short"),
    Case("python", "parent_keeps_write_end"),
    Case("python", "task_done_skipped"),
    Case("python", "one_worker_awaits_reply"),
    Case("shell", "fifo_without_writer", command="cat"),
    Case("shell", "fifo_without_reader", command="tee"),
    Case("shell", "empty_file_name", command="grep"),
    Case("shell", "nested_lock", command="flock"),
    Case("shell", "stalled_download", command="curl"),
    Case("shell", "follows_for_ever", command="tail"),
]

HEALTHY = [
    Case("torch", "one_checkpoints", "srun-each", 3, 0),
    Case("torch", "one_evaluates", "torchrun", 3, 0),
    Case("torch", "trains_quietly", "srun-each", 2),
    Case("torch", "one_backs_off", "torchrun-each", 2, 1),
    Case("torch", "one_downloads", "torchrun", 2, 0),
    Case("c", "one_meshes", "mpirun", 3, 0),
    Case("c", "exchanges_halos", "srun-mpi-each", 2),
    Case("c", "waits_in_epoll"),
    Case("mpi4py", "one_writes_results", "mpirun-each", 2, 0),
    Case("mpi4py", "one_straggles", "mpirun", 3, 2),
    Case("python", "long_numeric_call"),
    Case("python", "logs_to_a_file"),
    Case("python", "sleeps"),
    Case("python", "ready_server", options=("--ready", "begun")),
    Case("python", "busy_pool"),
    Case("python", "slow_producer"),
    Case("shell", "trickle"),
    Case("shell", "compresses"),
    Case("shell", "sleeps_in_a_pipeline"),
    Case("shell", "waits_for_a_writer"),
]
