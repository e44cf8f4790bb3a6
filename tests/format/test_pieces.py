import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import needs
from tapes import Taping

import jobtape
from jobtape._format import gaps, pieces
from jobtape._format.keys import Span
from jobtape._format.records import Gap

MIB = 1 << 20


def build(datas, start=0):
    piece, frames = pieces.Piece(start, 0), []
    for data in datas:
        frames.append(pieces.Frame(piece.span.end, data, [(piece.span.end, 7)], piece.lines_after))
        piece.add(pieces.compress(frames[-1]))
    return b"".join(piece.parts()), piece.span, frames


def unpack_all(stored, places):
    return [pieces.decompress(stored[place.offset : place.offset + place.length], place.span) for place in places]


@given(st.lists(st.binary(min_size=1), min_size=2, max_size=5), st.integers(0, 1 << 50))
def test_the_table_and_a_scan_find_the_same_frames(datas, start):
    stored, span, frames = build(datas, start)
    places = pieces.read_table(stored[-pieces.MAX_TABLE_BYTES :], span)
    assert places == list(pieces.scan(stored, span))
    assert unpack_all(stored, places) == frames


def test_damage_to_any_one_byte_costs_one_frame_at_most_and_invents_nothing():
    stored, span, frames = build([b"first\n" * 9, b"second\n" * 9, b"third\n" * 9])
    for offset in range(len(stored)):
        for damaged in (stored[:offset] + bytes([stored[offset] ^ 0x10]), stored[:offset]):
            damaged += stored[offset + 1 :]
            found = list(filter(None, unpack_all(damaged, pieces.scan(damaged, span))))
            assert len(found) >= 2 and all(frame in frames for frame in found)


def test_a_job_that_prints_a_piece_does_not_confuse_the_scan():
    inner, _, _ = build([random.Random(1).randbytes(500)] * 2, start=10)
    stored, span, frames = build([inner, inner])
    assert unpack_all(stored, pieces.scan(stored, span)) == frames


@needs("zstdcat")
def test_zstdcat_prints_a_piece():
    stored, _, _ = build([b"one\n", b"two\n"])
    assert subprocess.run(["zstdcat"], input=stored, capture_output=True, check=True).stdout == b"one\ntwo\n"


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda piece: piece[: MIB + 5000] + b"x" * 10 + piece[MIB + 5010 :], (MIB, 2 * MIB)),
        (lambda piece: piece[: MIB + 5000] + piece[MIB + 6000 :], (MIB, 2 * MIB)),
        (lambda piece: piece[: 2 * MIB + 5000], (2 * MIB, 3 * MIB)),
        (lambda piece: piece[100:], (0, MIB)),
        (lambda piece: b"", (0, 3 * MIB)),
        (lambda piece: None, (0, 3 * MIB)),
    ],
    ids=["overwritten", "bytes missing", "cut", "beheaded", "emptied", "deleted"],
)
def test_no_silent_loss_damage_costs_only_the_frames_hit_and_is_told_as_a_gap(jt, damage, lost):
    data = random.Random(0).randbytes(3 * MIB)
    Taping().write(data).finish()
    (piece,) = jt.store.rglob("*.zst")
    if (damaged := damage(piece.read_bytes())) is None:
        piece.unlink()
    else:
        piece.write_bytes(damaged)
    result = jt("logs", "j")
    assert result.stdout == data[: lost[0]] + data[lost[1] :]
    assert f"(bytes {lost[0]} to {lost[1]}): damaged" in result.stderr.decode()
    assert [gap for chunk in jobtape.Store().tape("j").follow() for gap in chunk.gaps] == [Gap(*lost, "damaged")]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 10), st.sampled_from("ab"))))
def test_gaps_laid_over_one_another_match_a_byte_by_byte_model(laid):
    declared, model = (), {}
    for start, size, reason in laid:
        declared = gaps.add_gap(declared, Gap(start, start + size, reason))
        model |= dict.fromkeys(range(start, start + size), reason)
    assert [(at, gap.reason) for gap in declared for at in range(gap.start, gap.end)] == sorted(model.items())
    held = [at for span in gaps.subtract(Span(0, 50), declared) for at in range(*span)]
    assert held == [at for at in range(50) if at not in model]
