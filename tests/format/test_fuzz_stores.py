"""Stores and spools that are damaged, or that claim what is not so: every command answers or names the trouble.

Pieces are built here from docs/format.md, so that a lie can come with a sound checksum.
"""

import gc
import io
import os
import shutil
import struct
import sys
import zipfile
import zlib

import msgspec
import pytest
from fuzzing import MIB, ODD_NUMBERS, clear_errors, examples, garbled, memory_under, with_one_odd_value
from hypothesis import given
from hypothesis import strategies as st
from stores import check_exact, kill_all, unpack
from support import numbered_lines, sh, wait_for
from tapes import Taping, record

import jobtape
from jobtape._cli.main import commands
from jobtape._diagnosis import rules

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXT = numbered_lines(300)
PATCHES = [b"\0", b"9", b"-", b'"', b"\xff" * 4, b"\xff\xff\xff\x7f"]
READERS = [
    "ls",
    "ls j",
    "show j",
    "show j --json",
    "logs j -t",
    "logs j -n 1",
    "grep 7 j",
    "why j",
    "nodes",
    "gc --dry-run",
]


@pytest.fixture
def run_here(capfdbinary, monkeypatch):
    """Runs commands in this process, where their memory can be traced."""
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rulebook = rules.load_built_in()
    monkeypatch.setattr(rules, "Rulebook", lambda _: rulebook)  # Building it would take most of the time.

    def run(*lines):
        for line in lines:
            with clear_errors():
                commands.main(line.split(), standalone_mode=False)
        return capfdbinary.readouterr()

    return run


