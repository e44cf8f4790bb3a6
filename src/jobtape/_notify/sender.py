"""Claims, words and sends each event to each destination, and tries again later if that fails.

Each destination has a thread while it has something to send, so a slow one holds up neither the caller nor the others.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator

from jobtape._base.errors import Error, InvalidArgument, StoreUnavailable
from jobtape._base.settings import NotifyPolicy
from jobtape._format.records import CANCELLED
from jobtape._jobs.catalog import Catalog
from jobtape._notify import receipts
from jobtape._notify.events import Event
from jobtape._notify.messages import Message, message_about
from jobtape._notify.receipts import RENEW_EVERY_S, SENT, UNSENT, Busy, Claim
from jobtape._notify.services import Service

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5.0, 300.0
_FAILURES_IN_A_TRY = 2
_TRIES_AT_RECEIPT = 12


class _Destination:
    def __init__(self, url: str) -> None:
        self.url = url
        self.waiting: dict[str, Event] = {}
        self.thread: threading.Thread | None = None
        self.failures = 0
        self.rests_until = 0.0

    @functools.cached_property
    def service(self) -> Service:
        return Service(self.url)


class Sender:
    """`on_sent` and `on_error` hear how each try went. `on_sending` is called when only the service is waited for."""

    def __init__(self, catalog: Catalog, policy: NotifyPolicy, store_flag: str) -> None:
        self.on_sending: Callable[[], object] = lambda: None
        self.on_sent: Callable[[Message, Service], object] = lambda *_: None
        self.on_error: Callable[[Error], object] = lambda _: None
        self._catalog, self._policy, self._store_flag = catalog, policy, store_flag
        self._destinations = [_Destination(url) for url in policy.urls]
        self._lock, self._preparing = threading.Lock(), threading.Lock()

    @property
    def waiting(self) -> list[Event]:
        """The events that some destination is not known to have been told of."""
        with self._lock:
            return [event for one in self._destinations for event in one.waiting.values()]

    @property
    def has_failed(self) -> bool:
        """Whether its last try at some destination failed."""
        return any(one.failures for one in self._destinations)

    def add(self, event: Event) -> None:
        """Adds an event, in place of any of the same job that still waits."""
        with self._lock:
            for one in self._destinations:
                one.waiting[event.job_key] = event

    def start(self) -> None:
        """Begins a try at each destination that is due one."""
        for one in self._destinations:
            if one.waiting and time.monotonic() >= one.rests_until and not (one.thread and one.thread.is_alive()):
                one.thread = threading.Thread(target=self._try, args=(one,), name="sending", daemon=True)
                one.thread.start()

    def join(self) -> None:
        for one in self._destinations:
            if one.thread:
                one.thread.join()

    def _try(self, destination: _Destination) -> None:
        """Goes through what waits. A message that fails goes to the back, in case the fault is its own."""
        failures = 0
        with self._lock:
            events = list(destination.waiting.items())
        for key, event in events:
            try:
                self._tell(destination, event)
                is_done = True
            except Busy:
                continue
            except Exception as error:  # The text of one that is not our own may hold the URL.
                self.on_error(error if isinstance(error, Error) else Error(f"cannot send: {type(error).__name__}"))
                is_done, failures = isinstance(error, InvalidArgument), failures + 1  # A wrong URL stays wrong.
            with self._lock:
                if (newest := destination.waiting.pop(key)) is not event or not is_done:
                    destination.waiting[key] = newest
            if failures >= _FAILURES_IN_A_TRY:
                break
        if failures:
            pause_s = min(_FIRST_PAUSE_S * 2 ** min(destination.failures, 10), _LONGEST_PAUSE_S)
            destination.rests_until = time.monotonic() + pause_s
        destination.failures = destination.failures + 1 if failures else 0

    def _tell(self, destination: _Destination, event: Event) -> None:
        if not (claim := receipts.claim(self._catalog, destination.url, event)):
            return
        with _holding(claim):
            with self._preparing:  # Neither a job's tapes nor Apprise's loading may be shared by threads.
                message = message_about(event, self._store_flag)
                is_wanted = message.kind != CANCELLED or (self._policy.tells_of_end and not claim.follows_cancel)
                service = destination.service if is_wanted else None
            if service:
                self.on_sending()
                service.send(*message)
                self.on_sent(message, service)
        # A receipt that is not stored would have the message sent again.
        for tries_left in reversed(range(_TRIES_AT_RECEIPT)):
            with contextlib.suppress(StoreUnavailable):
                return claim.close(SENT, message.kind)
            time.sleep(RENEW_EVERY_S * bool(tries_left))


@contextlib.contextmanager
def _holding(claim: Claim) -> Iterator[None]:
    """Keeps a claim from lapsing, and gives it up if the block fails."""
    is_over = threading.Event()

    def renew() -> None:
        while not is_over.wait(RENEW_EVERY_S):
            claim.renew()

    (renewing := threading.Thread(target=renew, name="renewing", daemon=True)).start()
    try:
        try:
            yield
        finally:
            is_over.set()
            renewing.join()
    except BaseException:
        with contextlib.suppress(StoreUnavailable):
            claim.close(UNSENT)
        raise
