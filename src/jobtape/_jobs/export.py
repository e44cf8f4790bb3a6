"""Writes a job's tapes to one zip file, which is a store in itself and can be read without jobtape."""

import itertools
import os
import zipfile
from collections.abc import Iterator

from msgspec.structs import replace

from jobtape._base.text import printable
from jobtape._base.units import now_us
from jobtape._format import gaps, keys, pieces, records
from jobtape._format.batches import DriverRecord
from jobtape._format.keys import Span
from jobtape._format.names import time_of_id
from jobtape._format.packs import add_member
from jobtape._format.pieces import Frame
from jobtape._format.records import FORMAT_VERSION, Format, Gap, TapeEnd
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._store.backends.folder import new_private_file
from jobtape._store.piece import piece_limit, seal
from jobtape._store.recent import RecentEntry, key_of_entry
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape

_README = """\
Job output recorded by jobtape. Open REPORT.html in a browser to see what failed, where and why.
With jobtape, there is no need to unzip it:

    jobtape why THIS.zip
    jobtape ls THIS.zip
    jobtape logs last --store THIS.zip

Without it, the commands below print the output. In each attempt's folder, start.json says what
ran and where, and end.json says how it ended. Times there are microseconds since 1970.
"""

_Member = tuple[str, bytes, int]


def export(catalog: Catalog, job: StoredJob, page: bytes, path: str) -> None:
    """Writes a job to a zip file, after its report. It appears whole or not at all, and only its owner can read it."""
    with new_private_file(path, os.replace) as file, zipfile.ZipFile(file, "w") as archive:
        add_member(archive, "REPORT.html", page, now_us())
        for member in _members(catalog, job):
            add_member(archive, *member)


def _members(catalog: Catalog, job: StoredJob) -> Iterator[_Member]:
    yield keys.FORMAT, records.encode(Format(FORMAT_VERSION)), now_us()
    stored = list(catalog.backend.walk(keys.job(job.key))) if catalog.check() else []
    if not stored and job.verdicts:  # Only its scheduler knows the job.
        yield *job.verdicts.as_page(), now_us()
    for entry in stored:
        if keys.is_exported_with_job(entry.key) and (data := catalog.backend.get(entry.key)) is not None:
            is_driver = entry.key.startswith(keys.drivers(job.key))
            yield entry.key, _as_finished(data) if is_driver else data, entry.modified_us
    origin = job.origin
    newest = RecentEntry.of_job(job.key, "map" if job.ledger else origin.kind, time_of_id(origin.id))
    yield key_of_entry(origin.user, newest), b"", origin.time_us
    readme = [_README]
    for tape in job.all_tapes:
        yield from _records(tape)
        damage: dict[str, list[Gap]] = {stream: [] for stream in tape.stream_names()}
        for stream, found in damage.items():
            yield from _pieces(StreamReader(tape, stream), found)
        readme.append(_describe(tape, damage))
    yield "README.txt", "".join(readme).encode(), now_us()


def _as_finished(data: bytes) -> bytes:
    """Marks a driver's record as finished, since nothing more will happen in an export."""
    driver = records.decode(data, DriverRecord)
    return records.encode(replace(driver, has_left=True, is_finished=True)) if driver else data


def _records(tape: StoredTape) -> Iterator[_Member]:
    """Yields a tape's records unchanged, unknown ones too. An unfinished tape gets what is known of it so far."""
    known: dict[str, records.Record] = {}
    if not tape.is_complete:
        outcome, status = tape.outcome, tape.status
        if tape.exit:  # Its status may be older than its pieces.
            status = replace(status, streams={name: tape.extent(name) for name in tape.stream_names()})
        known = {keys.END: TapeEnd(outcome, status)} if outcome else {keys.STATUS: status}
    streams = {keys.stream_key(stream) for stream in tape.stream_names()}
    for name, entry in tape.listing.objects.items():
        is_piece = (piece := keys.parse_piece(name)) and piece[0] in streams
        if not is_piece and name not in known and (data := tape.fetch(name)) is not None:
            yield entry.key, data, entry.modified_us
    for name, record in known.items():
        yield tape.prefix + name, records.encode(record), now_us()


def _pieces(reader: StreamReader, gaps_met: list[Gap]) -> Iterator[_Member]:
    """Yields pieces that never overlap and hold nothing that was dropped, so that `zstdcat *.zst` prints the stream.

    Most are copied. The rest, and what is still in this host's spool, are compressed afresh.
    """
    tape, cursor, extent = reader.tape, 0, reader.tape.extent(reader.name)
    whole = {
        span.start: span for span in sorted(tape.pieces(reader.name)) if gaps.subtract(span, extent.gaps) == [span]
    }
    while cursor < extent.size:
        span = whole.get(cursor)
        if span and (data := tape.fetch(keys.piece(reader.name, span))) is not None and _is_sound(data, span):
            yield tape.prefix + keys.piece(reader.name, span), data, tape.modified_us
        else:
            span = Span(cursor, min((start for start in whole if start > cursor), default=extent.size))
            yield from _sealed_afresh(reader, span, gaps_met)
        cursor = span.end


def _is_sound(piece: bytes, span: Span) -> bool:
    """Tells whether a piece is undamaged. `zstdcat` gives up at the first damage, so no other is copied."""
    places = list(pieces.scan(piece, span))
    frames = (pieces.decompress(piece[place.offset : place.offset + place.length], place.span) for place in places)
    is_whole = sum(place.span.size for place in places) == span.size and all(frames)
    return is_whole and (len(places) == 1 or pieces.read_table(piece[-pieces.MAX_TABLE_BYTES :], span) == places)


def _sealed_afresh(reader: StreamReader, span: Span, gaps_met: list[Gap]) -> Iterator[_Member]:
    for kind, run in itertools.groupby(reader.frames(*span), key=type):
        if kind is Gap:
            gaps_met += (found for found in run if isinstance(found, Gap))
            continue
        frames = (found for found in run if isinstance(found, Frame))
        if first := next(frames, None):
            lines_before = first.lines_before if first.start else 0
            for piece in seal(itertools.chain([first], frames), lines_before, piece_limit(None)):
                yield reader.tape.prefix + keys.piece(reader.name, piece.span), b"".join(piece.parts()), now_us()


def _describe(tape: StoredTape, gaps_met: dict[str, list[Gap]]) -> str:
    outcome = tape.outcome
    state = outcome.state if outcome else "unfinished, so its end may be missing"
    how = f", signal {outcome.signal}" if outcome and outcome.signal else ""
    how += f", exit code {outcome.exit_code}" if outcome and outcome.exit_code is not None else ""
    lines = ["", f"{tape.ref} on {tape.start.host}: {state}{how}"]
    for stream in tape.stream_names():
        reader = StreamReader(tape, stream)
        lines.append(f"  {stream}: {reader.size} bytes")
        lines += [f"    zstdcat {tape.prefix}{keys.stream_key(stream)}/*.zst"] * bool(reader.size)
        lines += [f"    {gaps.explain(gap)}" for gap in dict.fromkeys([*reader.known_gaps(), *gaps_met[stream]])]
    return "".join(printable(line) + "\n" for line in lines)
