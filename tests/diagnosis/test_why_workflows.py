"""`why` on what workflow managers and schedulers leave in a folder. The tests write the logs themselves."""

import bz2
import lzma
import os
import time
from pathlib import Path

import pytest
from support import sh, wait_for

import jobtape
from jobtape._diagnosis.targets import explain_targets

NO_SPACE = "OSError: [Errno 28] No space left on device\n"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def told(*targets):
    return {task: (one.cause, one.recovered) for one in jobtape.why(*targets or ".") for task in one.tasks}


def with_notices(*targets):
    notices = []
    return explain_targets(targets, None, None, None, notices.append), "\n".join(notices)


def submit(cluster, script, output):
    return cluster.run("sbatch", "--parsable", "-o", output, input=f"#!/bin/sh\n{script}\n").strip()


def test_a_secret_in_the_name_of_a_work_folder_s_task_is_masked(monkeypatch):
    monkeypatch.setenv("API_TOKEN", "not-a-real-token")
    write("task/.command.run", "# NEXTFLOW TASK: FETCH (not-a-real-token)\n")
    write("task/.exitcode", "1")
    assert list(told("task")) == [f"FETCH ({'*' * 16})"]


class TestSnakemake:
    AT = "[Thu Jan  1 10:00:00 2026]\n"
    FAILED = "Exiting because a job execution failed. Look above for error messages\n"

    def run(self, *entries, name=None):
        name = name or time.strftime("%Y-%m-%dT%H%M%S")
        write(path := f".snakemake/log/{name}.1.snakemake.log", "Building DAG of jobs...\n" + "".join(entries))
        return path

    def start(self, job, sample, log=True):
        log = f"    log: logs/{sample}.log\n" * log
        return f"{self.AT}rule align:\n{log}    jobid: {job}\n    wildcards: sample={sample}, lane=1\n"

    def raised(self, sample, status="returned non-zero exit status 1"):
        head = 'RuleException:\nCalledProcessError in file "Snakefile", line 3:\n'
        return f"{head}Command 'set -euo pipefail;  align {sample}' {status}.\n"

    def error(self, job, sample, message="None"):
        fields = f"    message: {message}\n    jobid: {job}\n    shell:\n        align {sample}\n"
        return f"{self.AT}Error in rule align:\n{fields}"

    def finished(self, job, percent=50):
        return f"{self.AT}Finished jobid: {job} (Rule: align)\n{percent // 50} of 2 steps ({percent}%) done\n"

    def test_each_failed_job_has_its_own_log_and_status(self):
        write("logs/A.log", "ERROR: a line that it outlived\n")
        write("logs/B.log", NO_SPACE)
        write("logs/stale.log", "Segmentation fault\n")
        self.run(self.start(1, "stale"), self.error(1, "stale"), self.FAILED, name="2020-01-01T100000")
        starts = [self.start(job, sample) for job, sample in enumerate("ABC")]
        raised = self.raised("C", "died with <Signals.SIGSEGV: 11>") + self.raised("B")
        self.run(*starts, self.finished(0), raised, self.error(2, "C"), self.error(1, "B"), self.FAILED)
        self.run("This was a dry-run (flag -n).\n", name="2999-01-01T100000")
        assert told() == {"align.B.1": ("disk-full", False), "align.C.1": ("crash", False)}

    def test_a_retry_that_succeeded_does_not_borrow_the_later_log(self):
        write("logs/A.log", NO_SPACE)
        failure = self.raised("A") + self.error(1, "A")
        self.run(self.start(1, "A"), failure, self.start(1, "A"), self.finished(1, 100))
        assert told() == {"align.A.1": ("unknown", True)}

    def test_an_older_run_does_not_borrow_a_newer_log(self):
        older = self.run(self.start(1, "A"), self.error(1, "A"), self.FAILED, name="2020-01-01T100000")
        os.utime(older, (1e9, 1e9))
        write("logs/A.log", NO_SPACE)
        self.run(self.start(1, "A"), self.finished(1, 100))
        assert (told(older), told()) == ({"align.A.1": ("unknown", False)}, {})

    def test_a_cluster_job_s_output_is_found_after_the_folder_has_moved(self):
        write(
            ".snakemake/slurm_logs/7.log", "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT x DUE TO TIME LIMIT ***\n"
        )
        submitted = "Job 1 has been submitted with SLURM jobid 7 (log: /gone/.snakemake/slurm_logs/7.log).\n"
        self.run(self.start(1, "A"), submitted, self.error(1, "A", "SLURM-job '7' failed."), self.FAILED)
        assert told() == {"align.A.1": ("time-limit", False)}

    def test_a_rule_with_no_log_is_read_in_the_file_that_the_terminal_went_to(self):
        start, rest = self.start(1, "A", log=False), self.raised("A") + self.error(1, "A") + self.FAILED
        log = self.run(start, rest)
        write("mention.log", f"{NO_SPACE}see {log}\n")
        assert jobtape.why(".")[0].summary.startswith("exit 1, and the rule has no log")
        write("run.log", f"Building DAG of jobs...\n{start}{NO_SPACE}{rest}Complete log: {log}\n")
        assert told() == {"align.A.1": ("disk-full", False)}

    def test_only_the_job_that_failed_is_blamed_in_a_group(self):
        def indented(*entries):
            return "".join(f"    {line}\n" for line in "".join(entries).splitlines())

        starts = indented(self.start(1, "A"), self.start(2, "B"))
        errors = indented(self.error(1, "A"), self.error(2, "B"))
        opening = f"{self.AT.strip()} Group job g (jobs in lexicogr. order):\n"
        self.run(opening, starts, self.raised("B"), f"{self.AT}    message: Error in group g\n", errors, self.FAILED)
        assert list(told()) == ["align.B.1"]

    def test_a_job_that_made_no_output_has_failed(self):
        missing = 'MissingOutputException in rule align in file "Snakefile", line 1:\nJob 1  completed, but\nA.bam\n'
        self.run(self.start(1, "A"), self.start(2, "B"), missing, self.FAILED)
        assert list(told()) == ["align.A.1"]

    @pytest.mark.parametrize(
        ("end", "cause"),
        [
            ("MissingInputException in rule align:\nMissing input files for rule align:\n", "missing-input"),
            ("Terminating processes on user request, this might take some time.\n", "cancelled"),
            ("", "unknown"),
            ("999 of 1000 steps (100%) done\n", "unknown"),
            (f"2 of 2 steps (100%) done\n{AT}rule later:\n    jobid: 7\n", "unknown"),
        ],
    )
    def test_a_run_that_did_not_succeed_is_explained_when_no_job_failed(self, end, cause):
        self.run(self.start(1, "A"), self.finished(1), end)
        assert told() == {"Snakemake": (cause, False)}

    def test_a_recorded_run_whose_tapes_are_gone_is_read_from_its_logs(self):
        write("logs/A.log", NO_SPACE)
        notice = f"jobtape records this run as gone, in the store {os.getcwd()}/elsewhere\n"
        self.run(notice, self.start(1, "A"), self.error(1, "A"), self.FAILED)
        result, notices = with_notices(".")
        assert result.findings[0].cause == "disk-full" and "its tapes cannot be read" in notices

    def test_a_secret_in_a_wildcard_is_masked(self, monkeypatch):
        monkeypatch.setenv("API_TOKEN", secret := "q8Zr2LmW9xTb4Kc7")
        self.run(self.start(1, secret), self.error(1, secret, message=secret), self.FAILED)
        assert (findings := jobtape.why(".")) and secret not in repr(findings)

    @pytest.mark.slow
    def test_the_scheduler_explains_a_job_that_left_no_word(self, slurm):
        job = submit(slurm, "exit 3", "elsewhere.txt")
        wait_for(lambda: not slurm.run("squeue", "-h"))
        self.run(self.start(1, "A"), f"Submitted job 1 with external jobid 'Submitted batch job {job}'.\n")
        finding = next(one for one in jobtape.why(".") if one.tasks == ["align.A.1"])
        assert finding.hosts and "exit 3" in finding.evidence[-1].text


