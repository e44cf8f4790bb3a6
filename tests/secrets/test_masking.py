"""Secrets in output reach neither the store nor any reader, and the pass-through stays exact."""

import base64
import contextlib
import io
import os
import random
import shlex
import signal
import string
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import store_away
from support import JOBTAPE, needs_linux, python, sh, wait_for

import jobtape
from jobtape._base.zstd import zstd
from jobtape._runner.plan import make_plan
from jobtape._secrets.detection import values_to_mask
from jobtape._secrets.masking import Masker
from jobtape._spool.folder import TapeFolder
from jobtape._spool.stream import SpooledStream

SECRET = "s3cr3t-V4lue-of-mine"
STARS = "*" * len(SECRET)
UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


def token(prefix, length, alphabet=string.ascii_letters + string.digits):
    """Made here, so that no scanner takes this file for a leak."""
    return prefix + "".join(random.Random(0).choices(alphabet, k=length))


@pytest.fixture(autouse=True)
def secret_variable(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)


def all_bytes(*paths):
    """Every name and byte under some folders and in some zip files, unpacked and decompressed."""

    def contents(name, data):
        if name.endswith(".zip"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                return b"".join(contents(member, archive.read(member)) for member in archive.namelist())
        return name.encode() + (zstd.decompress(data) if name.endswith(".zst") else data)

    files = [file for path in map(Path, paths) for file in (path, *path.rglob("*")) if file.is_file()]
    return b"".join(contents(str(file), file.read_bytes()) for file in files)


def assert_no_leak(jt, secret=SECRET):
    jt("export", "j", "-o", "j.zip")
    answers = [jt(*call, status=None) for call in (("logs", "j"), ("why", "j"), ("show", "j", "--json"), ("ls", "j"))]
    found = all_bytes(jt.store, "j.zip") + b"".join(answer.stdout + answer.stderr for answer in answers)
    assert secret[:8].encode() not in found and secret[-8:].encode() not in found


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [("run",), ("run", "--on", "local"), pytest.param(("run", "--on", "slurm"), marks=pytest.mark.slow)]
)
def test_the_tape_is_masked_and_the_pass_through_is_exact(jt, request, way):
    if "slurm" in way:
        request.getfixturevalue("slurm")
    result = jt(
        *way, "--job", "j", "--", *sh('echo "a $MY_TOKEN b"; echo "Error: bad $MY_TOKEN" >&2; exit 1'), status=1
    )
    assert result.stdout.decode() == f"a {SECRET} b\n" and f"Error: bad {SECRET}\n" in result.stderr.decode()
    logs = jt("logs", "j", "--stream", "stdout")
    assert logs.stdout.decode() == f"a {STARS} b\n" and b"stdout: secrets were overwritten" in logs.stderr
    assert jt.attempt("j")["masked"] == ["stdout", "stderr"]
    assert_no_leak(jt)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        ["--", "./job", "--api-key", "0ther-Secret-99", ":::", "a"],
        ["--", "./job", "--api-key", "{}", ":::", "0ther-Secret-99"],
        ["--table", "t.csv", "--name", "{name}-{password}", "--", "./job", "{name}", "{password}"],
        ["--setup", "set -x; export DB_PASSWORD=0ther-Secret-99", "--", "./job", ":::", "a"],
        ["--", "./job", "--token", "{}", "--id", "{}", ":::", "0ther-Secret-99"],
        ["--", "./job", "curl", "-u", "{}", ":::", "me:0ther-Secret-99"],
        ["--table", "u.csv", "--", "./job", "postgres://me:{word}@db/x", "{word}"],
        ["--shell", "--", './job --api-key "$1"', ":::", "0ther-Secret-99"],
        ["--table", "u.csv", "--", "./job", "{flag}", "{word}"],
    ],
    ids=["argument", "value", "column", "setup", "twice", "curl", "url", "script", "flag"],
)
def test_what_a_batch_gives_its_tasks_is_masked(jt, call):
    Path("t.csv").write_text("name,password\na,0ther-Secret-99\n")
    Path("u.csv").write_text("flag,word\n--api-key,0ther-Secret-99\n")
    Path("job").write_text(
        f'#!/bin/sh\n{"sleep 0.3;" * ("--token" in call)} echo "got $* $DB_PASSWORD" | tee got; exit 1'
    )
    os.chmod("job", 0o755)
    jt("map", "--job", "j", *call, status=1)
    assert "0ther-Secret-99" in Path("got").read_text() and b"*" * 15 in jt("logs", "j").stdout
    assert_no_leak(jt, "0ther-Secret-99")


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["export A_TOKEN=$(cat file); echo $A_TOKEN", "set -x; export K=0therSecret99xyz"])
def test_so_is_what_setup_sets_and_prints(jt, setup):
    Path("file").write_text("0therSecret99xyz")
    jt("map", "--job", "j", "--setup", f"{setup}; echo more; echo more", "--", *sh("env; exit 1"), ":::", "a", status=1)
    assert b"more\nmore" in all_bytes(jt.store)
    assert_no_leak(jt, "0therSecret99xyz")


