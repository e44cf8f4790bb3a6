"""`--input` and `--archive`, for `run` and for batches."""

import json
import os
import signal
import tarfile
from pathlib import Path

import pytest
from support import sh, wait_for

import jobtape
from jobtape._inputs import cache as input_cache

WAYS = {"run": ["run"], "a worker": ["run", "--on", "local"]}


@pytest.fixture(params=WAYS)
def way(request):
    return [*WAYS[request.param], "--job", "j"]


def cause(jt):
    return jt.json("why", "j")["findings"][0]["cause"]


@pytest.mark.slow
def test_inputs_are_at_their_placeholders_and_on_the_tape(jt, origin, way):
    (jt.folder / "inner").write_text("packed\n")
    with tarfile.open("a.tgz", "w:gz") as archive:
        archive.add("inner")
    url = origin.add("ref.fa", b"ACGT\n").replace("://", "://me:hunter2hunter2@") + "?token=opensesame"
    options = ("--input", f"ref={url}", "--archive", "db=a.tgz")
    assert jt(*way, *options, "--", *sh('cat {ref} "$JOBTAPE_INPUTS/db/inner"')).stdout == b"ACGT\npacked\n"
    jt("run", "--job", "again", *options, "--", "true")
    hows = [[(one["name"], one["how"]) for one in jt.attempt(job)["inputs"]] for job in ("j", "again")]
    assert hows == [[("ref", "fetched"), ("db", "fetched")], [("ref", "cached"), ("db", "cached")]]
    assert b"ref.fa" in jt("show", "j").stdout and len(origin.downloads) == 1
    public = [path for path in jt.store.rglob("*") if path.is_file() and path.parent.name != "private"]
    assert not any(secret in path.read_bytes() for path in public for secret in (b"hunter2", b"opensesame"))


def test_a_missing_source_keeps_the_command_from_starting(jt, origin, way):
    result = jt(*way, "--input", f"ref={origin.url}/gone", "--", "touch", "ran", status=125)
    assert b"/gone" in result.stderr and not (jt.folder / "ran").exists()
    attempt = jt.attempt("j")
    assert (attempt["state"], attempt["started"], attempt["inputs"][0]["how"]) == ("failed", False, "failed")
    assert cause(jt) == "missing-input"


@pytest.mark.parametrize(
    ("how", "state", "expected"),
    [("stop", "cancelled", "cancelled"), ("SIGINT", "cancelled", "cancelled"), ("time", "failed", "time-limit")],
)
def test_a_task_that_is_ended_while_staging_says_so_and_hangs_up(jt, origin, way, how, state, expected):
    origin.plan = ["stall"]
    options = ["--input", f"ref={origin.add('big', bytes(1 << 20))}", *["--time", "1s"] * (how == "time")]
    process = jt.start(*way, *options, "--", "touch", "ran")
    wait_for(lambda: origin.stalls)
    if how != "time":
        jt("stop", "j") if how == "stop" else process.send_signal(signal.SIGINT)
    assert process.wait() != 0 and not (jt.folder / "ran").exists()
    attempt = jt.attempt("j")
    assert (attempt["state"], attempt["started"], cause(jt)) == (state, False, expected)
    assert b"jobtape: j reached" not in process.stderr.read()
    assert "while staging ref" in attempt["message"] and wait_for(lambda: origin.hang_ups)


