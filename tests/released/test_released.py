"""What a release stored opens whole in every later one. The samples in released/ are never written again."""

import hashlib
import json
import os
import re
import tarfile
from pathlib import Path

import msgspec
import pytest
from stores import stored_keys
from support import needs_root

import jobtape
from jobtape._format.records import FORMAT_VERSION

ORIGIN = Path("/tmp/jobtape-sample")
SAMPLES = Path(__file__).parent

with_clear_calls = pytest.mark.parametrize("expected", [1], indirect=True, ids=["format-1"])


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format-{}".format)
def expected(isolated, request, fake_command):
    for command in ("squeue", "sacct"):  # A real Slurm has other jobs under the sample's ids.
        fake_command(command, "exit 1")
    with tarfile.open(SAMPLES / f"format-{request.param}.tar.xz") as archive:
        archive.extractall(filter="data")
    (order,) = isolated.spool.glob("*/order.json")  # Any run would ship it to where the sample was made.
    order.write_text(order.read_text().replace(str(ORIGIN), str(isolated.folder)))
    return json.loads(Path("expected.json").read_text())


def readings(jt, where, jobs=None):
    """All that can be read of some jobs: their records, each byte, and their causes."""
    store, found = jobtape.Store(where), {}
    for job in jobs or [job.name for job in store.jobs()]:
        tapes = [tape for task in store.job(job).tasks() for tape in task.attempts()]
        found[job] = jt.json("show", job, "--store", where) | {
            "output": {f"{tape.id} {stream}": digest(tape.follow(stream)) for tape in tapes for stream in tape.streams},
            "causes": [finding.cause for finding in jobtape.why(job, store=where)],
        }
    return found


def digest(chunks):
    return hashlib.sha256(b"".join(chunk.data for chunk in chunks)).hexdigest()


def as_much_as(expected, found):
    """Without the fields that later releases have added."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return {name: as_much_as(expected[name], found[name]) for name in expected if name in found}
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        return list(map(as_much_as, expected, found))
    return found


def test_the_store_and_the_export_read_as_they_did(jt, expected):
    assert {job["job"] for job in jt.json("ls", "-n", "99")} == {*expected["store"], "dead"}
    for where, jobs in expected.items():
        assert as_much_as(jobs, readings(jt, where, jobs)) == jobs
    assert jt("logs", "server", "--since", "ready", "--stream", "stdout").stdout == b""
    assert jt("logs", "server", "--until", "phase", "--stream", "stdout").stdout == b"ACGT\nlistening\n"


@pytest.mark.slow
def test_a_store_reads_the_same_once_it_is_raised_to_this_format_and_tidied(jt, expected):
    jt("run", "--job", "new", "--", "true")
    assert json.loads((jt.store / "jobtape.json").read_text()) == {"format": FORMAT_VERSION}
    jt("gc", "--all-users")
    assert all(path.suffix == ".page" for path in jt.store.glob("recent/*/*"))
    assert {job["job"] for job in jt.json("ls", "-n", "99")} == {*expected["store"], "dead", "new"}
    assert as_much_as(expected["store"], readings(jt, "store", expected["store"])) == expected["store"]


@needs_root  # The batch's owner.
def test_a_batch_can_be_redone(jt, expected):
    jt("redo", "table", env=os.environ | {"MENDED": "1"})
    assert [len(task.attempts()) for task in jobtape.Store().job("table").tasks()] == [1, 2]


@needs_root
@with_clear_calls
def test_a_map_can_be_run_again(jt, expected):
    (table := jt.folder / "table.csv").write_text("sample,lane\nheart,1\nliver,1\n")
    check = "sh", "-c", 'echo {sample}; [ {lane} = 1 ] || [ -n "$MENDED" ]'
    said = jt("map", "--job", "table", "--table", table, "--name", "{sample}", "--", *check, cwd="/").stderr
    assert b"1 new, 0 changed, 0 not yet successful; 1 already succeeded, 1 removed" in said
    assert [len(task.attempts()) for task in jobtape.Store().job("table").tasks()] == [1, 1]


@needs_root
@with_clear_calls
def test_an_executors_calls_can_be_redone_and_are_then_encrypted(jt, expected):
    (path,) = jt.store.glob("jobs/calls-*/private/manifest")
    path.write_bytes(msgspec.msgpack.encode(msgspec.msgpack.decode(path.read_bytes()) | {"folder": os.getcwdb()}))
    jt("redo", "calls/2")
    assert [len(task.attempts()) for task in jobtape.Store().job("calls").tasks()] == [1, 2]
    assert not list(jt.store.glob("jobs/calls-*/private/calls"))
    with jobtape.Executor(job="calls", resume=True) as pool:  # Nothing says which calls the old results are of.
        assert list(pool.map(abs, [-7, -1])) == [7, 1]
    assert [task.state for task in jobtape.Store().job("calls").tasks()] == ["succeeded"] * 2


@needs_root
@with_clear_calls
@pytest.mark.parametrize(("name", "change"), [("manifest", "link"), ("manifest", "mode"), ("calls/0/*", "owner")])
def test_a_clear_file_that_someone_else_may_have_written_is_refused(jt, expected, name, change):
    (path,) = jt.store.glob(f"jobs/calls-*/private/{name}")
    if change == "owner":
        os.chown(path, 4242, -1)
    elif change == "mode":
        path.chmod(0o660)
    else:
        path.symlink_to(path.rename(jt.folder / "elsewhere"))
    assert "someone else may have written it" in jt.error("redo", "calls/2")


def test_what_was_left_in_the_spool_can_be_shipped(jt, expected):
    assert (jt.attempt("dead")["complete"], jt("logs", "dead").stdout) == (False, b"shipped\n")
    jt("ship")
    assert (jt.attempt("dead")["complete"], jt("logs", "dead").stdout) == (True, b"shipped\nspooled\n")


@pytest.mark.parametrize(
    ("version", "own_kinds"),
    [
        (1, r"packs/ claims/.*/1 claims/owner verdicts/ recent/"),
        (2, r"_\d+\.zip claims/.*\.2 /owner \.verdicts recent/.*\.run\. recent/.*\.page"),
    ],
)
def test_a_sample_has_each_kind_of_object(jt, version, own_kinds):
    with tarfile.open(SAMPLES / f"format-{version}.tar.xz") as archive:
        archive.extractall(filter="data")
    files = (str(path) for path in jt.store.rglob("*") if path.is_file())
    keys = "\n".join([*files, *stored_keys(jt.store)])
    kinds = r"jobtape\.json start\.json status\.json end\.json stdout/.*zst file-.*zst marks/ stops/"
    kinds += r" batch\.json roster/ launches/ drivers/ halts/ evictions/ private/"
    kinds += r" nodes/.*n2 nodes/.*pardon removed/removed- removed/[0-9a-f]{14}- " + own_kinds
    assert [kind for kind in kinds.split() if not re.search(kind, keys)] == []
