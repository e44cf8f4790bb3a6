"""A tape as a reader sees it: its records, its state, and where its bytes lie.

Bytes and records only ever move from the spool to the store. So a reader on the recording host looks
in the spool first and lists the store second, and nothing can slip between the two.
"""

import copy
import functools
import os
from collections.abc import Callable
from signal import SIGTERM
from typing import NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from jobtape._base.errors import NotFound, did_you_mean
from jobtape._base.units import SECOND_US, now_us
from jobtape._format import gaps, keys, records, states
from jobtape._format.keys import Span
from jobtape._format.names import STDERR, STDOUT, time_of_id
from jobtape._format.records import (
    FAILED,
    RUNNING,
    SUCCEEDED,
    CommandExit,
    Extent,
    Gap,
    Heartbeat,
    Outcome,
    Start,
    TapeEnd,
)
from jobtape._format.states import LISTING_LAG_US, LOST_AFTER_SILENCE_US, AttemptFacts, AttemptOrder, SchedulerEnd
from jobtape._schedulers import scheduler_named
from jobtape._schedulers.placement import is_this_host
from jobtape._secrets import detection
from jobtape._secrets.masking import Masker
from jobtape._spool.folder import RecordingConfig, TapeFolder
from jobtape._spool.stream import SpooledStream
from jobtape._store.backends.interface import Backend, Entry
from jobtape._store.listing import Listing
from jobtape._system import host

T = TypeVar("T")

_RECORDING_LAG_US = SECOND_US // 2


class SchedulerRecords(Protocol):
    """What a scheduler has said of the launches or the jobs that tapes ran in."""

    def scheduler_end_of(self, start: Start) -> SchedulerEnd | None: ...

    def is_suspended(self, start: Start) -> bool: ...

    def output_of(self, start: Start) -> bytes:
        """Returns what the scheduler, and whatever came before the recorder, printed."""


class _SpoolSnapshot(NamedTuple):
    """What the recording host can see of a tape. `is_alive` is None if that proves nothing."""

    is_alive: bool | None = None
    end: TapeEnd | None = None
    status: Heartbeat | None = None
    watched_us: int | None = None
    exit: CommandExit | None = None


class _Objects(NamedTuple):
    by_key: dict[str, bytes]

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        return self.by_key[key][start:end] if key in self.by_key else None


