"""The records in a store that let only one process tell a destination of a job.

A job's receipts for a destination are numbered, and only the last counts. Whoever creates the next number sends. It may
do so if the last is of a send that failed, of a sender that has gone, or of a message about something earlier.
While the store is full or read-only, a sender that is outside any job keeps its receipts in its spool.
A sender that is killed after the service has taken its message, and before it has noted that, causes a second message.
"""

import contextlib
import os
from collections.abc import Iterable

from msgspec.structs import replace

from jobtape._base.errors import Error, StoreUnavailable
from jobtape._base.settings import Settings
from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys, records
from jobtape._format.records import CANCELLED, FAILED, HUNG, SUCCEEDED, Record, Time
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.verdict_pages import plain_placement
from jobtape._notify.events import Event
from jobtape._notify.link import SERVICE_GRACE_S, tag_of
from jobtape._schedulers.placement import find_placement
from jobtape._spool.folder import Spool
from jobtape._store.backends.connect import create_if_absent
from jobtape._store.backends.folder import FolderBackend
from jobtape._store.backends.interface import Backend, Entry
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
    failures: int = 0

    def covers(self, event: Event) -> bool:
        """A message about a failure or a hang stands for any other kind too, except a success.

        A cancel may show as a failure, so it stands for the `failures` that it has already been asked about.
        """
        if max(event.began_us, event.job.end_us) < self.began_us:  # It has waited until after a later run was told of.
            return True
        if self.kind == CANCELLED and event.kind == FAILED:
            return event.began_us == self.began_us and event.job.failures <= self.failures
        kinds = [event.kind] if event.kind == SUCCEEDED else [event.kind, FAILED, HUNG]
        kinds += [FAILED] * (not event.job.status.is_confirmed)  # Its scheduler may just have forgotten the failure.
        return self.kind in kinds and event.began_us <= self.until_us


class Busy(Exception):
    """Another process is sending the message."""


class Claim:
    """The right to send one message. It lapses unless it is renewed. If it `follows_cancel`, no cancel is news."""

    def __init__(self, backend: Backend, key: str, receipt: Receipt, follows_cancel: bool) -> None:
        self.follows_cancel = follows_cancel
        self._backend, self._key, self._receipt = backend, key, receipt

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
        with contextlib.suppress(StoreUnavailable):
            create_if_absent(backend, catalog.location.url)
    entry, last = _last_receipt(catalog, url, event)
    if last and last.state == SENT and last.covers(event):
        return None
    if entry and (not last or last.state == SENDING):  # One that is being created may be empty.
        is_fresh = catalog.store_time_us() < entry.modified_us + _LAPSES_AFTER_US
        if is_fresh and not (last and host.is_alive(last.sender) is False):
            raise Busy
    key = keys.receipt(user, event.job_key, tag, keys.parse_receipt(entry.key)[1] + 1 if entry else 1)
    until_us = max([now_us(), *(start for start, _ in event.job.spans_us)])  # A node's clock may be ahead of ours.
    receipt = Receipt(SENDING, event.kind, event.began_us, until_us, host.identify(os.getpid()), _judged(event))
    try:
        is_ours = backend.create(key, records.encode(receipt))
    except StoreUnavailable:
        if find_placement(os.environ) or not (path := _spare_path(catalog)):  # Each of a job's hosts would send.
            raise
        create_if_absent(backend := FolderBackend(path), path)
        is_ours = backend.create(key, records.encode(receipt))
    if not is_ours:
        raise Busy
    is_after_cancel = last and last.state == SENT and last.covers(event._replace(kind=CANCELLED))
    return Claim(backend, key, receipt, bool(is_after_cancel))


def _judged(event: Event) -> int:
    """Counts the failures that can be judged for good. What looks like a cancel inside a job may prove to be none."""
    tapes = event.job.stored.newest if event.job.stored else []
    unsure = (one for one in tapes if one.state == FAILED and plain_placement(one.start) and not one.scheduler_end)
    return event.job.failures - sum(1 for _ in unsure)


def is_in_hand(catalog: Catalog, url: str, event: Event) -> bool:
    """Tells whether a destination has been told, or a sender on this host has met trouble with it and keeps trying."""
    if not (last := _last_receipt(catalog, url, event)[1]) or not last.covers(event):
        return False
    has_met_trouble = last.state == UNSENT or now_us() > last.until_us + SERVICE_GRACE_S * SECOND_US
    return last.state == SENT or (has_met_trouble and host.is_alive(last.sender) is True)


def _last_receipt(catalog: Catalog, url: str, event: Event) -> tuple[Entry | None, Receipt | None]:
    prefix, spare = keys.receipts(host.user_name(), event.job_key), _spare_path(catalog)
    backends = [catalog.backend, *([FolderBackend(spare)] if spare and os.path.isdir(spare) else [])]
    found = ((keys.parse_receipt(entry.key), entry, one) for one in backends for entry in one.walk(prefix))
    if not (own := [one for one in found if one[0][0] == tag_of(url)]):
        return None, None
    _, entry, backend = max(own, key=lambda one: one[0])
    return entry, records.decode(backend.get(entry.key), Receipt)


def _spare_path(catalog: Catalog) -> str | None:
    """Returns where this host keeps the receipts that a store would not take, unless the spool is unfit."""
    with contextlib.suppress(Error):
        (spool := Spool(Settings().spool())).prepare()
        return os.path.join(spool.path, f"receipts-{keys.key_of(catalog.location.url)}")
    return None


def oldest_unsent_us(catalog: Catalog, urls: Iterable[str]) -> int | None:
    """Returns when the oldest job began whose message to one of these destinations has been tried, and not sent."""
    tags, last = set(map(tag_of, urls)), {}
    for entry in catalog.backend.walk(keys.receipts(host.user_name())) if catalog.check() else ():
        if (tag := keys.parse_receipt(entry.key)[0]) in tags:
            last[entry.key.rpartition("/")[0], tag] = entry.key
    receipts = (records.decode(catalog.backend.get(key), Receipt) for key in last.values())
    return min((one.began_us for one in receipts if one and one.state != SENT), default=None)