class TestNextflow:
    def run(self, *messages, name=".nextflow.log"):
        write(name, "".join(f"janv.-01 10:00:00.000 [Task monitor] DEBUG n.Session - {one}\n" for one in messages))

    def folder(self, number):
        return f"work/0{number}/{str(number) * 30}"

    def task(self, number, name, code, errors=None, error="-", job=""):
        if errors is not None:
            write(f"{self.folder(number)}/.command.err", errors)
        fields = f"id: {number}; name: {name}; status: COMPLETED; exit: {code}; error: {error}"
        more = " started: 1; exited: -; " * bool(job)
        return f"Task completed > TaskHandler[{job}{fields}; workDir: /moved/{self.folder(number)}{more}]"

    def fatal(self, number, name, reason, quoted=""):
        return (
            f"Error executing process > '{name}'\n\nCaused by:\n  {reason}\n\nCommand executed:\n\n"
            f"  echo Segmentation fault\n\nCommand exit status:\n  1\n\nCommand output:\n  (empty)\n\n{quoted}"
            f"Work dir:\n  /moved/{self.folder(number)}\n\nTip: look there"
        )

    def test_failures_are_told_whether_retried_ignored_or_fatal(self):
        self.run(
            self.task(1, "QC (A)", 0, "ERROR: it outlived this\n"),
            self.task(2, "ALIGN (A)", 1, NO_SPACE),
            "[02/222222] NOTE: Process `ALIGN (A)` terminated with an error exit status (1) -- Execution is retried",
            self.task(3, "ALIGN (A)", 0),
            self.task(4, "ALIGN (B)", 127, "x: samtools: command not found\n"),
            self.task(5, "CALL (A)", 139, ""),
            self.fatal(5, "CALL (A)", "Process `CALL (A)` terminated with an error exit status (139)"),
            "Execution cancelled -- Finishing pending tasks before exit",
            "> Execution complete -- Goodbye",
        )
        expected = {"ALIGN (A)": ("disk-full", True), "ALIGN (B)": ("missing-executable", False)}
        assert told() == expected | {"CALL (A)": ("crash", False)}

    def test_the_quotation_serves_once_the_work_folder_is_gone(self):
        reason = "Process `A` terminated with an error exit status (1)"
        self.run(self.task(1, "A", 1), self.fatal(1, "A", reason, f"Command error:\n  {NO_SPACE}\n"))
        assert told() == {"A": ("disk-full", False)}

    def test_tasks_that_lack_their_output_are_one_finding(self):
        def missing(number, name):
            note = f"Missing output file(s) `*.bam` expected by process `{name}` -- Error is ignored"
            return self.task(number, name, 0), f"[0{number}/{str(number) * 6}] NOTE: {note}"

        self.run(*missing(1, "A (1)"), *missing(2, "A (2)"), "> Execution complete -- Goodbye")
        (finding,) = jobtape.why(".")
        assert (finding.summary, finding.tasks) == ("Missing output file(s) `*.bam`", ["A (1)", "A (2)"])

    def test_time_limits(self):
        submitted = f"[SLURM] submitted process B > jobId: 7; workDir: /moved/{self.folder(2)}"
        exceeded = "nextflow.exception.ProcessException: Process exceeded running time limit (1m)"
        self.run(self.task(1, "A", "-", error=exceeded), submitted, self.task(2, "B", 140, job="jobId: 7; "))
        assert told() == {"A": ("time-limit", False), "B": ("time-limit", False), "Nextflow": ("unknown", False)}

    @pytest.mark.parametrize(
        ("end", "expected"),
        [
            (["> Execution complete -- Goodbye"], {}),
            (["Session aborted -- Cause: SIGTERM", "> Execution complete"], {"Nextflow": ("cancelled", False)}),
            (["Session aborted -- Cause: No such file or directory: a.csv"], {"Nextflow": ("missing-input", False)}),
            ([], {"Nextflow": ("unknown", False)}),
        ],
    )
    def test_a_run_has_succeeded_only_if_its_log_says_so(self, end, expected):
        self.run(self.task(1, "A", 1, NO_SPACE), name=".nextflow.log.1")
        self.run(self.task(2, "A", 0), *end)
        assert told() == expected and told(".nextflow.log.1")["A"] == ("disk-full", False)

    def test_work_folders_are_read_without_a_log(self):
        for number, code in enumerate("01"):
            write(f"{self.folder(number)}/.command.run", f"#!/bin/bash\n### name: 'A ({number})'\n")
            write(f"{self.folder(number)}/.command.log", NO_SPACE)
            write(f"{self.folder(number)}/.exitcode", code)
        assert told("work") == told("work/01") == told(self.folder(1)) == {"A (1)": ("disk-full", False)}