class StoredTape:
    """A snapshot of a tape, which holds until `refresh`. Its records are fetched when they are first needed."""

    def __init__(
        self,
        prefix: str,
        listing: Listing,
        list_again: Callable[[], Listing],
        store_time_us: Callable[[], int],
        start: Start | None = None,
    ) -> None:
        self.prefix = prefix
        self.listing = listing
        if start:
            self.start = start
        self.number, self.was_requeued = AttemptOrder()
        self.masked_in_spool: set[str] = set()  # The streams in which a reader has masked what is not shipped yet.
        self.scheduler_records: SchedulerRecords | None = None
        self._suffix = ""
        self._list_again = list_again
        self._store_time_us = store_time_us
        self._sight: _SpoolSnapshot | None = None
        self._fetched: dict[str, object] = {}
        self._pieces: dict[str, dict[Span, Entry]] | None = None

    @classmethod
    def unshipped(cls, backend: Backend, start: Start, list_again: Callable[[], Listing] | None = None) -> "StoredTape":
        """Returns a tape that is read from this host's spool. Without `list_again`, it never asks the store."""
        nothing = Listing(backend, {})
        return cls(keys.tape(start.job, start.task, start.id), nothing, list_again or (lambda: nothing), now_us, start)

    @classmethod
    def in_memory(cls, prefix: str, objects: dict[str, bytes], time_us: int) -> "StoredTape":
        """Returns a finished tape that no store has. `objects` are named by their keys within the tape."""
        entries = {name: Entry(prefix + name, len(data), time_us) for name, data in objects.items()}
        listing = Listing(_Objects({prefix + name: data for name, data in objects.items()}), entries, None, True)
        return cls(prefix, listing, lambda: listing, now_us)

    def join_task(self, position: AttemptOrder, scheduler_records: SchedulerRecords | None, suffix: str = "") -> None:
        """Gives the tape what only the rest of its job can tell. Its position may change as other attempts appear."""
        self.number, self.was_requeued = position
        self.scheduler_records, self._suffix = scheduler_records, suffix

    @functools.cached_property
    def start(self) -> Start:
        """The start record. If it is damaged, keys stand in for the names, so that the output can still be read."""
        _, job, _, task, attempt_id, _ = self.prefix.split("/")
        found = self._record(keys.START, Start)
        return found or Start(attempt_id, job, task, "run", "", "", time_of_id(attempt_id), [], "", [STDOUT, STDERR])

    @property
    def task_name(self) -> str:
        """The name that it was recorded under, with its index or rank added if others ran under that name too."""
        return self.start.task + self._suffix

    @property
    def ref(self) -> str:
        return f"{self.start.job}/{self.task_name}@{self.number}"

    @property
    def is_complete(self) -> bool:
        self._look()
        return self._record(keys.END, TapeEnd) is not None

    @property
    def outcome(self) -> Outcome | None:
        sight = self._look()
        end = self._record(keys.END, TapeEnd) or (None if sight.is_alive else sight.end) or self.exit
        return end.outcome if end else None

    @property
    def exit(self) -> CommandExit | None:
        """The command's exit, if it has ended but processes that it started keep the tape open."""
        sight = self._look()
        if self._record(keys.END, TapeEnd) or (sight.end and not sight.is_alive):
            return None
        return self._record(keys.EXIT, CommandExit) or (None if sight.is_alive else sight.exit)

    @property
    def facts(self) -> AttemptFacts:
        """What the tape's state follows from. A question that costs a request is asked only if its answer matters."""
        launch = self.start.launch
        if outcome := self.outcome:
            was_cancelled = not launch and self._was_cancelled(outcome)
            return AttemptFacts(launch, outcome.state, outcome.reason, was_cancelled)
        if keys.END in self.listing.objects or self.listing.is_final:
            return AttemptFacts(launch, is_alive=False)  # Its end record is damaged, or it was exported without one.
        if (is_alive := self._look().is_alive) is not None:
            return AttemptFacts(launch, is_alive=is_alive)
        facts = AttemptFacts(launch, was_requeued=self.was_requeued, scheduler_end=self.scheduler_end, now_us=now_us())
        silent_us = facts.now_us - self.modified_us
        if silent_us >= LOST_AFTER_SILENCE_US and not states.is_over(facts):
            silent_us = self._store_time_us() - self.modified_us  # Our own clock may be ahead.
        return replace(facts, silent_us=silent_us, is_suspended=self.is_suspended)

    @property
    def state(self) -> str:
        return states.attempt_state(self.facts)

    @property
    def scheduler_end(self) -> SchedulerEnd | None:
        """What the scheduler said when the launch or the job that it ran in ended for good."""
        return self.scheduler_records.scheduler_end_of(self.start) if self.scheduler_records else None

    @property
    def is_suspended(self) -> bool:
        return self.scheduler_records is not None and self.scheduler_records.is_suspended(self.start)

    @property
    def status(self) -> Heartbeat:
        sight = self._look()
        if end := self._record(keys.END, TapeEnd) or sight.end:
            return end.status
        shipped = self._record(keys.STATUS, Heartbeat) or Heartbeat()
        return sight.status if sight.status and sight.status.time_us > shipped.time_us else shipped

    @property
    def spool(self) -> TapeFolder | None:
        """The tape's folder, if this is the host that has it and the store may lack something."""
        start = self.start
        is_open = keys.END not in self.listing.objects and not self.listing.is_final
        is_its_own = is_open and start.spool and os.path.basename(start.spool) == start.id
        return TapeFolder(start.spool) if start.spool and is_its_own and is_this_host(start.host) else None

    @property
    def may_lag(self) -> bool:
        """Whether a shared file system may still be hiding some of what another host wrote."""
        return (
            not self.listing.is_final
            and not is_this_host(self.start.host)
            and now_us() - self.modified_us < LISTING_LAG_US
        )

    @property
    def modified_us(self) -> int:
        return max((entry.modified_us for entry in self.listing.objects.values()), default=0)

    def is_readable_up_to(self, time_us: int) -> bool:
        """Tells whether all that was recorded before a time is within this reader's reach."""
        if self.state != RUNNING or self.status.shipped_us > time_us:
            return True
        is_beside_recorder = (spool := self.spool) is not None and spool.is_whole()
        return is_beside_recorder and self.has_watched_up_to(time_us) and now_us() > time_us + _RECORDING_LAG_US

    def has_watched_up_to(self, time_us: int) -> bool:
        """Returns False if a watcher on this host has yet to record what its files held at a time."""
        return (watched_us := self._look().watched_us) is None or watched_us > time_us

    def stream_names(self) -> list[str]:
        return list(dict.fromkeys([*self.start.streams, *self.status.streams]))

    def check_stream(self, name: str) -> None:
        if name == STDERR and self.start.is_merged:
            raise NotFound(f"{self.ref} has its stderr in stdout, as one stream; --no-merge records them apart")
        if name not in (STDOUT, STDERR) and name not in (names := self.stream_names()):
            raise NotFound(f"{self.ref} has no stream {name!r}{did_you_mean(name, names) or _listed(names)}")

    def extent(self, stream: str) -> Extent:
        """Returns how much of a stream is known to have been written, and its declared gaps."""
        declared = self.status.streams.get(stream, Extent())
        if self.is_complete:
            return declared
        ends = [self.shipped_size(stream), *(gap.end for gap in declared.gaps)]
        if self._look().end:
            ends.append(declared.size)
        if spooled := self.spooled(stream):
            ends.append(self.readable_size(spooled))
        size, record = max(ends), self.exit
        may_go_on = [Gap(size, size, gaps.LEFT_BEHIND)] if record and stream in record.open_streams else []
        return Extent(size, (*declared.gaps, *may_go_on), declared.masked)

    def spooled(self, stream: str) -> SpooledStream | None:
        """Returns the stream as it is in the spool now, if this is the host that has it."""
        return SpooledStream(stream, spool, self._masker) if (spool := self.spool) else None

    def readable_size(self, spooled: SpooledStream) -> int:
        sight = self._look()
        return spooled.size if sight.end or sight.is_alive is False else spooled.decided_size()

    def masked_streams(self) -> list[str]:
        """Returns the streams that are known to have had secrets overwritten."""
        shipped = {name for name, extent in self.status.streams.items() if extent.masked}
        return [name for name in self.stream_names() if name in shipped | self.masked_in_spool]

    def shipped_size(self, stream: str) -> int:
        return max((span.end for span in self.pieces(stream)), default=0)

    def pieces(self, stream: str) -> dict[Span, Entry]:
        if self._pieces is None:
            self._pieces = {}
            for name, entry in self.listing.objects.items():
                if parsed := keys.parse_piece(name):
                    self._pieces.setdefault(parsed[0], {})[parsed[1]] = entry
        return self._pieces.get(keys.stream_key(stream), {})

    def fetch(self, name: str) -> bytes | None:
        """Returns one of the tape's objects, even if the tape has been packed since it was listed."""
        while (data := self.listing.backend.get(self.prefix + name)) is None:
            pack = self.listing.pack
            self._relist()
            if self.listing.pack == pack:
                return self.listing.backend.get(self.prefix + name)
        return data

    def check_present(self) -> None:
        """Raises NotFound if the tape has been removed since it was listed. Reading a pack in memory would not."""
        pack, store = self.listing.pack, self.listing.store
        if pack and store and store.get(pack.key, 0, 0) is None:
            self._relist()

    def copy(self) -> "StoredTape":
        """Returns a snapshot that can be refreshed apart from this one, as by another thread."""
        twin = copy.copy(self)
        twin._fetched, twin.masked_in_spool = dict(self._fetched), set()
        return twin

    def refresh(self) -> None:
        """Looks at the spool and the store again. If that raises, the snapshot is as it was."""
        sight = self._look_in_spool()
        self._relist()
        self._sight = sight

    def refresh_status(self) -> None:
        """Takes the spool's latest status, which costs the store nothing. The state stays as it was."""
        if self._sight and (spool := self.spool):
            watched_us = spool.read_watched_us()
            if status := spool.read(Heartbeat):
                self._sight = self._sight._replace(status=status, watched_us=watched_us)

    @functools.cached_property
    def _masker(self) -> Masker | None:
        config = self.spool.read(RecordingConfig) if self.spool else None
        return config.masker if config else detection.own_masker()

    def _relist(self) -> None:
        listing = self._list_again()
        if keys.START in self.listing.objects and keys.START not in listing.objects:
            raise NotFound(f"{self.ref if 'start' in vars(self) else self.prefix} has been removed")
        if listing.objects.get(keys.STATUS) != self.listing.objects.get(keys.STATUS):
            self._fetched.pop(keys.STATUS, None)
        self.listing, self._pieces = listing, None

    def _look(self) -> _SpoolSnapshot:
        if self._sight is None and self.spool:
            self.refresh()
        return self._sight or _SpoolSnapshot()

    def _look_in_spool(self) -> _SpoolSnapshot:
        if (spool := self.spool) is None:
            return _SpoolSnapshot()
        supervisor_lives = host.is_alive(self.start.supervisor) if self.start.supervisor else None
        watched_us = spool.read_watched_us()  # Before the status, which then names every file found by that time.
        is_locked, end, status = spool.is_locked(), spool.read(TapeEnd), spool.read(Heartbeat)
        if is_locked or (supervisor_lives and not end):
            return _SpoolSnapshot(True, end, status, watched_us)
        # A folder that we cannot see may be another user's, or in another container's /var/tmp.
        is_dead = spool.is_whole() or (supervisor_lives is False and not spool.is_hidden())
        return _SpoolSnapshot(False if is_dead else None, end, status, exit=spool.read(CommandExit))

    @property
    def was_told_to_end(self) -> bool:
        """Whether it was sent a signal. A scheduler's SIGTERM may end the command before the recorder gets its own."""
        fatal = self.outcome and states.fatal_signal(self.outcome.exit_code, self.outcome.signal)
        return bool(self.status.vitals.signals) or fatal is SIGTERM

    def _was_cancelled(self, outcome: Outcome) -> bool:
        # A command may catch its scheduler's own signal for a cancel and exit 0, with its work undone.
        if not (placement := self.start.placement):
            return False
        cancel_signal = scheduler_named(placement.scheduler).cancel_signal
        if outcome.state != FAILED and not (outcome.state == SUCCEEDED and cancel_signal):
            return False
        signals = {one.signal for one in self.status.vitals.signals}
        return bool(signals or outcome.signal) and states.was_cancelled(
            outcome, signals, self.scheduler_end, cancel_signal
        )

    def _record(self, name: str, kind: type[T]) -> T | None:
        if name not in self._fetched and name in self.listing.objects:
            self._fetched[name] = records.decode(self.fetch(name), kind)
        found = self._fetched.get(name)
        return found if isinstance(found, kind) else None


def _listed(names: list[str]) -> str:
    return f"; it has {', '.join(names)}" if names else ""
