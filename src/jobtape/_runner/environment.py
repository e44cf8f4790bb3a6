"""What jobtape adds to a job's environment: its own variables, and one entry on PYTHONPATH."""

import os
from collections.abc import Iterable, Mapping

from jobtape._base.settings import Location

_PYTHON_PATH_ENTRY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "python_path")
_PIPES_VARIABLE = "JOBTAPE_PIPES"
_MOST_OUTER_PIPES = 16


def store_variables(location: Location) -> dict[str, str]:
    """The variables by which a jobtape inside the job finds the same store."""
    names_credentials = location.credentials != "env" or "JOBTAPE_CREDENTIALS" in os.environ
    return {"JOBTAPE_STORE": location.url} | (
        {"JOBTAPE_CREDENTIALS": location.credentials} if names_credentials else {}
    )


def line_buffering_variables(environment: Mapping[str, str], pipes: Iterable[int]) -> dict[str, str]:
    """The variables that make Python flush each line that it prints to one of `pipes`. See python_path/."""
    path = environment.get("PYTHONPATH", "")
    if path.partition(os.pathsep)[0] != _PYTHON_PATH_ENTRY:
        path = _PYTHON_PATH_ENTRY + (os.pathsep + path if path else "")
    ours = (f"{found.st_dev}:{found.st_ino}" for found in map(os.fstat, pipes))
    # A stream that we leave alone may lead to an outer jobtape.
    outer = environment.get(_PIPES_VARIABLE, "").split()[:_MOST_OUTER_PIPES]
    return {"PYTHONPATH": path, _PIPES_VARIABLE: " ".join([*ours, *outer])}


def own_environment() -> dict[str, str]:
    """This process's environment, less any entry with no name, which cannot be passed on."""
    return {name: value for name, value in os.environ.items() if name}
