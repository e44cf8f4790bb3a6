"""Where output goes decides whether its streams are merged, and how much of it a tape keeps."""

import os
import random
import shlex
import subprocess
from pathlib import Path

import pytest
from support import JOBTAPE, needs_linux, needs_root, sh, wait_for

import jobtape
from jobtape._recorder import data_detector
from jobtape._runner.plan import make_plan
from jobtape._spool.folder import TapeFolder
from jobtape._spool.tape import SpooledTape

MIB = 1 << 20
RUN = f"{JOBTAPE} run --job j"
BOTH = shlex.join(sh("echo 1; echo 2 >&2; echo 3"))
BULK = f"sh -c 'yes some text | head -c {40 * MIB}'"


def shell(line, **options):
    return subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True, capture_output=True, **options)


def gaps(jt):
    return [tuple(gap.values()) for gap in jt.attempt("j")["streams"]["stdout"]["gaps"]]


class TestMerging:
    @pytest.mark.parametrize("to", [">o 2>&1", ">>o 2>>o", "2>&1 | cat >o"])
    def test_streams_that_share_a_file_or_pipe_are_one_and_say_so(self, jt, to):
        shell(f"{RUN} -- {BOTH} {to}")
        assert jt("logs", "j").stdout == b"1\n2\n3\n" and jt.attempt("j")["merged"]
        assert "has its stderr in stdout" in jt.error("logs", "j", "--stream", "stderr")
        with pytest.raises(jobtape.NotFound, match="--no-merge"):
            jobtape.Store().tape("j").read("stderr")

    @pytest.mark.parametrize(
        ("options", "to"),
        [("", ">o 2>e"), ("", ">/dev/null 2>&1"), ("--no-merge", ">o 2>&1"), ("-q", ">o 2>&1"), ("-d", ">o 2>&1")],
    )
    def test_anywhere_else_they_stay_apart(self, jt, options, to):
        shell(f"{RUN} {options} -- {BOTH} {to}")
        assert jt("logs", "j", "-f", "--stream", "stderr").stdout == b"2\n"

    def test_a_job_with_both_kinds_of_tape_says_which_lack_stderr(self, jt):
        shell(f"{RUN} --task a -- {BOTH} >o 2>&1; {RUN} --task b -- {BOTH}")
        result = jt("logs", "j", "--stream", "stderr")
        assert result.stdout == b"[b] 2\n" and b"j/a@1 has its stderr in stdout" in result.stderr


