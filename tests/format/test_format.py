"""A second reader, written from docs/format.md alone, must read what jobtape writes."""

import itertools
import json
import re
import struct
import sys
import zipfile
import zlib

import msgspec
import pytest
from stores import unpack
from support import numbered_lines, sh
from tapes import record

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def key(name):
    digest = 0xCBF29CE484222325
    for byte in name.encode():
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    slug = re.sub("[^A-Za-z0-9]", "-", name[:32]).lower().strip("-")
    return f"{slug}-{digest:016x}" if slug else f"{digest:016x}"


def blocks(piece):
    """Each block's start, line number, stamps and bytes."""
    offset, rows = 0, b""
    while piece[offset : offset + 4] == b"\x5a\x2a\x4d\x18":
        (length,) = struct.unpack_from("<I", piece, offset + 4)
        header, (checksum,) = (
            piece[offset + 8 : offset + 4 + length],
            struct.unpack_from("<I", piece, offset + 4 + length),
        )
        assert zlib.crc32(header) == checksum
        start, size, body_size, lines_before, steps, *_ = msgspec.msgpack.decode(header)
        data = zstd.decompress(piece[offset + 8 + length :][:body_size])
        assert len(data) == size <= 1 << 20
        cursors = [start + step for step in itertools.accumulate(steps[::2])]
        yield start, lines_before, list(zip(cursors, itertools.accumulate(steps[1::2]), strict=True)), data
        offset += 8 + length + body_size
        rows += struct.pack("<II", size, 8 + length + body_size)
    table = (
        b"\x5b\x2a\x4d\x18"
        + struct.pack("<I", len(rows) + 8)
        + rows
        + struct.pack("<II", zlib.crc32(rows), len(rows) // 8)
    )
    assert piece[offset:] == (table if len(rows) > 8 else b"")


@pytest.mark.slow
def test_a_reader_written_from_the_specification_reads_a_tape(jt):
    job, task = "Ünï code: Job", "align/7"
    jt("run", "-q", "--job", job, "--task", task, "--keep", "20M", "--", *sh("seq 3000000; exit 3"), status=3)
    written = numbered_lines(3_000_000)
    assert json.loads((jt.store / "jobtape.json").read_text()) == {"format": 2}
    (tape,) = (jt.store / "jobs" / key(job) / "tasks" / key(task)).iterdir()
    start, end = (json.loads((tape / name).read_text()) for name in ("start.json", "end.json"))
    assert (start["id"], start["job"], start["task"], int(start["id"][:14], 16)) == (
        tape.name,
        job,
        task,
        start["time_us"],
    )
    assert (end["outcome"]["state"], end["outcome"]["exit_code"]) == ("failed", 3)
    age = f"{16**14 - 1 - start['time_us']:014x}"
    assert (jt.store / "recent" / key(start["user"]) / f"{age}.run.{key(job)}.{key(task)}.{start['id'][-8:]}").exists()

    extent = end["status"]["streams"]["stdout"]
    held = bytearray(extent["size"])
    for piece in (tape / "stdout").iterdir():
        assert re.fullmatch(r"\d{16}-\d{16}\.zst", piece.name)
        for cursor, lines_before, stamps, data in blocks(piece.read_bytes()):
            held[cursor : cursor + len(data)] = data
            assert lines_before in (None, written.count(b"\n", 0, cursor))
            assert (
                stamps[0][0] == cursor and start["time_us"] < stamps[0][1] <= stamps[-1][1] < end["status"]["time_us"]
            )
    (gap,) = extent["gaps"]
    assert held[: gap["start"]] + held[gap["end"] :] == written[: 10 << 20] + written[-10 << 20 :]


def test_it_reads_a_short_tapes_pack_and_a_page_of_the_index(jt):
    record("j", "t", b"short\n", "failed")
    jt("gc")
    (pack,) = (jt.store / "jobs" / key("j")).iterdir()
    assert re.fullmatch(rf"{key('t')}_{key('t')}_[0-9a-f]+_{pack.stat().st_size}\.zip", pack.name)
    with zipfile.ZipFile(pack) as archive:
        ((task_key, attempt_id, state, *_),) = json.loads(archive.read("index.json"))
        prefix = f"jobs/{key('j')}/tasks/{task_key}/{attempt_id}/"
        objects = {name.removeprefix(prefix): archive.read(name) for name in archive.namelist() if prefix in name}
    start, end = json.loads(objects["start.json"]), json.loads(objects["end.json"])
    assert (start["task"], state, end["outcome"]["state"]) == ("t", "failed", "failed")
    assert [block[-1] for block in blocks(objects[f"stdout/{0:016}-{6:016}.zst"])] == [b"short\n"]

    (page,) = (jt.store / "recent" / key(start["user"])).iterdir()
    age = f"{16**14 - 1 - start['time_us']:014x}"
    assert re.fullmatch(rf"{age}-{age}-1-{zlib.crc32(page.read_bytes()):08x}-[0-9a-f]+\.page", page.name)
    name, footprint = page.read_text().split(" ", 1)
    assert name == f"{age}.run.{key('j')}.{key('t')}.{attempt_id[-8:]}"
    ended_us = max(end["status"]["time_us"], end["outcome"]["time_us"])
    places = zlib.crc32(bytes(pack.relative_to(jt.store)))
    assert json.loads(footprint) == ["failed", ended_us, sum(map(len, objects.values())), places, False, True, 1]


def test_unknown_fields_and_objects_are_ignored_and_are_carried_into_packs_and_exports(jt):
    record()
    (start,) = unpack(jt.store).rglob("start.json")
    start.write_text(json.dumps(json.loads(start.read_text()) | {"from_the_future": [1]}))
    (start.parent / "future").mkdir()
    (start.parent / "future" / "thing.bin").write_bytes(b"new kind")
    (start.parents[3] / "job.json").write_bytes(b"about the job")
    jt("gc")
    assert not start.exists() and jt("logs", "j").stdout == b"output\n"
    jt("export", "j", "-o", "j.zip")
    with zipfile.ZipFile("j.zip") as archive:
        members = {name.rpartition("/")[2]: archive.read(name) for name in archive.namelist()}
    assert (members["thing.bin"], members["job.json"]) == (b"new kind", b"about the job")
    assert b"from_the_future" in members["start.json"]
