"""The records in a store that let only one process tell a destination of a job.

A job's receipts for a destination are numbered, and only the last counts. Whoever creates the next number sends. It may
do so if the last is of a send that failed, of a sender that has gone, or of a message about something earlier.
A sender that is killed after the service has taken its message, and before it has noted that, causes a second message.
"""

import contextlib
import os
from collections.abc import Iterable

from msgspec.structs import replace

from jobtape._base.errors import StoreUnavailable
from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys, records
from jobtape._format.records import CANCELLED, FAILED, HUNG, Record, Time
from jobtape._jobs.catalog import Catalog
from jobtape._notify.events import Event
from jobtape._notify.link import tag_of
from jobtape._store.backends.connect import create_if_absent
from jobtape._system import host
from jobtape._system.host import Process

SENDING, SENT, UNSENT = "sending", "sent", "unsent"
RENEW_EVERY_S = 5.0

_LAPSES_AFTER_US = 20 * SECOND_US


class Receipt(Record, frozen=True):
    """A message about a `kind` of event, which stands for the attempts that began from `began_us` to `until_us`."""

    state: str
    kind: str
    began_us: Time
    until_us: Time
    sender: Process

    def covers(self, event: Event) -> bool:
        """Only a message about a failure or a hang stands for any other kind too.

        A cancel may show as a failure, so it stands for the failures that it has already been asked about.
        """
        if self.kind == CANCELLED and event.kind == FAILED:
            return event.began_us == self.began_us
        return self.kind in (FAILED, HUNG, event.kind) and event.began_us <= self.until_us


class Busy(Exception):
    """Another process is sending the message."""


class Claim:
    """The right to send one message. It lapses unless it is renewed."""

    def __init__(self, catalog: Catalog, key: str, receipt: Receipt) -> None:
        self._backend, self._key, self._receipt = catalog.backend, key, receipt

    def renew(self) -> None:
        with contextlib.suppress(StoreUnavailable):
            self.close(SENDING)

    def close(self, state: str, kind: str | None = None) -> None:
        """Notes how the send went. `kind` is what the event turned out to be."""
        receipt = replace(self._receipt, state=state, kind=kind or self._receipt.kind)
        self._backend.put(self._key, [records.encode(receipt)])


def claim(catalog: Catalog, url: str, event: Event) -> Claim | None:
    """Returns None if the destination has been told. Raises Busy."""
    backend, user, tag = catalog.backend, host.user_name(), tag_of(url)
    if not event.job.stored:  # Nothing may have been recorded yet.
        create_if_absent(backend, catalog.location.url)
    entries = [one for one in backend.walk(keys.receipts(user, event.job_key)) if keys.parse_receipt(one.key)[0] == tag]
    receipts = [records.decode(backend.get(one.key), Receipt) for one in entries[-1:]]
    if entries and (last := receipts[0]) and last.state == SENT and last.covers(event):
        return None
    if entries and (not (last := receipts[0]) or last.state == SENDING):  # One that is being created may be empty.
        is_fresh = catalog.store_time_us() < entries[-1].modified_us + _LAPSES_AFTER_US
        if is_fresh and not (last and host.is_alive(last.sender) is False):
            raise Busy
    key = keys.receipt(user, event.job_key, tag, keys.parse_receipt(entries[-1].key)[1] + 1 if entries else 1)
    until_us = max([now_us(), *(start for start, _ in event.job.spans_us)])  # A node's clock may be ahead of ours.
    receipt = Receipt(SENDING, event.kind, event.began_us, until_us, host.identify(os.getpid()))
    if not backend.create(key, records.encode(receipt)):
        raise Busy
    return Claim(catalog, key, receipt)


def oldest_unsent_us(catalog: Catalog, urls: Iterable[str]) -> int | None:
    """Returns when the oldest job began whose message to one of these destinations has been tried, and not sent."""
    tags, last = set(map(tag_of, urls)), {}
    for entry in catalog.backend.walk(keys.receipts(host.user_name())) if catalog.check() else ():
        if (tag := keys.parse_receipt(entry.key)[0]) in tags:
            last[entry.key.rpartition("/")[0], tag] = entry.key
    receipts = (records.decode(catalog.backend.get(key), Receipt) for key in last.values())
    return min((one.began_us for one in receipts if one and one.state != SENT), default=None)
