"""`redo` of a script that the user submitted, and a scheduler's ids as REFs."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from plain_jobs import finish
from support import JOBTAPE, wait_for

from jobtape._base.units import now_us
from jobtape._batch.driver.bad_hosts import EXCLUDED_FOR_US, HostExclusions
from jobtape._format.batches import Exclusion
from jobtape._jobs.catalog import open_catalog
from jobtape._schedulers import job_script, scheduler_named
from jobtape._schedulers.lsf.resubmit import LsfResubmitter
from jobtape._schedulers.resubmission import Unrecoverable
from jobtape._schedulers.sge.resubmit import _as_pattern, _runs_in, _spell
from jobtape._schedulers.slurm.resubmit import SlurmResubmitter
from jobtape._store.backends.connect import create_if_absent
from jobtape._system.host import user_name

SECRET = "hunter2-Zq81xWv7"
# It notes each run, and fails for each index that has a file named bad.INDEX.
WORK = """i=${SLURM_ARRAY_TASK_ID:-${LSB_JOBINDEX:-${SGE_TASK_ID:-0}}}
echo "$i $*" >> runs; echo "run of $i"; [ ! -e bad.$i ]
"""


@pytest.fixture(autouse=True)
def work(isolated, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(JOBTAPE)}:{os.environ['PATH']}")
    create_if_absent(open_catalog(None, None).backend, str(isolated.store))
    Path("work").write_text(f"#!/bin/sh\n{WORK}")
    Path("work").chmod(0o755)


def break_(*indices):
    for path in Path().glob("bad.*"):
        path.unlink()
    for index in indices:
        Path(f"bad.{index}").touch()


def runs():
    """Returns the runs since the last call."""
    lines = sorted(line.strip() for line in Path("runs").read_text().splitlines())
    Path("runs").write_text("")
    return lines


def tasks(jt, ref):
    return {one["task"]: [each["state"] for each in one["attempts"]] for one in jt.json("show", ref)["tasks"]}


def bsub(lsf, text, *options):
    Path("fit.bsub").write_text(text)
    job = re.search(r"\d+", lsf.run("bsub", *options, input=text))[0]
    return finish(lsf, job)


def said(result):
    return result.stderr.decode()


def is_stored(jt, text):
    return any(text.encode() in path.read_bytes() for path in jt.store.rglob("*") if path.is_file())


@pytest.mark.slow
def test_only_failed_elements_run_again_as_attempts_of_the_same_job(jt, lsf):
    break_(2, 3)
    job = bsub(lsf, "#!/bin/sh\n#BSUB -J fit[1-3]%2\n#BSUB -o out.%J.%I\njobtape run -- ./work\n", "-n", "2", "-W", "7")
    assert runs() == ["1", "2", "3"]
    break_(3)
    first = said(jt("redo", job, status=1))
    assert "bsub -q normal -n 2 -W 7 -J 'fit[2-3]%2' -H < fit.bsub" in first and "has changed" not in first
    assert runs() == ["2", "3"]
    break_()
    Path("fit.bsub").write_text(Path("fit.bsub").read_text().replace("./work", "sh work new"))
    assert "fit.bsub has changed" in said(jt("redo", f"lsf:{job}"))
    assert runs() == ["3 new"]
    found = tasks(jt, f"lsf-{job}")
    assert found["work.a2"] == ["failed", "succeeded"] and found["work.a3"] == ["failed", "failed", "succeeded"]
    assert [one["job"] for one in jt.json("ls")] == [f"lsf-{job}"]
    assert b"run of 2" in jt("logs", f"{job}[2]").stdout
    assert "work.a2" in tasks(jt, str(int(job) + 1))
    assert all(one["recovered"] for one in jt.json("why", f"lsf:{job}", status=None)["findings"])
    jt("wait", job)
    assert "nothing to run again" in said(jt("redo", job))
    assert runs() == []


@pytest.mark.slow
def test_what_is_queued_or_has_succeeded_is_left_alone(jt, lsf):
    break_(2)
    job = bsub(lsf, "#!/bin/sh\n#BSUB -J fit[1-2]\nwhile [ -e pause ]; do sleep 0.05; done\n./work\n")
    Path("pause").touch()
    assert jt("redo", "-d", job).stdout.decode() == f"lsf-{job}\n"
    assert "what has not ended: 1 element (2)" in said(jt("redo", "-d", job))
    assert "says has succeeded: 1 element (1)" in said(jt("redo", "-d", f"lsf:{job}[1]"))
    assert [one["state"] for one in jt.json("ls", job)] == ["succeeded", "pending"]
    assert len(list(lsf.folder.glob("jobs/*"))) == 2
    Path("pause").unlink()
    finish(lsf, str(int(job) + 1))


@pytest.mark.slow
def test_a_script_that_cannot_be_found_is_refused_until_the_user_names_it(jt, lsf):
    break_(2)
    job = bsub(lsf, "#!/bin/sh\n#BSUB -J fit[1-2]\n./work\n")
    Path("fit.bsub").write_text("#!/bin/sh\n#BSUB -J fit[1-2]\n./work mended\n")
    refusal = said(jt("redo", job, status=None))
    assert "does not keep a script's path" in refusal and not (jt.store / "jobs").exists()
    command = shlex.split(refusal.partition("--submit ")[2])[0]
    assert jt("redo", "--dry-run", job, "--submit", command).stdout.endswith(b"-J 'fit[2]' -H < fit.bsub\n")
    assert "one bsub command" in jt.error("redo", job, "--submit", "bsub < fit.bsub; rm runs")
    assert "what * stands for" in jt.error("redo", job, "--submit", "bsub -R 'a*' ./work \"b?\" *.fq")
    assert len(list(lsf.folder.glob("jobs/*"))) == 1


@pytest.mark.slow
def test_a_job_that_needs_nothing_and_a_batchs_launch_are_not_submitted(jt, lsf):
    job = bsub(lsf, "#!/bin/sh\n./work\n")
    doubt, verdict = said(jt("redo", job)).splitlines()
    assert "only its exit statuses count" in doubt and verdict == f"jobtape: lsf-{job} has nothing to run again"
    jt("map", "--job", "j", "--on", "lsf", "--", "false", ":::", "a", status=1)
    assert "ran tasks of the batch j" in jt.error("redo", int(job) + 1)


@pytest.mark.slow
def test_a_job_that_recorded_in_another_store_is_not_taken_for_a_success(jt, lsf):
    break_(2)
    other = Path("other").resolve()
    job = bsub(lsf, f"#!/bin/sh\n#BSUB -J fit[1-2]\njobtape run --store {other} -- ./work\necho done\n")
    assert f"and not in {jt.store}; add --store {other}" in jt.error("redo", job, status=None)
    assert b"'fit[2]" in jt("redo", "--dry-run", job, "--store", other).stdout
    shutil.rmtree(other)
    assert "which does not exist here" in jt.error("redo", job, status=None)
    other.mkdir()
    assert "only its exit statuses count" in said(jt("redo", job, "--store", other, status=3))


@pytest.mark.slow
def test_a_rerun_records_in_the_store_that_redo_was_given_and_keeps_a_lost_limit(jt, lsf, monkeypatch):
    break_(1, 2)
    job = bsub(lsf, "#!/bin/sh\nsleep 1.1; jobtape run -- ./work\n", "-J", "fit[1-2]%1")
    break_()
    monkeypatch.setenv("JOBTAPE_STORE", "usual")
    assert "-J 'fit[1-2]%1'" in said(jt("redo", job, "--store", jt.store)) and not Path("usual").exists()
    assert b"run of 2" in jt("logs", f"{job}/work.a2@2", "--store", jt.store).stdout


@pytest.mark.slow
def test_a_line_that_is_edited_after_a_rerun_holds_in_the_next(jt, lsf):
    break_(0)
    job = bsub(lsf, "#!/bin/sh\n#BSUB -W 07\n./work\n", "-n", "2")
    jt("redo", job, status=1)
    Path("fit.bsub").write_text("#!/bin/sh\n#BSUB -W 30\n./work\n")
    assert jt("redo", "--dry-run", job).stdout.endswith(b"bsub -q normal -n 2 -H < fit.bsub\n")


@pytest.mark.slow
def test_a_default_does_not_take_the_place_of_a_value_nor_a_value_of_a_default(jt, lsf, monkeypatch):
    break_(0)
    unrecorded = bsub(lsf, '#!/bin/sh\n./work "${SEED:-1}"\n')
    assert "nothing says whether the job had SEED" in said(jt("redo", "--dry-run", unrecorded, status=2))
    job = bsub(lsf, '#!/bin/sh\njobtape run -- ./work "${SEED:-1}"\nexit\n')
    jt("redo", "--dry-run", job)
    monkeypatch.setenv("SEED", "7")
    assert "this shell has SEED, which the job lacked" in said(jt("redo", "--dry-run", job, status=2))


@pytest.mark.slow
def test_variables_and_the_arrays_size_must_be_as_they_were(jt, lsf, monkeypatch):
    break_(2)
    monkeypatch.setenv("SAMPLE", "liver")
    monkeypatch.setenv("API_TOKEN", SECRET)
    script = '#!/bin/sh\n#BSUB -J fit[1-2]\n: "$API_TOKEN"\njobtape run --job named -- ./work "$SAMPLE"\n'
    job = bsub(lsf, script)
    monkeypatch.setenv("SAMPLE", "lung")
    assert "another value than the job had for SAMPLE" in said(jt("redo", "--dry-run", job, status=None))
    monkeypatch.delenv("SAMPLE")
    assert "needs SAMPLE, which this shell lacks" in said(jt("redo", "--dry-run", "named", status=None))
    monkeypatch.setenv("SAMPLE", "liver")
    assert "taking API_TOKEN from this shell" in said(jt("redo", "--dry-run", "named"))
    Path("shard.py").write_text('import os\nos.environ["LSB_JOBINDEX_END"]\n')
    Path("fit.bsub").write_text(f"{script}python shard.py\n")
    assert "shard.py reads LSB_JOBINDEX_END" in said(jt("redo", "named", status=None))
    assert not is_stored(jt, SECRET) and len(list(lsf.folder.glob("jobs/*"))) == 1


@pytest.mark.slow
def test_slurm_with_accounting_repeats_the_command_line(jt, slurm_with):
    slurm = slurm_with(accounting=True, cgroups=True)
    break_(2)
    Path("fit.sh").write_text('#!/usr/bin/env -S jobtape run -- bash\n./work "$1" "$X" ${#API_TOKEN}\n')
    export = f"--export=ALL,X=5,API_TOKEN={SECRET}"
    job = slurm.run("sbatch", "--parsable", "-a", "1-3%2", "-t3", export, "fit.sh", "a b").strip()
    finish(slurm, job)
    runs()
    shown = said(jt("redo", f"slurm-{job}", "--exclude", "n1", status=1))
    assert "--array=2%2 --exclude=n1 fit.sh 'a b'" in shown and SECRET not in shown
    break_()
    jt("redo", f"{job}_2")
    assert runs() == [f"2 a b 5 {len(SECRET)}"] * 2
    assert tasks(jt, job)["fit.sh.a2"] == ["failed", "failed", "succeeded"] and not is_stored(jt, SECRET)


@pytest.mark.slow
def test_slurm_without_accounting_gives_a_script_what_the_controller_shows(jt, slurm):
    break_(0)
    Path("fit.sh").write_text("#!/bin/sh\n#SBATCH --time=3\n#SBATCH --mem=60\necho $1\n./work\n")
    job = slurm.run(
        "sbatch", "--parsable", "-c2", "-J", "my fit", "-o", "log.%j", "fit.sh", f"--token={SECRET}"
    ).strip()
    finish(slurm, job)
    break_()
    Path("fit.sh").write_text(Path("fit.sh").read_text().replace("time=3", "time=9"))
    again = re.search(r"as job (\d+)", said(jt("redo", f"slurm:{job}")))[1]
    shown = slurm.run("scontrol", "show", "job", again)
    assert all(part in shown for part in ("JobName=my fit", "TimeLimit=00:09:00", "CPUs/Task=2", f"log.{again}"))
    assert runs() == ["0"] * 2 and tasks(jt, job) == {"script": ["failed", "succeeded"]}
    assert SECRET in Path(f"log.{again}").read_text()
    assert not any(SECRET.encode() in jt("logs", f"{job}/script@{number}").stdout for number in (1, 2))


@pytest.mark.slow
def test_grid_engine_has_the_rest_from_the_tapes(jt, sge, monkeypatch):
    break_(2, 3, 5)
    setup = f"export JOBTAPE_STORE={jt.store} JOBTAPE_SPOOL={jt.spool}"
    Path("fit.sh").write_text(f'#$ -N fit -t 1-5\n{setup}\n{JOBTAPE} run -- ./work "$1" "$X"\n')
    options = ("-cwd", "-S", "/bin/bash", "-l", "h_rt=100", "-v", "X=5", "-j", "y", "-o", "log.$JOB_ID.$TASK_ID")
    job = sge.run("qsub", "-terse", *options, "fit.sh", "a b").partition(".")[0]
    wait_for(lambda: not sge.run("qstat"), timeout_s=90)
    runs()
    break_()
    assert "needs X" in said(jt("redo", job, status=None))
    monkeypatch.setenv("X", "5")
    shown = said(jt("redo", job))
    assert "-l h_rt=100" in shown and "-t 2-3 fit.sh 'a b'" in shown and "-t 5 fit.sh 'a b'" in shown
    assert runs() == ["2 a b 5", "3 a b 5", "5 a b 5"] and Path(f"log.{int(job) + 2}.5").exists()
    assert tasks(jt, job)["work.a5"] == ["failed", "succeeded"] and len(jt.json("ls")) == 1


@pytest.mark.parametrize(
    ("line", "script", "expected"),
    [
        ("-c 2 -Hk --mem=1G fit.sh liver", "$1", "--cpus-per-task=2 --hold --no-kill --mem=1G fit.sh liver"),
        ("fit.sh liver 5", 'x "$1" ${2}', "fit.sh liver 5"),
        ("fit.sh work fit.sh", '"$@"', "fit.sh work fit.sh"),
        ("--wrap python x.py", "", "'--wrap=python x.py'"),
        ("fit.sh liver 5", '"$1"', None),
        ("fit.sh  5", '"$1" "$2"', None),
        ("-J my job fit.sh", "", None),
        ("--wrap python x.py -c 2", "", None),
        ("-D /tmp fit.sh", "", None),
        ("--array=1-3", "", None),
    ],
)
def test_a_command_line_without_quotes_is_read_only_where_it_is_plain(fake_command, line, script, expected):
    Path("fit.sh").write_text(f"#!/bin/sh\n{script}\n")
    fake_command("scontrol", "exit 1")
    fake_command("sacct", rf"printf 'User\037\n\037%s\037%s\037\n' {Path.cwd()} '/bin/sbatch {line}'")
    resubmitter = SlurmResubmitter()
    if expected:
        assert str(resubmitter.as_typed(resubmitter.recover("7", True, None, None))) == f"sbatch {expected}"
    else:
        with pytest.raises(Unrecoverable):
            resubmitter.recover("7", True, None, None)


def test_an_unknown_part_of_an_lsf_submission_is_refused(fake_command):
    record = """Job <7>, Project <bio>, Mail <me@lab>, Command <./fit x \\> out>, Share group charged </me>
