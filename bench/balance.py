"""Tasks of very different lengths on a real Slurm, beside disBatch. They sleep, so two cores do for six slots."""

import math
import random
import shlex
import shutil
from pathlib import Path

from bench.batches import slurm
from bench.harness import benchmark, ratio_row, row, seconds

_SLOTS, _SHORTEST_S, _LONGEST_S = 6, 0.05, 5.0
_TASK = "echo $EPOCHREALTIME >> times; sleep {}; echo $EPOCHREALTIME >> times"
_MAP = f"jobtape map --shell --each-line lengths {{}} -- {shlex.quote(_TASK)}"


def _lengths():
    """They are spread evenly over the logarithm, and a slot's share is twenty times the longest."""
    chance, lengths = random.Random(0), [_SHORTEST_S, _LONGEST_S]
    while sum(lengths) < 20 * _LONGEST_S * _SLOTS:
        lengths.append(round(math.exp(chance.uniform(math.log(_SHORTEST_S), math.log(_LONGEST_S))), 3))
    return lengths


def _in_allocation(command):
    """`sbatch --wait` would look only every few seconds."""
    script = shlex.quote(f"{command}; echo $? > s; mv s status")
    return (
        f"rm -f status; sbatch --nodes=3 --ntasks={_SLOTS} --ntasks-per-node={_SLOTS // 3} --wrap {script}; "
        "until [ -e status ]; do sleep 0.1; done; exit $(cat status)"
    )


def _measure(bench, command, lengths):
    """Returns the time from the command to its end, and how busy the slots were from the first task to the last."""
    Path("lengths").write_text("".join(f"{length}\n" for length in lengths))
    Path("tasks").write_text("".join(f"{_TASK.format(length)}\n" for length in lengths))
    Path("times").write_text("")
    took_s, times = bench.time(command), list(map(float, Path("times").read_text().split()))
    assert len(times) == 2 * len(lengths)
    return took_s, sum(lengths) / _SLOTS / (max(times) - min(times))


def _rows(work, lengths, took_s, busy):
    yield ratio_row(work, took_s, "the best possible", sum(lengths) / _SLOTS, 1.15)
    yield row("The same: slots busy", f"{busy:.1%}", "≥ 95%", busy >= 0.95)


@benchmark("slurmctld")
def balance(bench):
    shuffled, on_slurm = _lengths(), _MAP.replace("{}", f"--on slurm -j {_SLOTS}", 1)
    lengths, work = sorted(shuffled), f"{len(shuffled)} tasks of {_SHORTEST_S} to {_LONGEST_S:g} s"
    with slurm():
        yield from _rows(f"{work}, in random order, --on slurm", shuffled, *_measure(bench, on_slurm, shuffled))
        yield from _rows(f"{work}, shortest first, --on slurm", lengths, *_measure(bench, on_slurm, lengths))
        ours_s, busy = _measure(bench, _in_allocation(_MAP.replace("{}", "--on allocation", 1)), lengths)
        yield from _rows(f"{work}, shortest first, --on allocation", lengths, ours_s, busy)
        if not (peer := shutil.which("disBatch")):
            yield "The same under disBatch", "not run: needs disBatch", "", ""
            return
        peer_s, busy = _measure(bench, _in_allocation(f"{peer} --no-retire --exit-code tasks"), lengths)
        measured = f"{ours_s / peer_s:.2f}x disBatch ({seconds(ours_s)} to {seconds(peer_s)}), {busy:.1%} busy there"
        yield "The same allocation under disBatch", measured, "", ""
