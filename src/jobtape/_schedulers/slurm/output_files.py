"""Finds the output files of failed jobs that only an sacct before 24.05 remembers, which does not name them.

The command line and the script do. But the script may have been edited since, and another job may have written to the
same file, so a file counts only if its name or its time shows it to be the job's.
"""

import functools
import os
import re

from jobtape._schedulers import commands
from jobtape._schedulers.resubmission import Submission
from jobtape._schedulers.slurm import replies
from jobtape._schedulers.slurm.replies import Row
from jobtape._schedulers.slurm.resubmit import SlurmResubmitter

_FLAGS = (("--output", "-o"), ("--error", "-e"))
_SLACK_S = 2  # Slurm gives whole seconds. With more, a job that was submitted again at once would pass for this one.


class OutputFiles:
    """It reads a script once, however many elements ran it."""

    def __init__(self) -> None:
        self._patterns = functools.cache(_patterns)

    def of(self, row: Row, index: int | None) -> tuple[str, ...]:
        usual = replies.output_paths(row, index)
        times = [int(one) for one in ((*row.earlier, row)[0].submit, row.start, row.end) if one.isdecimal()]
        has_failed = row.has_ended and row.state_word != "COMPLETED"
        if not (row.submit_line and has_failed and len(times) == 3):
            return usual
        found = [path for path in usual if os.path.exists(path)]  # The job may have named only its error file.
        for pattern, is_sure in (patterns := self._patterns(row.submit_line, row.work_dir, times[0])):
            path = replies.output_paths(row._replace(stdout=pattern), index)[0]
            letters = set() if "\\" in pattern else set(re.findall(r"%\d{0,2}(.)", pattern))
            if index is not None and letters.isdisjoint("jJa"):
                continue  # The array's elements share it.
            if not letters.isdisjoint("jJA") or (is_sure and times[1] <= _modified_s(path) < times[2] + _SLACK_S):
                found.append(path)
        return tuple(dict.fromkeys(found)) if patterns else usual


def _patterns(line: str, folder: str, submit_s: int) -> list[tuple[str, bool]]:
    """Returns what --output and --error seem to have been, and for each whether that is sure."""
    before, *wrapped = re.split(r" --wrap[= ]", line, maxsplit=1)
    program, *words = before.split(" ")
    if os.path.basename(program) != "sbatch":
        return []
    reader = SlurmResubmitter()
    options, operands = reader.parse(reader.requoted(words, folder))
    script = Submission(folder, os.path.join(folder, operands[0]) if operands and not wrapped else None, [], [])
    in_script = reader.directives(script)
    # With --chdir, the script's path began in a folder that Slurm has not kept.
    has_moved = any(one.flag == "--chdir" for one in (*in_script, *options))
    is_as_it_ran = not has_moved and _modified_s(script.path or "") < submit_s + 1
    found = []
    for flag, short in _FLAGS:
        given = [(value, is_as_it_ran) for one in in_script if one.flag == flag for value in one.values]
        # The record has no quotes, so an option after --wrap may be the wrapped command's.
        given += [(value, False) for value in commands.take_option("".join(wrapped).split(), flag, short)[0]]
        given += [(value, True) for one in options if one.flag == flag for value in one.values]
        found += given[-1:]
    return found


def _modified_s(path: str) -> float:
    try:
        return os.path.getmtime(path)
    except (OSError, ValueError):
        return 0
