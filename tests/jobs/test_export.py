import os
import re
import subprocess
import zipfile

import pytest
from stores import unpack
from support import needs, numbered_lines, sh
from tapes import Taping, record

import jobtape


@needs("unzip", "zstdcat")
def test_an_administrator_reads_it_with_unzip_and_zstdcat_by_its_readme(jt):
    written, keep = numbered_lines(500_000), 1 << 20
    jt("run", "-q", "--job", "j", "--keep", keep, "--", *sh("seq 500000; echo oops >&2; exit 3"), status=3)
    jt("export", "j", "-o", "j.zip")
    subprocess.run(["unzip", "-q", "j.zip", "-d", "out"], check=True)
    readme = (jt.folder / "out" / "README.txt").read_text()
    printed = [subprocess.check_output(line, shell=True, cwd="out") for line in re.findall("zstdcat .*", readme)]
    assert printed == [written[: keep // 2] + written[-keep // 2 :], b"oops\n"]
    assert "failed, exit code 3" in readme and "--keep" in readme


@pytest.mark.slow
def test_it_opens_as_a_store_that_answers_as_the_first_did(jt):
    record("other")
    record("j", "a", b"first try\n", "failed", user="someone-else")
    jt("mark", "j", "retry")
    record("j", "a", b"second try\n", user="someone-else")
    record("j", "b", os.urandom(3 << 20), user="someone-else")
    jt("gc", "--all-users")
    jt("export", "j", "-o", "j.zip")
    for command in (
        ["show", "j", "--json"],
        ["logs", "j", "-t"],
        ["logs", "j/a@1"],
        ["logs", "j/a", "--since", "retry"],
    ):
        assert jt(*command, "--store", "j.zip").stdout == jt(*command).stdout
    assert [job.name for job in jobtape.Store("j.zip").jobs()] == ["j"]
    assert jt.json("show", "last", "--store", "j.zip")["job"] == "j"


def test_a_reference_picks_what_is_exported(jt):
    record("j", "a")
    record("j", "b")
    jt("export", "j/b", "-o", "j.zip")
    assert [task["task"] for task in jt.json("ls", "j", "--store", "j.zip")] == ["b"]


def test_a_live_tape_is_exported_with_what_the_spool_has_and_says_that_it_may_lack_its_end(jt):
    live = Taping().write(b"shipped\n").ship().write(b"spooled\n")
    assert b"as far as it goes" in jt("export", "j", "-o", "j.zip").stderr
    live.write(b"later\n")
    result = jt("logs", "j", "-f", "--store", "j.zip")
    assert result.stdout == b"shipped\nspooled\n" and b"may be missing" in result.stderr
    live.finish()


@pytest.mark.slow
def test_an_export_that_was_zipped_again_with_compression_still_opens(jt):
    record(output=numbered_lines(900_000))
    jt("export", "j", "-o", "j.zip")
    with zipfile.ZipFile("j.zip") as first, zipfile.ZipFile("again.zip", "w", zipfile.ZIP_DEFLATED) as second:
        for name in first.namelist():
            second.writestr(name, first.read(name))
    assert jt("logs", "j", "--store", "again.zip").stdout == numbered_lines(900_000)


@pytest.mark.slow
def test_an_export_is_never_written_to(jt):
    record()
    jt("export", "j", "-o", "j.zip")
    before = (jt.folder / "j.zip").read_bytes()
    assert "can only be read" in jt.error("run", "--store", "j.zip", "--", "true", status=125)
    for command in (["rm", "j"], ["mark", "j", "m"], ["gc"]):
        assert "can only be read" in jt.error(*command, "--store", "j.zip")
    assert (jt.folder / "j.zip").read_bytes() == before


@pytest.mark.parametrize(("cut_to", "said"), [(0, "not a whole zip"), (300, "not a whole zip"), (None, "no such file")])
def test_a_cut_or_missing_export_is_named(jt, cut_to, said):
    record()
    jt("export", "j", "-o", "j.zip")
    os.unlink("j.zip") if cut_to is None else os.truncate("j.zip", cut_to)
    assert said in jt.error("ls", "--store", "j.zip")


def test_an_export_that_cannot_be_written_leaves_nothing(jt):
    record()
    assert "cannot write nowhere/j.zip" in jt.error("export", "j", "-o", "nowhere/j.zip")
    assert ".zip" in jt.error("export", "j", "-o", "j.tar")
    assert sorted(os.listdir()) == ["spool", "store"]


@needs("zstdcat")
def test_a_damaged_piece_costs_an_export_only_the_frame_that_was_hit(jt):
    jt("run", "-q", "--job", "j", "--", "seq", "600000")
    piece = max(unpack(jt.store).glob("jobs/*/tasks/*/*/stdout/*"), key=lambda path: path.stat().st_size)
    with piece.open("r+b") as file:
        file.seek(2000)
        file.write(b"oops")
    jt("export", "j", "-o", "j.zip")
    zipfile.ZipFile("j.zip").extractall("out")
    printed = subprocess.check_output(["zstdcat", *sorted((jt.folder / "out").glob("jobs/*/tasks/*/*/stdout/*"))])
    assert printed == jt("logs", "j").stdout and b"damaged" in (jt.folder / "out/README.txt").read_bytes()
