"""jobtape: a flight recorder for cluster jobs.

The public names are all here. Each is loaded on first use, so that the command line starts quickly.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jobtape._api.capture import capture
    from jobtape._api.executor import Executor, TaskFailed
    from jobtape._api.run import run
    from jobtape._api.stage import stage
    from jobtape._api.store import Job, Store, Task
    from jobtape._api.tape import Chunk, Tape
    from jobtape._api.why import why
    from jobtape._base.errors import Error, InvalidArgument, NotFound, Refused, StoreUnavailable
    from jobtape._diagnosis.findings import Finding
    from jobtape._format.records import Gap
    from jobtape._inputs.errors import StagingFailed

__version__ = "0.1.0"

__all__ = [
    "Chunk",
    "Error",
    "Executor",
    "Finding",
    "Gap",
    "InvalidArgument",
    "Job",
    "NotFound",
    "Refused",
    "StagingFailed",
    "Store",
    "StoreUnavailable",
    "Tape",
    "Task",
    "TaskFailed",
    "capture",
    "run",
    "stage",
    "why",
]

_NAMES_BY_MODULE = {
    "_api.capture": ("capture",),
    "_api.executor": ("Executor", "TaskFailed"),
    "_api.run": ("run",),
    "_api.stage": ("stage",),
    "_api.store": ("Job", "Store", "Task"),
    "_api.tape": ("Chunk", "Tape"),
    "_api.why": ("why",),
    "_base.errors": ("Error", "InvalidArgument", "NotFound", "Refused", "StoreUnavailable"),
    "_diagnosis.findings": ("Finding",),
    "_inputs.errors": ("StagingFailed",),
    "_format.records": ("Gap",),
}


def __getattr__(name: str) -> object:
    import importlib

    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"jobtape.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'jobtape' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