@pytest.mark.slow
def test_so_is_what_a_failed_setup_printed(jt):
    jt("map", "--job", "j", "--setup", "echo $MY_TOKEN; false", "--", "true", ":::", "a", status=1)
    assert STARS.encode() in jt("logs", "j").stdout
    assert_no_leak(jt)


def test_so_are_a_captures_output_and_exception(jt):
    code = "import jobtape, os\nwith jobtape.capture(job='j'): print(t := os.environ['MY_TOKEN']); raise KeyError(t)"
    assert SECRET.encode() in subprocess.run(python(code), capture_output=True).stdout
    assert STARS in jt.attempt("j")["message"]
    assert_no_leak(jt)


@pytest.mark.slow
def test_so_is_an_argument_of_the_script_that_made_an_executor(jt):
    Path("fit.py").write_text("import jobtape, sys\njobtape.Executor(job='j').submit(print, sys.argv[2]).result()")
    subprocess.run([sys.executable, "fit.py", "--api-key", "0ther-Secret-99"], check=True)
    assert jt("logs", "j").stdout == b"*" * 15 + b"\n"
    assert_no_leak(jt, "0ther-Secret-99")


def test_so_is_a_log_file_that_why_quotes(jt):
    Path("job.log").write_text(f"ValueError: bad {SECRET} and {token('ghp_', 36)}\n")
    assert f"bad {STARS} and ghp_{'*' * 36}" in jt("why", "job.log", "--json", status=None).stdout.decode()


@pytest.mark.slow
def test_so_is_the_schedulers_file_where_it_repeats_a_tape(jt, slurm):
    script = f"{JOBTAPE} run -- echo --password 0ther-Secret-99; echo Error: late; exit 3"
    job = subprocess.run(["sbatch", "--wait", "--parsable", "--wrap", script], capture_output=True, text=True).stdout
    assert b"Error: late" in jt("why", f"slurm-{job.strip()}", status=None).stdout
    assert b"Error: late" in all_bytes(jt.store) and b"0ther-Secret" not in all_bytes(jt.store)


def test_no_mask_turns_it_off(jt):
    jt("run", "--job", "j", "--no-mask", "--", "printenv", "MY_TOKEN")
    jt("map", "--job", "m", "--no-mask", "--", "printenv", ":::", "MY_TOKEN")
    assert [jt("logs", job).stdout.decode() for job in "jm"] == [f"{SECRET}\n"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["goes-on", "recorder-killed", "all-killed"])
