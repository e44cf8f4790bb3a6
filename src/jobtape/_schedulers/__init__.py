"""What places work on hosts. An engine submits, polls and cancels scripts, and knows nothing of tapes.

engine               the interface
commands, leavings   running a scheduler's commands; a launch's output file and status
hostlists            lists of hosts, as Slurm writes them
local                background processes
slurm, lsf           each with `_options` for what to say, and `_replies` for what it means. LSF has a `_client`
ray                  its docstring is a map of the `ray_` modules
"""

import importlib

from jobtape._base.errors import InvalidArgument, did_you_mean
from jobtape._schedulers.engine import Engine

_ENGINES = ("local", "slurm", "lsf", "ray")


def engine_named(name: str) -> Engine:
    """Raises Refused, with what to install or set, if it cannot be used from this host."""
    if name not in _ENGINES:
        raise InvalidArgument(f"--on: there is no engine {name!r}{did_you_mean(name, _ENGINES)}")
    engine: Engine = importlib.import_module(f"{__name__}.{name}.engine").connect()
    return engine