class TestFiles:
    @pytest.mark.parametrize(("ending", "codec"), [("xz", lzma), ("bz2", bz2)])
    def test_compressed_logs(self, ending, codec, capfd):
        packed = codec.compress(NO_SPACE.encode())
        Path(f"job.log.{ending}").write_bytes(packed)
        write("notes.md", "Segmentation fault\n")
        assert told() == {f"./job.log.{ending}": ("disk-full", False)}
        Path("cut").write_bytes(packed[:12] + bytes(20))
        assert told("cut") == {"cut": ("unknown", False)} and "damaged" in capfd.readouterr().err

    def test_hidden_files_are_read_if_they_are_named_like_logs(self):
        write("a/.job.err", NO_SPACE)
        write("a/.bashrc", "Segmentation fault\n")
        assert told("a") == {"a/.job.err": ("disk-full", False)}

    def test_an_export_is_read_as_its_job(self, jt):
        jt("run", "--job", "j", "--", *sh("samtoolz"), status=127)
        jt("export", "j", "-o", "j.zip")
        (finding,) = jobtape.why("j.zip")
        assert finding.cause == "missing-executable" and "j.zip" in finding.evidence[0].command
        write("other.zip", "text")
        with pytest.raises(jobtape.Error, match=r"other\.zip"):
            jobtape.why("other.zip")

    def test_logs_that_are_passed_over_are_counted(self):
        for number in range(200):
            write(f"run-{number}.out", NO_SPACE if number < 12 else "step 1\n")
        result, notices = with_notices(*map(str, Path().glob("run-*.out")))
        assert len(result.findings[0].tasks) == 12 and "passed over 188 logs" in notices

    @pytest.mark.slow
    def test_slurm_is_asked_by_the_ids_in_the_names(self, slurm):
        scripts = ("echo step 1; exit 3", "echo step 1", "echo step 1; exit 4", "echo step 1; sleep 99")
        failed, _, copied, going = (submit(slurm, script, "slurm-%j.out") for script in scripts)
        wait_for(lambda: slurm.run("squeue", "-h", "-o", "%i %T").split() == [going, "RUNNING"])
        wait_for(Path(f"slurm-{going}.out").exists)
        os.utime(f"slurm-{copied}.out", (1e9, 1e9))  # It is from another job that had this id.
        result, notices = with_notices(*map(str, Path().glob("slurm-*.out")))
        (finding,) = result.findings
        assert finding.tasks == [f"slurm-{failed}.out"] and "exit 3" in finding.evidence[-1].text
        assert (
            result.running == 1
            and f"passed over 1 log with no sign of failure or of success: slurm-{copied}" in notices
        )