def test_half_a_secret_waits_for_the_rest(jt, ending):
    script = f'printf "a %s" "${{MY_TOKEN%-mine}}"; {UNTIL_GO}; echo "-mine b"; until [ -e end ]; do sleep 0.02; done'
    run = jt.start("run", "--job", "j", "--ship-every", "0.05s", "--", *sh(script))
    wait_for(lambda: list(jt.store.rglob("*.zst")))
    assert jt("logs", "j").stdout == b"a "
    if ending == "recorder-killed":
        jt.recorder(run.pid).kill()
    with store_away(jt) if ending == "all-killed" else contextlib.nullcontext():
        Path("go").touch()
        assert run.stdout.readline().decode() == f"a {SECRET} b\n"
        if ending == "all-killed":
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in jt.processes(lambda process: process.name() != "sleep"):
                    process.send_signal(number)
            run.wait()
    assert jt("logs", "j").stdout.decode() == f"a {STARS} b\n"
    Path("end").touch()
    run.wait()
    jt("ship", env={name: value for name, value in os.environ.items() if name != "MY_TOKEN"})
    assert jt("logs", "j").stdout.decode() == f"a {STARS} b\n"
    assert_no_leak(jt)


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["all", "100K"])
def test_secrets_across_segments_pieces_and_gaps(jt, keep):
    written = f"{SECRET} {token('hf_', 34)} " * 40_000
    Path("in").write_text(written)
    jt("run", "--job", "j", "-q", "--keep", keep, "--segment-size", "10K", "--", "cat", "in")
    expected = (f"{STARS} hf_{'*' * 34} " * 40_000).encode()
    for chunk in jobtape.Store().tape("j").follow():
        assert chunk.data == expected[chunk.cursor - len(chunk.data) : chunk.cursor]
    assert_no_leak(jt)


@needs_linux
def test_trim_frees_nothing_that_was_masked(jt):
    filler = b"an ordinary line\n" * 200_000
    Path("log").write_bytes(written := filler + SECRET.encode() + filler)
    jt("watch", "--job", "j", "--trim", "--once", "log")
    assert jt("logs", "j").stdout == written.replace(SECRET.encode(), STARS.encode())
    left = Path("log").read_bytes()
    assert SECRET.encode() in left and left.count(0) > len(filler)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([SECRET, SECRET[:9], token("ghp_", 36), "ghp_", " ", "\n", "x" * 5000]), max_size=12),
    st.data(),
)
def test_however_it_is_written_and_read_it_is_masked_as_a_whole_would_be(tmp_path_factory, parts, data):
    written, masker = "".join(parts).encode(), Masker([SECRET.encode()])
    folder, chance = TapeFolder(str(tmp_path_factory.mktemp("spool"))), random.Random(data.draw(st.integers(0, 99)))
    stream, shipped = (
        SpooledStream("stdout", folder, masker, segment_bytes=data.draw(st.sampled_from([37, 500, 6000]))),
        b"",
    )
    while len(shipped) < len(written):
        stream.write(written[stream.size : stream.size + chance.choice([1, 5, 30, 3000])], 1)
        end = stream.size if stream.size == len(written) else stream.decided_size()
        shipped += b"".join(frame.data for frame, _ in stream.masked_frames(len(shipped), end))
        stream.shipped = len(shipped)
        stream.evict(())
    stream.close()
    assert shipped == masker.mask(written)


@pytest.mark.parametrize("padding", [0, 100_000], ids=["small", "bulk"])
@pytest.mark.parametrize(
    ("prefix", "secret"),
    [
        *(("hf_", token("", 34)), ("ghp_", token("", 36)), ("github_pat_", token("", 82)), ("glpat-", token("", 20))),
        *(("sk-", token("proj-", 100)), ("xoxb-", token("123456789-", 30)), ("AKIA", "IOSFODNN7EXAMPLE")),
        *(("Authorization: Bearer ", token("", 40)), ("+ export OTHER_TOKEN=", token("", 20))),
        *(("eyJ", token("", 20) + token(".eyJ", 50) + token(".", 43)), ("\x1b[1mhf_", token("", 34))),
    ],
)
def test_tokens_are_known_by_their_shape(prefix, secret, padding):
    text = f"{' ' * padding}'{prefix}{{}}'\n"
    assert Masker([]).mask(text.format(secret).encode()).decode() == text.format("*" * len(secret))


