"""Tapes that are made whole in memory, and go straight into packs."""

from collections.abc import Iterable, Iterator, Mapping

from jobtape._format import gaps, keys, packs, pieces, records
from jobtape._format.pieces import Frame, Piece
from jobtape._format.records import End, Extent, Outcome, Start, Status, Vitals
from jobtape._secrets.masking import Masker, overwrite
from jobtape._store.packing import InMemoryTape, tape_of_objects

_NO_VITALS = Vitals()


def make_short_tape(
    start: Start, outcome: Outcome, output: Mapping[str, Frame], masker: Masker | None, vitals: Vitals = _NO_VITALS
) -> InMemoryTape:
    """Builds a whole tape, with secrets masked. `output` has the raw bytes of each stream that is not empty."""
    prefix, time_us = keys.tape(start.job, start.task, start.id), outcome.time_us
    members = [packs.Member(prefix + keys.START, records.encode(start), time_us)]
    extents = {}
    for stream, frame in output.items():
        masked = list(masker.find(frame.data)) if masker else []
        extents[stream] = Extent(frame.end, (), gaps.add_masked((), masked))
        piece = Piece(0, 0)
        piece.add(pieces.compress(frame._replace(data=overwrite(frame.data, masked)) if masked else frame))
        members.append(packs.Member(prefix + keys.piece(stream, piece.span), b"".join(piece.parts()), time_us))
    end = End(outcome, Status(time_us, time_us, extents, None, vitals))
    members.append(packs.Member(prefix + keys.END, records.encode(end), time_us))
    return InMemoryTape(packs.summarize(prefix, start, outcome), members)


def tapes_in_journal(objects: Iterable[tuple[str, bytes | None]], died_us: int) -> Iterator[InMemoryTape]:
    """Yields the tapes in a dead worker's journal. An object whose data is None cancels its whole tape."""
    tapes: dict[str, dict[str, bytes]] = {}
    for key, data in objects:
        if (split := keys.split_tape(key)) and data is None:
            tapes.pop(split[0], None)
        elif split and data is not None:
            tapes.setdefault(split[0], {})[split[1]] = data
    for prefix, found in tapes.items():
        yield tape_of_objects(
            prefix, {keys.END: records.encode(End(records.abandoned(died_us), Status()))} | found, died_us
        )
