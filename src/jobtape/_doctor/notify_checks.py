"""Tries the destinations of notifications."""

from collections.abc import Iterator, Sequence

from jobtape._base.errors import Error
from jobtape._doctor.storage_checks import FAILED, OK, Check
from jobtape._format.records import SUCCEEDED
from jobtape._notify.services import Service
from jobtape._schedulers.placement import host_name


def check_notify(urls: Sequence[str], is_sent: bool) -> Iterator[Check]:
    for url in urls:
        try:
            service = Service(url)
            if is_sent:
                service.send("jobtape: a trial message", f"`jobtape doctor` sent this from {host_name()}.", SUCCEEDED)
        except Error as error:
            yield Check(FAILED, str(error))
            continue
        to_try = "can be used; to send a trial message: jobtape doctor --notify setting"
        yield Check(OK, f"{service.name} {'took a trial message' if is_sent else to_try}")