def test_a_sigkill_while_staging_leaves_a_tape_that_says_so(jt, origin):
    origin.plan = ["stall"]
    process = jt.start("run", "--job", "j", "--input", f"ref={origin.add('big', bytes(1 << 20))}", "--", "true")
    wait_for(lambda: origin.stalls)
    process.kill()
    jt("wait", "j", status=1)
    assert "killed while staging ref" in jt.json("why", "j")["findings"][0]["summary"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_inputs_stay_for_a_process_that_outlives_its_supervisor(jt, node, is_killed):
    (jt.folder / "f").write_text("ACGT")
    os.mkfifo("go")
    reader = 'exec >/dev/null 2>&1 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; cat go; cat {f} "$JOBTAPE_INPUTS/f" >read'
    script = f"trap '' TERM; touch began; {reader}" if is_killed else f"({reader}) &"
    process = jt.start("run", "--cache-size", "0", "--input", "f=f", "--", *sh(script))
    if is_killed:
        wait_for((jt.folder / "began").exists)
        process.kill()
    process.wait()
    node.max_bytes = 0
    assert input_cache.clean_up(node.spec).kept_bytes == 4
    (jt.folder / "go").write_text("")
    wait_for(lambda: input_cache.clean_up(node.spec).kept_bytes == 0 and not node.leftovers())
    assert (jt.folder / "read").read_text() == "ACGTACGT"


def test_inputs_stay_for_what_a_task_of_a_batch_leaves_behind(jt):
    for name in "ab":
        (jt.folder / name).write_text(name)
    os.mkfifo("go")
    os.mkfifo("back")
    script = "if [ {} = a ]; then (cat go; cat {f} >back) >/dev/null 2>&1 & else : >go; cat back; fi"
    jt("map", "--job", "j", "-j", "1", "--cache-size", "0", "--input", "f={}", "--", *sh(script), ":::", *"ab")
    assert jt("logs", "j/2").stdout == b"a"


def test_a_batch_fetches_what_its_tasks_share_once(jt, origin):
    for name in "abcdef":
        origin.add(name, f"{name}\n".encode())
    options = ("--input", f"ref={origin.add('ref', b'ref ')}", "--input", f"own={origin.url}/{{}}")
    jt("map", "--job", "j", "-j", "6", *options, "--shell", "--", "cat {ref} {own}", ":::", *"abcdef")
    assert jt("logs", "j/5").stdout == b"ref e\n" and len(origin.downloads) == 7


def test_credentials_in_a_batchs_values_stay_in_its_private_files(jt, origin):
    url = origin.add("f", b"x")
    (jt.folder / "t.csv").write_text(f"url,k,plain\n{url.replace('//', '//hunter1@')}?k=hunter2,hunter3,{url}?id=7\n")
    options = ("--table", "t.csv", "--name", "{url}", "--input", "a={url}", "--input", f"b={url}?k={{k}}")
    jt("map", "--job", "j", *options, "--", "echo", "{plain}")
    assert jt.json("ls", "j")[0]["values"]["plain"] == f"{url}?id=7" and len(origin.downloads) == 2
    public = [path for path in jt.store.rglob("*") if path.is_file() and path.parent.name != "private"]
    assert b"hunter" not in jt("show", "j", "--json").stdout + b"".join(bytes(one) + one.read_bytes() for one in public)


def test_python_takes_inputs_by_name(jt):
    (jt.folder / "f").write_text("x")
    assert jobtape.run(["cat", "{f}"], input={"f": jt.folder / "f"}, quiet=True).read("stdout").data == b"x"


def test_a_call_of_the_executor_finds_its_inputs(jt):
    (jt.folder / "f").write_text("x")
    with jobtape.Executor(input={"f": "f"}) as pool:
        assert pool.submit(lambda: Path(os.environ["JOBTAPE_INPUTS"], "f").read_text()).result() == "x"


@pytest.mark.slow
def test_a_broken_cache_blames_its_node_and_a_missing_source_does_not(jt, slurm):
    (jt.folder / "f").write_text("x")
    (slurm.folder / "hosts/n1/local/scratch/cache").write_text("in the way")
    options = ("--on", "slurm", "--cpus", "4", "--cache", slurm.local / "cache", "--input", "f={}")
    jt("map", "--job", "gone", *options[:4], *options[6:], "--", "cat", "{f}", ":::", "gone", "f", "f", status=1)
    assert jt("nodes", "--bad").stdout == b"\n"
    jt("map", "--job", "j", *options, "--", "cat", "{f}", ":::", *"fff")
    (node,) = (node for node in jt.json("nodes") if node["excluded"])
    assert node["host"] == "n1" and "cache" in json.dumps(node) and cause(jt) == "filesystem"


def test_missing_inputs_are_one_finding(jt):
    jt("map", "--job", "j", "--input", "f={}", "--", "true", ":::", "a", "b", status=1)
    (finding,) = jt.json("why", "j")["findings"]
    assert finding["tasks"] == ["1", "2"] and "and the like" in finding["summary"] and "source" in finding["advice"]
