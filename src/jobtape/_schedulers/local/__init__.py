"""This host, which runs launches as background processes."""

from jobtape._schedulers.interface import Scheduler


class Local(Scheduler):
    name = "local"
    title = "this host"
    is_local = True
