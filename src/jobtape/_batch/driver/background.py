"""A driver in a process of its own, for `-d`."""

import contextlib
import os
import subprocess
import sys
from typing import NoReturn

from jobtape._base.errors import Error
from jobtape._base.settings import Location, Settings
from jobtape._batch.driver.creation import take_over
from jobtape._batch.driver.driver import Driver
from jobtape._jobs.catalog import Catalog
from jobtape._system import descriptors, own_processes
from jobtape._system.own_processes import prepare_own_process


def detach(driver: Driver, location: Location) -> None:
    """Returns once the other process has the job, or has failed to take it."""
    driver.leave()
    if not driver.is_done:
        command = own_processes.python_command(__name__, location.url, location.credentials, driver.batch.job)
        null = subprocess.DEVNULL
        subprocess.run(command, stdin=null, stdout=subprocess.PIPE, stderr=null, start_new_session=True, check=False)


def main() -> NoReturn:
    url, credentials, job = sys.argv[1:]
    if os.fork() == 0:
        prepare_own_process("jobtape")
        with contextlib.suppress(Error):
            driver = take_over(Catalog(Settings(store=url, credentials=credentials).location()), job, lambda _: None)
            descriptors.point_at_null(1)
            driver.run()
    os._exit(0)
