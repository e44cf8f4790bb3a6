"""The GPUs that a process may use, and the variables that narrow them down for its children."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import NamedTuple

# AMD's runtime applies ROCR_VISIBLE_DEVICES first, and the others choose among what that leaves.
_INNER_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
GPU_VARIABLES = (*_INNER_VARIABLES, "ROCR_VISIBLE_DEVICES")
_LIST_WITHIN_S = 60.0


class VisibleGpus(NamedTuple):
    """`ids` are spelled as `variables` take them."""

    ids: list[str]
    variables: list[str]


def visible_gpus(environment: Mapping[str, str]) -> VisibleGpus:
    """Returns the GPUs that the environment names, or else all that nvidia-smi lists."""
    for name in (name for name in GPU_VARIABLES if name in environment):
        words = (word.strip() for word in environment[name].split(","))
        ids = list(dict.fromkeys(itertools.takewhile(_is_id, words)))  # CUDA stops at the first that is not one.
        alike = [other for other in _INNER_VARIABLES if environment.get(other) == environment[name]]
        return VisibleGpus(ids, alike or [name])
    import subprocess

    listing = b""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        null = subprocess.DEVNULL
        listing = subprocess.check_output(
            ["nvidia-smi", "-L"], stdin=null, stderr=null, env=environment, timeout=_LIST_WITHIN_S
        )
    count = sum(line.startswith(b"GPU ") for line in listing.splitlines())
    return VisibleGpus(list(map(str, range(count))), ["CUDA_VISIBLE_DEVICES"])


def _is_id(word: str) -> bool:
    return word.isdecimal() or word.startswith(("GPU-", "MIG-"))