def files_in(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def restore(files, *folders):
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    for path, data in files.items():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.write_bytes(data)


def one_of_changed(files, change):
    """The files' names hold ids, so they are drawn by their order."""
    return st.one_of(st.tuples(st.just(place), change(data)) for place, data in enumerate(files.values()))


def word(number):
    return struct.pack("<I", number)


def checked(data):
    return data + word(zlib.crc32(data))


def block(header, body):
    payload = checked(msgspec.msgpack.encode(header))
    return word(0x184D2A5A) + word(len(payload)) + payload + body


def table(*rows):
    payload = checked(b"".join(word(size) + word(length) for size, length in rows)) + word(len(rows))
    return word(0x184D2A5B) + word(len(payload)) + payload


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def unzipped(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


class TestPieces:
    @pytest.fixture
    def piece(self, jt, run_here):
        record(output=TEXT, state="failed")
        run_here(*READERS)  # Loading is not counted.
        return next(unpack(jt.store).rglob("*.zst"))

    def test_a_header_with_any_number_in_it(self, piece, run_here):
        body = zstd.compress(TEXT)
        sound = [0, len(TEXT), len(body), 0, 0, 10**15, 100, 5]

        @examples(12)
        @given(st.integers(0, len(sound) - 1), st.sampled_from([one for one in ODD_NUMBERS if one < 1 << 64]))
        def check(place, number):
            numbers = [*sound[:place], number, *sound[place + 1 :]]
            piece.write_bytes(block([*numbers[:4], numbers[4:]], body))
            with memory_under(16 * MIB):
                run_here("logs j -t", "logs j --since 1h", "grep 7 j", "export j -o j.zip")
                assert run_here("logs j").out in (TEXT, b"")

        check()

    @pytest.mark.parametrize("claimed", [len(TEXT), 1 << 40])
    def test_a_frame_that_expands_to_far_more_than_its_range(self, piece, run_here, claimed):
        # Magic, a window of 128 KiB, and then 100 GB in blocks that each repeat one byte.
        body = b"\x28\xb5\x2f\xfd\x00\x38" + b"\x02\x00\x10x" * 800_000 + b"\x03\x00\x10x"
        assert zstd.ZstdDecompressor().decompress(body, max_length=8 * MIB) == b"x" * 8 * MIB
        piece.write_bytes(block([0, claimed, len(body), 0, [0, 1]], body))
        with memory_under(16 * MIB):
            out, err = run_here("logs j")
        assert out == b"" and b"damaged" in err

    def test_a_table_that_claims_a_huge_block(self, piece, run_here):
        body = zstd.compress(TEXT)
        piece.write_bytes(
            block([0, len(TEXT), len(body), 0, [0, 1]], body) + bytes(MIB) + table((len(TEXT), 0xFFFFFFFF))
        )
        with memory_under(16 * MIB):
            assert run_here("logs j").out == TEXT

    @pytest.mark.slow
    def test_nothing_but_the_openings_of_long_headers(self, piece, run_here):
        piece.write_bytes((word(0x184D2A5A) + word(MIB)) * (MIB // 2))
        out, err = run_here("logs j")
        assert out == b"" and b"damaged" in err


class TestPacks:
    @pytest.fixture
    def pack(self, jt, run_here):
        record("j", "t", TEXT, "failed")
        run_here("gc", "logs j/t", *READERS)
        return next(jt.store.rglob("*.zip"))

    def test_any_damage(self, pack, run_here):
        @examples(20)
        @given(garbled(pack.read_bytes(), PATCHES))
        def check(data):
            pack.write_bytes(data)
            with memory_under(16 * MIB):
                assert run_here("logs j/t").out in (TEXT, b"")
                run_here("show j", "export j -o j.zip")

        check()

    def test_any_size_or_offset_that_claims_4_gb(self, pack, run_here):
        sound = pack.read_bytes()
        fields = {b"PK\3\4": (18, 22, 26), b"PK\1\2": (20, 24, 28, 42), b"PK\5\6": (8, 12, 16)}
        places = [at + offset for at in range(len(sound)) for offset in fields.get(sound[at : at + 4], ())]
        assert len(places) == 31
        for at in places:
            pack.write_bytes(sound[:at] + word(0xFFFFFFF0) + sound[at + 4 :])
            with memory_under(16 * MIB):
                assert run_here("logs j/t").out in (TEXT, b""), at

    @pytest.mark.parametrize("ending", ["start.json", ".zst"])
    @pytest.mark.slow
    def test_a_member_that_expands_to_far_more_than_any_object(self, pack, run_here, ending):
        members = {name: bytes(100 * MIB) if name.endswith(ending) else data for name, data in unzipped(pack).items()}
        pack.write_bytes(zipped(members, zipfile.ZIP_DEFLATED))
        with memory_under(64 * MIB):
            assert run_here("logs j").out in (TEXT, b"")


class TestRecords:
    @pytest.mark.slow
    def test_any_one_value(self, jt, run_here):
        jt("map", "--job", "j", "--max-fails", "1", "-j", "1", "--", "seq", ":::", "3", "x", "5", status=1)
        jt("run", "--job", "j", "--task", "loose", "-q", "--keep", "8K", "--ready", "1", "--", "seq", "3000")
        unpack(jt.store)
        run_here("mark j m", *READERS)
        pages = {path: unzipped(path) for path in jt.store.glob("jobs/*/launches/*")}
        records = {path: data for path, data in files_in(jt.store).items() if path.suffix == ".json"}
        records = {path: data for path, data in records.items() if "private" not in path.parts}
        records |= {path: members["index.json"] for path, members in pages.items()}

        @examples(15)
        @given(one_of_changed(records, with_one_odd_value))
        def check(change):
            path, data = list(records)[change[0]], change[1]
            sound = path.read_bytes()
            path.write_bytes(zipped(pages[path] | {"index.json": data}) if path in pages else data)
            try:
                with memory_under(16 * MIB):
                    run_here(*READERS)
            finally:
                path.write_bytes(sound)

        check()

    @pytest.mark.parametrize("command", ["logs j -n 1", "logs j --since 1s", "grep 7 j", "why j", "export j -o j.zip"])
    def test_a_size_far_past_the_last_piece_is_one_gap(self, jt, run_here, command):
        record(output=TEXT, state="failed")
        path = next(unpack(jt.store).rglob("end.json"))
        path.write_bytes(path.read_bytes().replace(b'"size":%d' % len(TEXT), b'"size":%d' % 10**18))
        assert [(gap.start, gap.end) for gap in jobtape.Store().tape("j").read(cursor=len(TEXT)).gaps] == [
            (len(TEXT), 10**18)
        ]
        assert run_here(command).err.count(b"damaged") <= 1

    def test_a_field_nested_without_end(self, jt):
        record(output=TEXT)
        path = next(unpack(jt.store).rglob("start.json"))
        path.write_bytes(b'{"later": ' + b"[" * 100_000 + path.read_bytes())
        assert jobtape.Store().tape("j").read().data == TEXT


class TestSpools:
    def ship_with(self, jt, run_here, sound, files, change):
        path = list(files)[change[0]]
        restore(sound | {path: change[1]}, jt.spool, jt.store)
        with memory_under(16 * MIB):
            said = run_here("logs j", "ship").err
        assert b"shipping failed" not in said, "it met an exception that it did not expect"
        assert not os.listdir(jt.spool) or b"stays in the spool" in said

    def test_any_damage_beside_the_output_costs_none_of_it(self, jt, run_here):
        taping = Taping(segment_size=400).write(TEXT[:500]).ship().write(TEXT[500:])
        taping.tape.announce_change()
        taping.die()
        sound = files_in(jt.spool) | files_in(jt.store)
        beside = {path: data for path, data in files_in(jt.spool).items() if path.suffix != ".seg"}
        run_here("logs j", "ship")

        def damage(data):
            """An order is only cut short, since any other damage could name another store."""
            if b'"location"' in data:
                return st.integers(0, len(data)).map(lambda size: data[:size])
            return garbled(data, PATCHES) | (with_one_odd_value(data) if data.startswith(b"{") else st.nothing())

        @examples(20)
        @given(one_of_changed(beside, damage))
        def check(change):
            self.ship_with(jt, run_here, sound, beside, change)
            tape = jobtape.Store().tape("j")
            assert tape.complete and tape.read().data == TEXT
            assert check_exact(tape, TEXT)[1] >= len(TEXT)
            run_here("logs j -t", "show j")

        check()

    def test_any_damage_to_a_journal_invents_nothing(self, jt, run_here):
        script = "seq 300; case {} in 1) mv store away;; 4) touch up; exec sleep 600;; esac"
        jt.start("map", "--job", "j", "-j", "1", "--array", "1-4", "--", *sh(script))
        wait_for((jt.folder / "up").exists)
        kill_all(jt.processes())
        os.rename("away", jt.store)
        sound = files_in(jt.spool) | files_in(jt.store)
        journals = {path: data for path, data in sound.items() if path.name.startswith("journal") and data}
        run_here("logs j", "ship")
        assert journals

        @examples(20)
        @given(one_of_changed(journals, lambda data: garbled(data, PATCHES)))
        def check(change):
            self.ship_with(jt, run_here, sound, journals, change)
            for task in jobtape.Store().job("j").tasks():
                for tape in task.attempts():
                    assert tape.read().data == TEXT or (tape.state == "lost" and TEXT.startswith(tape.read().data))

        check()
