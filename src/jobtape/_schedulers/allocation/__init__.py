"""The hosts of the scheduler's job that the driver itself is in."""

from jobtape._schedulers.interface import Scheduler


class Allocation(Scheduler):
    name = "allocation"
    title = "the allocation"
    is_allocation = True