def test_data_is_left_alone():
    chance = random.Random(0)
    peptides = [
        "ASIAKLMNPQRSTVWYACDE",
        *("AKIA" + "".join(chance.choices("ACDEFGHIKLMNPQRSTVWY", k=n)) for n in range(99)),
    ]
    words = [
        "task-0123456789abcdef0123456789",
        "sk-learn-is-not-a-key-of-any-kind",
        "hf_hub_download",
        "TOKEN=/a/long/path",
        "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",
        "sk-learn_GradientBoostingClassifier",
        "/data/sk-0123456789abcdef0123.bam",
        "PAD_TOKEN=endoftext_marker MAX_TOKEN=100000000000000",
        "Bearer responsibilities/obligations",
    ]
    text = "\n".join([*peptides, *words, ""]).encode() + base64.encodebytes(chance.randbytes(1 << 20))
    assert Masker([]).mask(text) == text
    assert make_plan("run", ["fold", peptides[0]], "fold").config.start.command == ["fold", peptides[0]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("A_TOKEN", "1"),
        ("A_PASSWORD", "password"),
        ("SORT_KEY", "sample_name"),
        ("A_SECRET", "12345678"),
        ("SSH_KEY", "/etc/passwd"),
        ("S3_KEY", "data/run1/sample0000001.bam"),
        ("PRIMARY_KEY", "CustomerID"),
        ("PWD", "/no/such/folder"),
    ],
)
def test_short_or_common_values_are_left_alone(name, value):
    assert values_to_mask([], {name: value}) == ()


@pytest.mark.parametrize(
    ("command", "environment", "printed"),
    [
        ("x", {"DATABASE_URL": "postgres://me:pa55w0rd!@db/x"}, "pa55w0rd!"),
        ("x", {"A_SECRET": 'quo"ted/and+more'}, r"quo\"ted/and+more"),
        ("x", {"A_SECRET": 'quo"ted/and+more'}, "quo%22ted%2Fand%2Bmore"),
        ("x", {"A_PRIVATE_KEY": "first line here\nsecond line here"}, "second line here"),
        ("x", {"A_SECRET": token("", 9000)}, token("", 9000)),
        ("x", {"A_SECRET": "it's $5 more"}, r"it's \$5 more"),
        ("x", {"A_SECRET": "it's $5 more"}, r"it\'s\ \$5\ more"),
        ("x", {"A_SECRET": "it's $5 more"}, r"it'\''s $5 more"),
        ("x", {"JAVA_OPTS": "-Xmx1g -Ddb.password=pa55w0rd!"}, "pa55w0rd!"),
        ("x", {"ODBC": "Server=db;Pwd=pa55w0rd!;"}, "pa55w0rd!"),
        ("x", {"CONFIG": '{"password": "pa55w0rd!"}'}, "pa55w0rd!"),
        ("x", {"URL": "redis://:pa55%40w0rd@db"}, "pa55@w0rd"),
        ("x", {"API_KEY_PROD": "9f8e7d6c5b4a3f2e"}, "9f8e7d6c5b4a3f2e"),
        ("x", {"SSHPASS": "pa55w0rd!"}, "pa55w0rd!"),
        ("wandb login pa55w0rd!", {}, "pa55w0rd!"),
        ("curl -u me:pa55w0rd! url", {}, "pa55w0rd!"),
        ("sh -c 'mysql -h db -ppa55w0rd! x; fit --token \"t0k3n t0k3n\"'", {}, "pa55w0rd!"),
        ("sh -c 'mysql -h db -ppa55w0rd! x; fit --token \"t0k3n t0k3n\"'", {}, "t0k3n t0k3n"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_values_are_found_in_variables_and_arguments(command, environment, printed):
    masker = Masker(values_to_mask(shlex.split(command), environment))
    assert masker.mask(f"a {printed} b".encode()).decode() == f"a {'*' * len(printed)} b"


def test_each_of_several_notification_urls_is_a_secret():
    urls = ["ntfy://first-topic", "ntfy://second-topic"]
    assert Masker(values_to_mask([], {"JOBTAPE_NOTIFY": " ".join(urls)})).mask_text(urls[1]) == "*" * len(urls[1])
