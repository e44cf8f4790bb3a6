"""Moving one tape from the spool to the store.

The order of writes is what makes a kill at any point harmless:

1. The start record goes before all else, and the end record after all else.
   An exit record goes after all that the command itself wrote.
2. A stream's pieces go in order. A gap goes before any piece that lies past it, and a masked range before its piece.
3. A segment is deleted only when the store has it, and a piece only when a gap on record in the store,
   or a larger piece, covers it.
4. A small finished tape becomes a pack, which is durable before anything loose of it is deleted.

The store's listing is the only account of what was shipped. So after a failure, or in a new process,
shipping lists the tape and goes on from there.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

from jobtape._base.errors import StoreUnavailable
from jobtape._base.units import now_us
from jobtape._format import gaps, keys, packs, records
from jobtape._format.keys import Span
from jobtape._format.names import FILE_PREFIX
from jobtape._format.pieces import Frame, Piece, compress, count_lines, regroup
from jobtape._format.records import Extent, Gap, Heartbeat, Outcome, TapeEnd
from jobtape._spool.stream import SpooledStream
from jobtape._spool.tape import SpooledTape
from jobtape._store import recent
from jobtape._store.backends.connect import check_still_there, create_if_absent
from jobtape._store.backends.interface import Backend, Entry
from jobtape._store.piece import PieceGone, StoredPiece, choose_merge, piece_limit, seal

HEARTBEAT_S = 40.0

_HARMLESS_PREFIX_BYTES = 4


class Shipper:
    """Ships one tape, on the caller's thread. The caller must hold the tape's spool lock.

    `after_write` is called after each write to the store, so that a watchdog can see a long round make progress.
    `is_again` says that an earlier recorder had the tape.
    """

    def __init__(
        self,
        tape: SpooledTape,
        backend: Backend,
        after_write: Callable[[], None] = lambda: None,
        is_late: bool = False,
        is_again: bool = False,
    ) -> None:
        start = tape.config.start
        self.was_removed = self.has_shipped_exit = False
        self._tape = tape
        self._is_late, self._is_again = is_late, is_again
        self._backend = backend
        self._after_write = after_write
        self._prefix = keys.tape(start.job, start.task, start.id)
        self._piece_bytes = piece_limit(tape.config.limits.keep_bytes)
        self._knows_store = False
        self._was_announced = False
        self._is_complete = self._has_only_start = False
        self._pieces: dict[str, dict[Span, Entry]] = {}
        self._unmergeable: set[str] = set()
        self._lines: dict[str, int | None] = {}
        self._published = Heartbeat()
        self._published_revision = 0
        self._published_at = time.monotonic()
        self._shipped_us = self._awaited_us = 0

    def announce(self) -> None:
        """Stores the start record, and learns what the store already has of the tape. It is safe to repeat.

        A tape that is shipped late, or again, is dropped if its job has been removed since it began.
        """
        if self._knows_store:
            return
        config, start = self._tape.config, self._tape.config.start
        if not config.store_was_seen:
            create_if_absent(self._backend, config.location.url)
            self._tape.settle_store()
        else:
            check_still_there(self._backend, config.location.url, is_batch=start.launch is not None)
        listed = {entry.key.removeprefix(self._prefix): entry for entry in self._backend.walk(self._prefix)}
        self._is_complete = keys.END in listed
        if listed and self._tape.outcome is not None:  # An earlier try at packing it may have been cut short.
            self._backend.tidy(keys.lone_pack_stem(self._prefix), now_us())
        if keys.START not in listed and self._is_packed():
            self._is_complete = True
            self._backend.delete([entry.key for entry in listed.values()])
        elif keys.START in listed and self._is_complete:
            self._pack_from_store()
        elif keys.START not in listed:
            self.was_removed = (self._is_late or self._was_announced) and self._has_tombstone()
            if not self.was_removed:
                self._put(self._prefix + keys.START, [records.encode(start)])
        if not self.was_removed and not self._is_complete:
            if start.launch is None:  # A batch's driver writes one such key for all its tasks.
                recent.add(self._backend, start.user, recent.RecentEntry.of_tape(self._prefix, start.kind))
                self._after_write()
            self._resume(listed)
        self._has_only_start = listed.keys() <= {keys.START}
        self._knows_store = self._was_announced = True

    def ship(self, with_heartbeat: bool = False) -> bool:
        """Sends all that was recorded before the call, and returns whether the tape is now complete."""
        try:
            if self._has_lost_start():
                self.forget_store()
            self.announce()
            return self._ship_round(with_heartbeat)
        except BaseException:
            self.forget_store()
            raise

    def forget_store(self) -> None:
        """Makes the next round begin by asking what the store has, as it must after any failure."""
        self._knows_store = False

    def _has_lost_start(self) -> bool:
        """Tells whether a folder was deleted and made again between two rounds, so that no write of ours failed."""
        is_due = self._tape.outcome is not None or time.monotonic() >= self._published_at + HEARTBEAT_S
        is_shipping = self._knows_store and not (self._is_complete or self.was_removed or self.has_shipped_exit)
        if not is_due or not is_shipping or self._tape.config.location.is_remote:
            return False
        return self._backend.get(self._prefix + keys.START, 0, 0) is None

    def _ship_round(self, with_heartbeat: bool) -> bool:
        tape = self._tape
        outcome, exit_record, began_us, watched_us = tape.outcome, tape.exit, now_us(), tape.watched_us
        tape.apply_keep()
        is_exiting = exit_record is not None and not self.has_shipped_exit
        sizes = [
            (stream, stream.size if outcome else _size_to_ship(stream, is_exiting)) for stream in tape.streams.values()
        ]
        if self.has_shipped_exit:  # A daemon may hold the tape open for months, and its job may be removed meanwhile.
            if outcome is None and all(stream.shipped >= size for stream, size in sizes):
                return False
            self.was_removed = self.was_removed or self._has_tombstone()
        if self._is_complete or self.was_removed:
            for stream, size in sizes:
                self._advance(stream, size)
            self.has_shipped_exit = exit_record is not None
            return outcome is not None
        if outcome is not None and self._pack_from_spool(outcome, began_us):
            return True
        # If a kill is coming, the job's own output matters most, and the least backlog is surest to arrive.
        sizes.sort(key=lambda item: (item[0].name.startswith(FILE_PREFIX), item[1] - item[0].shipped))
        for stream, size in sizes:
            self._ship_stream(stream, size)
        self._shipped_us = began_us if watched_us is None else min(began_us, watched_us)
        if with_heartbeat:  # A reader waits to hear that shipping has passed a mark. Watched files may pass it later.
            self._awaited_us = began_us
        self._publish_status(force=outcome is None and self._published.shipped_us < self._awaited_us)
        for stream, _ in sizes:
            self._delete_dropped_pieces(stream)
            if outcome is None:
                self._merge_small_pieces(stream)
        if outcome is not None:
            self._put(self._prefix + keys.END, [records.encode(TapeEnd(outcome, tape.status(began_us)))])
            self._is_complete = True
            self._pack_from_store()
        elif exit_record and not self.has_shipped_exit:
            self._publish_status(force=True)
            self._put(self._prefix + keys.EXIT, [records.encode(exit_record)])
            self.has_shipped_exit = True
        return self._is_complete

    def _pack_from_spool(self, outcome: Outcome, began_us: int) -> bool:
        """Stores a short tape in one write, and returns whether it could. It cannot once a part has been shipped."""
        start, streams = self._tape.config.start, list(self._tape.streams.values())
        if start.launch or not self._has_only_start or any(stream.gaps or stream.shipped for stream in streams):
            return False
        was_silent = time.monotonic() >= self._published_at + HEARTBEAT_S  # It may have been removed as lost.
        if was_silent or sum(stream.size for stream in streams) > packs.MAX_TAPE_BYTES:
            return False
        objects = {keys.START: records.encode(start)}
        for stream in streams:
            sealed = list(seal(self._tape.masked_frames(stream, 0, stream.size), 0, self._piece_bytes))
            if sum(piece.span.size for piece in sealed) != stream.size:  # The spool is damaged.
                return False
            objects |= {keys.piece(stream.name, piece.span): b"".join(piece.parts()) for piece in sealed}
        objects[keys.END] = records.encode(TapeEnd(outcome, self._tape.status(began_us)))
        members = [packs.Member(self._prefix + name, data, now_us()) for name, data in objects.items()]
        self._put(*packs.write_alone(self._prefix, packs.summarize(self._prefix, start, outcome), members))
        self._is_complete = True
        with contextlib.suppress(StoreUnavailable):  # The tape is safe, and gc clears up.
            self._backend.delete([self._prefix + keys.START])
        return True

    def _pack_from_store(self) -> None:
        """Moves a complete tape into a pack if it is small. A batch's worker does that for many tapes at once."""
        stored_bytes = sum(entry.size for held in self._pieces.values() for entry in held.values())
        if not self._tape.config.start.launch and stored_bytes <= packs.MAX_TAPE_BYTES:
            from jobtape._store import packing

            with contextlib.suppress(StoreUnavailable, packing.SourceGone):
                packing.pack_loose(self._backend, self._prefix)
            self._after_write()

    def _is_packed(self) -> bool:
        """Tells whether an earlier owner finished the tape, and was killed before it had cleared the spool."""
        if self._tape.outcome is None and not self._is_again:
            return False
        from jobtape._store.listing import TapeLister

        return TapeLister(self._backend, False, lambda _: None).tape(self._prefix).pack is not None

    def _ship_stream(self, stream: SpooledStream, size: int) -> None:
        while (cursor := stream.shipped) < size:
            if gap := gaps.gap_at(stream.gaps, cursor):
                self._lines[stream.name] = None
                self._advance(stream, gap.end)
                continue
            end = min([size, *(gap.start for gap in stream.gaps if cursor < gap.start < gap.end)])
            lines = self._lines.get(stream.name, 0)
            for piece in seal(self._tape.masked_frames(stream, cursor, end), lines, self._piece_bytes):
                self._publish_status()
                self._put_piece(stream, piece)
                self._lines[stream.name] = piece.lines_after
                stream.stored = piece.span.end
                self._advance(stream, piece.span.end)
                self._delete_dropped_pieces(stream)
                del piece  # This frees its memory before the next is built.
            if stream.shipped == cursor:
                unreadable = Span(cursor, min(end, stream.next_segment_after(cursor)))
                for span in gaps.subtract(unreadable, stream.gaps):
                    self._tape.declare(stream, Gap(span.start, span.end, gaps.SPOOL_DAMAGED))

    def _merge_small_pieces(self, stream: SpooledStream) -> None:
        held = self._pieces.get(stream.name, {})
        sound = {span: entry.size for span, entry in held.items() if entry.key not in self._unmergeable}
        if spans := choose_merge(sound, self._piece_bytes, stream.shipped):
            merged = None
            with contextlib.suppress(PieceGone):
                for frame in regroup(self._frames_of(held, spans)):
                    merged = merged or Piece(frame.start, frame.lines_before)
                    merged.add(compress(frame))
            if merged and merged.span == (spans[0].start, spans[-1].end):
                self._put_piece(stream, merged)
                self._delete(stream, spans)

    def _frames_of(self, held: dict[Span, Entry], spans: list[Span]) -> Iterator[Frame]:
        """Yields the pieces' frames. It stops at a damaged or missing piece, which is then never merged."""
        for span in spans:
            self._unmergeable.add(held[span].key)
            for found in StoredPiece(self._backend, held[span], span).frames():
                if isinstance(found, Gap):
                    return
                yield found
            self._unmergeable.remove(held[span].key)

    def _put_piece(self, stream: SpooledStream, piece: Piece) -> None:
        key, parts = self._prefix + keys.piece(stream.name, piece.span), piece.parts()
        self._put(key, parts)
        self._pieces.setdefault(stream.name, {})[piece.span] = Entry(key, sum(map(len, parts)), now_us())

    def _advance(self, stream: SpooledStream, cursor: int) -> None:
        stream.shipped = cursor
        stream.evict(())

    def _publish_status(self, force: bool = False) -> None:
        revision = self._tape.revision
        if force or revision != self._published_revision or time.monotonic() >= self._published_at + HEARTBEAT_S:
            status = self._tape.status(self._shipped_us)
            self._put(self._prefix + keys.STATUS, [records.encode(status)])
            self._published, self._published_revision, self._published_at = status, revision, time.monotonic()

    def _delete_dropped_pieces(self, stream: SpooledStream) -> None:
        extent = self._published.streams.get(stream.name)
        if extent and extent.gaps:
            held = self._pieces.get(stream.name, {})
            self._delete(stream, [span for span in held if not gaps.subtract(span, extent.gaps)])

    def _delete(self, stream: SpooledStream, spans: list[Span]) -> None:
        if spans:
            self._backend.delete([self._pieces[stream.name].pop(span).key for span in spans])
            self._after_write()

    def _resume(self, listed: dict[str, Entry]) -> None:
        self._unmergeable.clear()
        if listed:
            self._backend.tidy(self._prefix, now_us())
        if listed or self._published.time_us:
            self._published_revision = -1
        if keys.STATUS in listed:
            self._tape.adopt(records.decode(self._backend.get(listed[keys.STATUS].key), Heartbeat) or Heartbeat())
        found = [(parsed, entry) for name, entry in listed.items() if (parsed := keys.parse_piece(name))]
        for stream in self._tape.streams.values():
            held = {span: entry for (folder, span), entry in found if folder == keys.stream_key(stream.name)}
            self._pieces[stream.name] = held
            self._delete(stream, _covered_spans(list(held)))
            if held and (last := max(held)).end > stream.shipped:
                self._lines[stream.name] = self._lines_after(StoredPiece(self._backend, held[last], last))
                stream.adopt(Extent(last.end))
                self._advance(stream, last.end)

    def _lines_after(self, piece: StoredPiece) -> int | None:
        with contextlib.suppress(PieceGone):
            frame = piece.frame_at(piece.span.end - 1)
            if isinstance(frame, Frame) and frame.lines_before is not None:
                return frame.lines_before + count_lines(frame.data)
        return None

    def _has_tombstone(self) -> bool:
        from jobtape._store.tombstones import removed_among

        return bool(removed_among(self._backend, keys.job_key_in(self._prefix), [self._prefix]))

    def _put(self, key: str, parts: list[bytes]) -> None:
        self._has_only_start = False
        self._backend.put(key, parts)
        self._after_write()


def _size_to_ship(stream: SpooledStream, is_exiting: bool) -> int:
    """Returns how far to ship a stream.

    Bytes that may begin a secret are held back. But when the command exits, its last few must not wait for its
    children.
    """
    size, decided = stream.size, stream.decided_size()
    return size if is_exiting and 0 < size - decided <= _HARMLESS_PREFIX_BYTES else decided


def _covered_spans(spans: list[Span]) -> list[Span]:
    """Returns the spans that a larger one covers. A retried put or an interrupted merge leaves such pieces."""
    inside, reach = [], 0
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.end <= reach:
            inside.append(span)
        reach = max(reach, span.end)
    return inside
