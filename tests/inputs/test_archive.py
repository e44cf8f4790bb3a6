"""Archives unpack as their makers meant, and never outside their folder."""

import bz2
import gzip
import io
import lzma
import os
import random
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
from stagers import DATA, Node
from support import needs, needs_linux

import jobtape
from jobtape._inputs.archive import zstd

LINK, HARD, FOLDER = tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE


def tar_of(*members):
    """Each member is a name and its bytes, or a name, a type and a target."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, *rest in members:
            member, data = tarfile.TarInfo(name), rest[0] if len(rest) == 1 else b""
            member.size, member.mtime, member.mode = len(data), 1000, 0o4777 if "tool" in name else 0
            member.type, member.linkname = rest if len(rest) == 2 else (tarfile.REGTYPE, "")
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zip_of(*members, system=3):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data, mode in members:
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = system, mode << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def contents(data):
    Path("download.tmp").write_bytes(data)
    with jobtape.stage("download.tmp", unpack=True) as top:
        files = (path for path in top.rglob("*") if path.is_file())
        return {str(path.relative_to(top)): (path.read_bytes(), path.stat().st_mode & 0o7777) for path in files}


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_a_tar_is_known_by_its_contents(node, compress):
    members = [("./", FOLDER, ""), ("./bin/tool", b"#!"), ("é", b"old"), ("é", b"new"), ("hard", HARD, "./bin/tool")]
    tool, text = (b"#!", 0o500), (b"new", 0o400)
    found = contents(compress(tar_of(*members, ("lib/link", LINK, "../é"))))
    assert found == {"bin/tool": tool, "hard": tool, "é": text, "lib/link": text}


def test_zips_from_unix_and_windows_and_a_jar_with_a_launcher(node):
    data = zip_of(("d/", b"", 0o40755), ("d/tool", b"#!", 0o100755), ("link", b"d/tool", 0o120777))
    assert contents(data) == contents(b"#!/bin/sh\n" + data) == {"d/tool": (b"#!", 0o500), "link": (b"#!", 0o500)}
    assert contents(zip_of(("d\\a.txt", b"a", 0), system=0)) == {"d/a.txt": (b"a", 0o400)}


@needs("tar")
def test_a_sparse_file_from_the_real_tar(node):
    with open("sparse", "wb") as file:
        file.seek(1 << 20)
        file.write(b"end")
    data = subprocess.check_output(["tar", "-czSf", "-", "sparse"])
    assert contents(data)["sparse"][0] == bytes(1 << 20) + b"end"


def test_a_file_and_its_unpacking_are_two_entries_and_a_lost_member_is_noticed(node, origin):
    url = origin.add("ref.tar.gz", data := gzip.compress(tar_of(("a/b", b"b"))))
    assert node.get(url) == ("fetched", data)
    for how in ("fetched", "cached", "fetched"):
        with node.stage(url, unpack=True) as staged:
            member = Path(staged.folder, "x/a/b")
            assert (staged.records[0].how, member.stat().st_mtime) == (how, 1000)
            member.parent.chmod(0o700)
            member.with_name("added").touch()
            if how == "cached":
                member.unlink()


def claiming(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("big")
    member.size, member.type = size, kind
    return gzip.compress(member.tobuf() + bytes(20 << 20), 1)


def zipped_with(method, data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr("a", data)
    return buffer.getvalue()


def understated_zip():
    return zipped_with(zipfile.ZIP_BZIP2, bytes(1 << 20)).replace((1 << 20).to_bytes(4, "little"), b"\1\0\0\0")


def huge_headers():
    member = tarfile.TarInfo("././@LongLink")
    member.size, member.type = 15 << 20, tarfile.GNUTYPE_LONGLINK
    return zstd.compress(member.tobuf() + bytes(member.size) + tarfile.TarInfo("a").tobuf()) * 20


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_need_not_be_deflated(node, method):
    assert contents(zipped_with(method, DATA)) == {"a": (DATA, 0o400)}


@needs_linux
@needs("unshare")
def test_a_disk_that_fills_while_unpacking_is_not_the_archives_fault(small_disk):
    Path("big").write_bytes(gzip.compress(tar_of(("a", bytes(4 << 20)))))
    failure = Node(small_disk.path + "/cache").failure("big", unpack=True)
    assert (failure.cause, failure.blames_node) == ("disk-full", True)


BAD = {
    "climbs": (lambda out: tar_of(("a/../../../../../../../outside/x", b"x")), "outside its folder"),
    "absolute": (lambda out: tar_of((f"{out}/x", b"x")), "outside its folder"),
    "absolute link": (lambda out: tar_of(("a", LINK, out), ("a/x", b"x")), "outside its folder"),
    "through a link": (lambda out: tar_of(("a", LINK, "../../../../../../outside"), ("a/x", b"x")), "outside its"),
    "through a link that stays inside": (lambda out: tar_of(("a", LINK, "."), ("a/x", b"x")), "File exists"),
    "link through a link": (lambda out: tar_of(("a", LINK, "."), ("b", LINK, "a/..")), "outside its folder"),
    "hard link": (lambda out: tar_of(("a", HARD, f"{out}/kept"), ("a", b"x")), "outside its folder"),
    "hard link that moves a link": (lambda out: tar_of(("d/a", LINK, "../b"), ("c", HARD, "d/a")), "outside its"),
    "hard link to nothing": (lambda out: tar_of(("a", HARD, "b")), "no file that came before"),
    "device": (lambda out: tar_of(("a", tarfile.CHRTYPE, "")), "neither a file"),
    "deep": (lambda out: tar_of(("a/" * 900 + "x", b"x")), "too long a name"),
    "zip climbs": (lambda out: zip_of(("..\\x", b"x", 0), system=0), "outside its folder"),
    "zip link": (lambda out: zip_of(("a", b"..", 0o120777)), "outside its folder"),
    "bomb": (lambda out: claiming(1 << 32), "would unpack to more than 256 MiB"),
    "header bomb": (lambda out: claiming(1 << 32, tarfile.XHDTYPE), "absurd size"),
    "many large headers": (lambda out: huge_headers(), "would unpack to more than 256 MiB"),
    "zip that understates": (lambda out: understated_zip(), "larger than it claims"),
    "page": (lambda out: b"<html>Please sign in</html>", "not a tar or zip file"),
    "lone gzip": (lambda out: gzip.compress(DATA), "not a tar or zip file"),
    "empty": (lambda out: b"", "not a tar or zip file"),
    "cut between members": (lambda out: tar_of(("a", b"a"), ("b", b"b"))[:1024], "cut short"),
    "bad checksum": (lambda out: gzip.compress(tar_of(("a", b"a")))[:-8] + bytes(8), "CRC"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_archive_is_refused_and_leaves_nothing(node, tmp_path, name):
    make, said = BAD[name]
    os.mkdir("outside")
    Path("outside/kept").write_text("kept")
    Path("bad").write_bytes(make(str(tmp_path / "outside")))
    failure = node.failure("bad", unpack=True)
    assert said in str(failure)
    assert (failure.cause, failure.blames_node) == ("missing-input", False)
    assert (os.listdir("outside"), Path("outside/kept").read_text()) == (["kept"], "kept")


@pytest.mark.parametrize("kind", ["tar", "zip", "xz"])
def test_damage_anywhere_is_never_the_nodes_fault(node, origin, kind):
    tar = tar_of(("d/" + "a" * 100, b"a" * 50), ("b", LINK, "d"))[:3072]
    good = {"tar": tar + bytes(512), "xz": lzma.compress(tar + bytes(512), preset=0)}.get(kind) or zip_of(
        ("d/a", b"a" * 50, 0), ("b", b"d", 0o120777)
    )
    chance, refused = random.Random(kind), 0
    for _ in range(25):
        data = bytearray(good)
        data[chance.randrange(len(data))] ^= chance.randrange(1, 256)
        try:
            node.stage(origin.add("archive", bytes(data)), unpack=True).release()
        except jobtape.StagingFailed as failure:
            assert not failure.blames_node
            refused += 1
    assert refused and node.leftovers() == []
