"""Jobs with use and stacks on their tapes, and one that only a scheduler knows."""

import time

from tapes import Taping

from jobtape._base.units import GIB, SECOND_US, now_us
from jobtape._format.looks import BLOCKED, ON_RANKS, RANKS, Look, Stack, StackFrame
from jobtape._format.names import new_id
from jobtape._format.records import Gpu, GpuFault, ResourceUsage, Sample


def start_ago(seconds, **start):
    time_us = now_us() - int(seconds * SECOND_US)
    return {"time_us": time_us, "id": new_id(time_us)} | start


def gpu_task(job, task, gib, state="succeeded"):
    """It ran for a minute, with one busy GPU and an idle one that had a fault."""
    start = start_ago(60)
    times = [start["time_us"] + n * 10 * SECOND_US for n in range(1, 7)]
    samples = [Sample(at, n * 9, gib * GIB * n // 6, 1, 0, 0, (80 + n, 0), n * GIB) for n, at in enumerate(times, 1)]
    busy = Gpu(0, "GPU-a", "NVIDIA A100", 40 * GIB, 6 * GIB, 84)
    idle = Gpu(3, "GPU-b", "NVIDIA A100", 40 * GIB, 0, 0, (GpuFault(13, times[2]),))
    taping = Taping(job, task, start).write(b"training\n")
    taping.tape.set_vitals(ResourceUsage(tuple(samples), cpu_s=54, peak_memory_bytes=gib * GIB, gpus=(busy, idle)))
    taping.finish(state)


def ranks_of(job):
    """Four ranks, which began a quarter of an hour ago and have printed nothing."""
    starts = (start_ago(900, host=f"n{rank}", environment={"RANK": str(rank), "WORLD_SIZE": "4"}) for rank in range(4))
    return [Taping(job, f"rank{rank}", start) for rank, start in enumerate(starts)]


def hang(ranks, function="load_batch"):
    """Rank 2 waits for a lock, and the others wait for it."""
    main, library = StackFrame("main", "train.py", 88, True), StackFrame("all_reduce", "torch/c10d.py", 2806)
    for rank, taping in enumerate(ranks):
        odd = Stack(BLOCKED, "python", (7,), (rank,), (StackFrame(function, "data.py", 41, True), main), "for a lock")
        waiting = Stack(ON_RANKS, "python", (7,), (rank,), (library, main), "all_reduce")
        taping.tape.output_us = taping.config.start.time_us
        taping.tape.add_look(Look(now_us(), 1, RANKS, (odd if rank == 2 else waiting,), "asked", 4), 600)
        taping.ship()


def stand_in_slurm(folder, name, output):
    """Fills a folder for PATH with Slurm's commands. They know of job 4711 alone, which has just exited with 127."""
    (log := folder / "slurm-4711.out").write_text(output)
    now = time.strftime("%Y-%m-%dT%H:%M:%S")
    row = [
        "4711",
        "N/A",
        "0",
        "4711",
        "FAILED",
        "32512",
        "0:0",
        "None",
        "n9",
        now,
        now,
        now,
        name,
        "me",
        folder,
        log,
        log,
    ]
    answers = {"squeue": "".join(f"{field}\x1f" for field in row), "scontrol": "MaxArraySize = 9\nMinJobAge = 0"}
    for command in ("sbatch", "squeue", "scancel", "scontrol", "sinfo"):
        (folder / command).write_text(f"#!/bin/sh\necho '{answers.get(command, '')}'\n")
        (folder / command).chmod(0o755)
