"""What `redo` does about the options of a submission that a scheduler has not kept whole."""

from pathlib import Path

import pytest
from support import JOBTAPE, wait_for

from jobtape._base.errors import Refused
from jobtape._format.launches import Resources
from jobtape._format.records import JobScript, Placement, Start
from jobtape._schedulers.resubmission import Unrecoverable
from jobtape._schedulers.sge.resubmit import GridEngineResubmitter
from jobtape._schedulers.slurm.resubmit import SlurmResubmitter


def from_tapes(script, fake_command, nodes="()"):
    fake_command("sinfo", f"printf '{nodes}'")
    Path("fit.sh").write_text(f"#!/bin/sh\n{script}\n")
    note = JobScript("", str(Path.cwd()), str(Path("fit.sh").resolve()), [])
    return SlurmResubmitter().recover("7", False, note, Start("", "slurm-7", "fit", "run", "", "", 0, [], "", []))


@pytest.mark.parametrize(
    ("script", "nodes", "lost"),
    [
        ("./fit", "()", "--time"),
        ("#SBATCH -t 5\ntrap save USR1", "()", "--signal"),
        ("#SBATCH -t 5\n#SBATCH --signal=B:USR1@60\ntrap save USR1", "()", None),
        ("#SBATCH -t 5\n# trap save USR1", "()", None),
        ("#SBATCH -t 5", r"(amd)\n(intel)", "--constraint"),
        ("#SBATCH -t 5", "", "--constraint"),
        ("#SBATCH -t 5 -C amd", r"(amd)\n(intel)", None),
    ],
)
def test_an_option_that_the_job_needed_and_nothing_kept_is_not_guessed(fake_command, script, nodes, lost):
    resubmitter, submission = SlurmResubmitter(), from_tapes(script, fake_command, nodes)
    assert "lacks any --time, --constraint" in submission.caveat and submission.may_lack_limit
    if lost:
        with pytest.raises(Unrecoverable, match=f"may have needed {lost},"):
            resubmitter.check_options(submission)
    given = Resources(arguments=(f"{lost}=10",) if lost else ())
    resubmitter.check_options(submission._replace(options=resubmitter.changed(submission, given, None)))


def test_a_flag_that_was_cut_short_is_known_and_no_array_is_made_of_a_plain_job():
    resubmitter = SlurmResubmitter()
    submission = resubmitter.typed(
        ["--arr=1-9%2", "--depend", "afterok:5", "--exclusive", "--pars", "fit.sh"], None, "/"
    )
    assert [option.flag for option in submission.options] == ["--array", "--dependency", "--exclusive", "--parsable"]
    assert "--array=3%2" in resubmitter.commands(submission, [3], [], "j")[0].words
    with pytest.raises(Refused, match="was no array"):
        resubmitter.commands(submission, [], [], "j")


def test_altair_s_grid_engine_gives_back_what_only_the_command_line_had(fake_command):
    fields = "jobname fit.sh\nfailed 0\nexit_status 1\ntaskid 1\nsubmit_cmd qsub -cwd -t 1-9 -tc 2 -r y fit.sh"
    fake_command("qacct", f"echo '{'=' * 30}\n{fields}'")
    fake_command("qconf", "echo max_aj_tasks 9")
    note = JobScript("", "/", "/fit.sh", [], options=["-wd", "/"])
    start = Start("", "sge-7", "fit", "run", "", "", 0, [], "", [], placement=Placement("sge", "7"))
    resubmitter = GridEngineResubmitter()
    submission = resubmitter.recover("7", True, note, start)
    assert str(resubmitter.as_typed(submission)) == "qsub -tc 2 -r y -cwd fit.sh" and not submission.caveat


def test_a_further_variable_for_grid_engine_does_not_displace_the_job_s_own():
    resubmitter = GridEngineResubmitter()
    options = resubmitter.overridden(resubmitter.parse(["-v", "SEED"])[0], ["-v", "DEBUG=1"])
    assert resubmitter.exports(options) == ["SEED", "DEBUG=1"]


def test_the_command_that_a_refusal_suggests_has_its_quotes_back(isolated, fake_command):
    Path("fit.sh").write_text("#!/bin/sh\n")
    line = "sbatch -J my long job --comment=two words -c 2 fit.sh liver"
    fake_command("scontrol", "exit 1")
    fake_command("sacct", rf"printf 'User\037\n\037%s\037%s\037\n' {Path.cwd()} '{line}'")
    with pytest.raises(Unrecoverable) as raised:
        SlurmResubmitter().recover("7", True, None, None)
    assert str(raised.value.likely) == "sbatch -J 'my long job' '--comment=two words' -c 2 fit.sh liver"


@pytest.mark.slow
def test_grid_engine_repeats_mail_and_notify_and_names_what_it_may_lack(jt, sge):
    Path("fit.sh").write_text(f"JOBTAPE_STORE={jt.store} JOBTAPE_SPOOL={jt.spool} {JOBTAPE} run -- false\nexit 1\n")
    # The job is never suspended, so no mail is sent.
    options = ("-cwd", "-S", "/bin/bash", "-notify", "-m", "s", "-M", "me@localhost")
    job = sge.run("qsub", "-terse", *options, "fit.sh").strip()
    wait_for(lambda: not sge.run("qstat"), timeout_s=90)
    result = jt("redo", "--dry-run", job)
    assert b" -notify -m s -M me@localhost " in result.stdout and b"lacks any -tc" in result.stderr


@pytest.mark.slow
def test_grid_engine_s_tasks_that_ran_one_at_a_time_do_so_again(jt, sge):
    work = "mkdir turn || touch clash; sleep 1.5; rmdir turn; [ -e mended ] || [ $SGE_TASK_ID = 3 ]"
    Path("fit.sh").write_text(f"JOBTAPE_STORE={jt.store} JOBTAPE_SPOOL={jt.spool} {JOBTAPE} run -- sh -c '{work}'\n")
    job = sge.run("qsub", "-terse", "-cwd", "-S", "/bin/bash", "-t", "1-4", "-tc", "1", "fit.sh").partition(".")[0]
    wait_for(lambda: not sge.run("qstat"), timeout_s=90)
    Path("mended").touch()
    assert b"-hold_jid PREVIOUS_JOB -t 4 fit.sh" in jt("redo", job).stderr and not Path("clash").exists()


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        ("--mem-per-cpu=100M -c 4", "--mem-per-cpu=256M"),
        ("--mem-per-cpu=100M -N 1 -n 1", "--mem-per-cpu=1024M"),
        ("--mem=100M -c 4", "--mem=1024M"),
        ("--mem-per-cpu=100M -n 4", None),
        ("--mem-per-gpu=100M", None),
    ],
)
def test_memory_is_asked_for_as_the_script_does(directives, expected):
    Path("fit.sh").write_text(f"#!/bin/sh\n#SBATCH {directives}\n")
    resubmitter = SlurmResubmitter()
    change = resubmitter.typed(["fit.sh"], None, str(Path.cwd())), Resources(memory_bytes=1 << 30), None
    if expected:
        assert resubmitter.words_of(resubmitter.changed(*change)) == [expected]
    else:
        with pytest.raises(Refused, match=f"give --engine-arg={directives.partition('=')[0]}=SIZE"):
            resubmitter.changed(*change)