class TestData:
    @pytest.mark.parametrize("to", [">o", "| cat >o"])
    @pytest.mark.parametrize("on", ["", "--on local"])
    def test_bulk_to_a_place_of_its_own_keeps_16_mib(self, jt, on, to):
        shell(f"{RUN} {on} -- {BULK} {to}")
        assert os.path.getsize("o") == 40 * MIB and gaps(jt) == [(8 * MIB, 32 * MIB, "data")]
        written = Path("o").read_bytes()
        assert jt("logs", "j").stdout == written[: 8 * MIB] + written[32 * MIB :]

    @pytest.mark.parametrize(
        "line",
        [
            *(f"{RUN} -- {BULK} >o 2>&1", f"{RUN} -- {BULK} >/dev/null", f"{RUN} -q -- {BULK} >o"),
            *(f"{RUN} --echo 1M -- {BULK} >o", f"{RUN} --keep 1G -- {BULK} >o", f"JOBTAPE_KEEP=all {RUN} -- {BULK} >o"),
            f"{JOBTAPE} map --job j --array 1 -- {BULK} >o",
        ],
        ids=["with-stderr", "null", "quiet", "echo", "keep", "keep-variable", "map"],
    )
    def test_a_log_or_an_only_copy_or_a_given_limit_keeps_more(self, jt, line):
        shell(line)
        assert gaps(jt) == []

    @pytest.mark.parametrize(
        ("line", "is_data"), [("{}", False), ("srun {}", False), ("{} >x.sam", True), ("{} | cat >x.sam", True)]
    )
    @pytest.mark.slow
    def test_in_slurm_its_own_output_file_is_a_log(self, jt, slurm, line, is_data):
        script = line.format(f"{RUN} -- {BULK}") + "; true"
        shell(shlex.join(["sbatch", "--wait", "-o", "o", "-e", "e", "--wrap", script]))
        assert bool(gaps(jt)) == is_data

    @pytest.mark.parametrize(
        ("line", "is_data"),
        [(b"step 1 loss 0.5\n", False), (random.Random(0).randbytes(4096), True)],
        ids=["text", "binary"],
    )
    def test_a_slow_stream_is_data_only_if_it_is_binary(self, monkeypatch, line, is_data):
        monkeypatch.setattr(data_detector, "_BULK_WITHIN_S", 0)
        config = make_plan("run", ["x"], "x").config
        os.close((folder := TapeFolder(config.start.spool)).create(config))
        tape = SpooledTape(config, folder)
        detector = data_detector.DataDetector(tape, stdout := tape.stream("stdout"), config.limits.data_bytes)
        for _ in range(24):
            tape.write(stdout, line * (MIB // len(line)))
            detector.notice_growth(has_other_copy=True)
        tape.close()
        assert bool(stdout.gaps) == is_data

    @pytest.mark.slow
    @needs_root
    @needs_linux
    def test_a_disk_with_room_for_the_output_once_is_enough(self, jt):
        os.mkdir("disk")
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=210M", "tmpfs", "disk"], check=True)
        try:
            shell(f"{RUN} --store disk/store --spool disk/spool -- head -c {150 * MIB} /dev/urandom >disk/out")
            assert os.path.getsize("disk/out") == 150 * MIB
            assert sum(path.stat().st_size for path in Path("disk/store").rglob("*.zst")) < 25 * MIB
        finally:
            subprocess.run(["umount", "-l", "disk"], check=True)


@pytest.mark.parametrize("on", ["local", pytest.param("slurm", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("cluster_for_on")
class TestRunOn:
    @pytest.mark.slow
    def test_passes_through_what_the_tape_drops(self, jt, on):
        Path("in").write_bytes(written := random.Random(0).randbytes(70 * MIB))
        assert jt("run", "--job", "j", "--on", on, "--keep", "1M", "--", "cat", "in").stdout == written
        assert not list(jt.store.rglob("output/*"))

    def test_is_no_success_if_the_output_had_no_room(self, jt, on):
        with open("/dev/full", "wb") as full:
            assert b"No space left" in jt("run", "--on", on, "--", "seq", "10", stdout=full, status=125).stderr

    @pytest.mark.slow
    def test_each_attempt_reads_the_whole_input_file(self, jt, on):
        Path("in").write_text("a\nb\n")
        script = "wc -l | tee -a counts; [ $(wc -l <counts) = 2 ]"
        with open("in") as given:
            result = jt("run", "--job", "j", "--on", on, "--retries", "1", "--", *sh(script), stdin=given)
        assert b"this is a new attempt" in result.stderr
        jt("redo", f"j/{jt.json('ls', 'j')[0]['task']}", status=1)
        assert Path("counts").read_text() == "2\n" * 4

    def test_a_pipe_that_cannot_reach_an_attempt_does_not_read_as_empty(self, jt, on):
        script = "cat >copy && [ -e once ] || { touch once; exit 1; }"
        result = jt("run", "--on", on, "--retries", "1", "--", *sh(script), input=b"a\n", status=1)
        assert b"use < FILE" in result.stderr

    def test_the_task_outlives_its_caller(self, jt, on):
        script = f"echo up; until [ -e go ]; do sleep 0.02; done; yes | head -c {60 * MIB} && touch done"
        with open("out", "wb") as out:
            caller = jt.start("run", "--job", "j", "--on", on, "--", *sh(script), stdout=out)
        wait_for(lambda: os.path.getsize("out"))
        caller.kill()
        caller.wait()
        Path("go").touch()
        jt("wait", "j")
        assert Path("done").exists()