Sun Jan 10 17:50:11: Submitted from host <login>, to Queue <long>, CWD <$HOME>, Output File (overw
                     rite) <%J.out>, Exclusive Execution, 4 Task(s), Requested Resources <select[mem
                     >10] rusage[a=1,b=2]>, Specified Hosts <n1>, <n2>MORE;
"""
    fake_command("bhist", f"cat <<'END'\n{record.replace('MORE', '')}END")
    resubmitter = LsfResubmitter()
    options = "-P bio -u me@lab -q long -oo %J.out -x -n 4 -R 'select[mem>10] rusage[a=1,b=2]' -m 'n1 n2'"
    assert str(resubmitter.as_typed(resubmitter.recover("7", True, None, None))) == f"bsub {options} './fit x \\> out'"
    fake_command("bhist", f"cat <<'END'\n{record.replace('MORE', ', Checkpoint directory </c>')}END")
    with pytest.raises(Unrecoverable, match="Checkpoint"):
        resubmitter.recover("7", True, None, None)


def test_a_script_reads_what_it_does_not_set():
    text = """#!/bin/bash
# $COMMENT, and it's an apostrophe
OUT=$HOME/$SAMPLE; LR=${LR:-0.1}; export PATH=x:$PATH
for f in *.fq; do awk '{print $NF}' "$f" > "$OUT/it's.$SLURM_JOB_ID.${SEED}"; done
while read -r a b; do echo $a $b \\$ESCAPED; done
if [ -z "$EPOCHS_WANTED" ]; then EPOCHS_WANTED=3; fi; [ -n "$OUT" ]; [ -n "$RUNS" ] || RUNS=${SGE_TASK_ID:-1}
"""
    assert job_script.variables_read(text, scheduler_named("slurm")) == {
        "SAMPLE",
        "LR",
        "SEED",
        "RUNS",
        "EPOCHS_WANTED",
    }


@pytest.mark.parametrize(
    ("text", "store"),
    [
        ('export JOBTAPE_STORE="/a b/"', "/a b"),
        ("#!/usr/bin/env -S jobtape run --store=s3://lab/x -- bash", "s3://lab/x"),
        ("jobtape run \\\n  --store $HOME/tapes -- fit", "{}/home/tapes"),
        ("JOBTAPE_STORE=$PWD/store fit", "{}/store"),
        ("cd out; JOBTAPE_STORE=tapes fit", None),
        ("JOBTAPE_STORE=/scratch/$PROJECT fit", None),
        ("# JOBTAPE_STORE=/old\njobtape run -- fit --store /data", None),
    ],
)
def test_the_store_that_a_script_names(text, store):
    assert job_script.stores_in(text, os.getcwd()) == ([store.format(os.getcwd())] if store else [])


def test_grid_engine_gets_even_runs_and_its_placeholders_back():
    assert [_spell(run) for run in _runs_in([1, 2, 3, 10, 20, 30, 31])] == ["1-3", "10-30:10", "31"]
    assert _as_pattern("/7/fit2.7.2.log", "7", 2) == "/7/fit2.$JOB_ID.$TASK_ID.log"


@pytest.mark.parametrize("line", ["export DB_PASSWORD={}", "fit --token {}", "curl https://me:{}@lab/x"])
def test_no_digest_helps_to_guess_a_secret(line):
    one, other = (f"#!/bin/sh\n{line.format(secret)}\n./work\n" for secret in ("tiger1", SECRET))
    assert job_script.digest_of(one) == job_script.digest_of(other) != job_script.digest_of(f"{one}more")
    assert job_script.has_digest(one, job_script.loose_digest_of(other.replace("\n", ";")))
    assert (job_script.check_of("DB_PASSWORD", "tiger1"), len(job_script.check_of("SAMPLE", "tiger1"))) == ("", 4)


@pytest.mark.slow
def test_an_unrecorded_script_that_fails_again_is_told_its_new_cause(jt, lsf):
    Path("work").write_text("#!/bin/sh\ncat absent.fq\n")
    job = bsub(lsf, "#!/bin/sh\n#BSUB -J fit[1-2]\n#BSUB -o out.%J.%I\n./work\n")
    Path("work").write_text("#!/bin/sh\nno-such-tool\n")
    result = said(jt("redo", job, status=1))
    assert "no-such-tool" in result and "2 tasks" in result and "missing-input" not in result


def exclude(name, need):
    until_us = now_us() + EXCLUDED_FOR_US
    held = HostExclusions(open_catalog(None, None).backend, user_name())
    held.record(Exclusion(name, need, f"it lacks {need}", now_us(), until_us))


@pytest.mark.slow
def test_only_the_faults_that_the_script_would_meet_are_avoided(jt, slurm):
    Path("fit.sh").write_text("#!/bin/sh\n# samtools\njobtape run -- false || /opt/bin/bwa\n")
    job = finish(slurm, slurm.run("sbatch", "--parsable", "fit.sh").strip())
    for need in ("program samtools", "program sh samtools", "gpu"):
        exclude("n1", need), exclude("n2", need)
    exclude("of-another-cluster", None)
    result = jt("redo", "--dry-run", job)
    assert b"--exclude" not in result.stdout and "avoiding" not in said(result)
    exclude("n2", "program bwa")
    result = jt("redo", "--dry-run", job)
    assert b"--exclude=n2 " in result.stdout and "avoiding n2: it lacks program bwa" in said(result)
    result = jt("redo", "--dry-run", job, "--engine-arg=--nodelist=n2")
    assert "still asks for n2 (it lacks program bwa)" in said(result) and "avoiding" not in said(result)


@pytest.mark.slow
def test_a_limit_that_the_job_died_of_is_told_of_and_can_be_raised(jt, slurm):
    hog = f"{sys.executable} -c 'import time; held = b\"x\" * (200 << 20); time.sleep(60)'"
    Path("fit.sh").write_text(f"#!/bin/sh\n#SBATCH --mem-per-cpu=50M -c 2\n[ -e mended ] || jobtape run -- {hog}\n")
    job = finish(slurm, slurm.run("sbatch", "--parsable", "fit.sh").strip())
    assert re.search(r"ran out of memory, .* add --mem \d+M", said(jt("redo", "--dry-run", job)))
    Path("mended").touch()
    result = said(jt("redo", job, "--mem", "400M"))
    assert "--mem-per-cpu=200M" in result and "raises no limit" not in result


@pytest.mark.parametrize(
    ("state", "warning"),
    [
        ("TIMEOUT", "it ran out of time, and redo raises no limit by itself; unless you have, add --time 20m"),
        ("OUT_OF_MEMORY", "unless you have, add a larger --mem"),
        ("NODE_FAIL", "still asks for n3 (it died under this job); to run elsewhere, give another --nodelist"),
    ],
)
def test_what_ended_an_unrecorded_job_is_not_repeated_without_a_word(jt, fake_command, state, warning):
    for name in ("sbatch", "scancel", "squeue", "scontrol", "sinfo"):
        fake_command(name, "true")
    row = f"7 7 {state} 0:0 0:0 None n3 1000 1000 1600 fit {user_name()} /"
    fake_command("sacct", rf"printf '%s\037' {row}; echo")
    assert warning in said(jt("redo", "--dry-run", "slurm:7", "--submit", "sbatch -w n3 work"))
