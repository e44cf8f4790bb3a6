"""Dagster's compute logs, kept as tapes. docs/dagster.md is the guide."""

from jobtape._base.errors import install_hint as _install_hint

try:
    from jobtape.dagster._manager import JobtapeComputeLogManager, JobtapeInstance
except ModuleNotFoundError as error:
    if error.name != "dagster":
        raise
    message = f"jobtape.dagster needs dagster; {_install_hint('dagster')}"
    raise ModuleNotFoundError(message, name=error.name) from None

__all__ = ["JobtapeComputeLogManager", "JobtapeInstance"]
