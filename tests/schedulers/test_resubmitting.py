"""What `redo` does about the options of a submission that a scheduler has not kept whole."""

from pathlib import Path

import pytest
from support import JOBTAPE, wait_for

from jobtape._format.launches import Resources
from jobtape._format.records import JobScript, Start
from jobtape._schedulers.resubmission import Unrecoverable
from jobtape._schedulers.slurm.resubmit import SlurmResubmitter


def from_tapes(script):
    Path("fit.sh").write_text(f"#!/bin/sh\n{script}\n")
    note = JobScript("", str(Path.cwd()), str(Path("fit.sh").resolve()), [])
    return SlurmResubmitter().recover("7", False, note, Start("", "slurm-7", "fit", "run", "", "", 0, [], "", []))


@pytest.mark.parametrize(
    ("script", "lost"),
    [
        ("./fit", "--time"),
        ("#SBATCH -t 5\ntrap save USR1", "--signal"),
        ("#SBATCH -t 5\n#SBATCH --signal=B:USR1@60\ntrap save USR1", None),
        ("#SBATCH -t 5\n# trap save USR1", None),
    ],
)
def test_an_option_that_the_job_needed_and_nothing_kept_is_not_guessed(isolated, script, lost):
    resubmitter, submission = SlurmResubmitter(), from_tapes(script)
    assert "lacks any --time, --constraint" in submission.caveat
    if lost:
        with pytest.raises(Unrecoverable, match=f"may have needed {lost},"):
            resubmitter.check_options(submission)
    given = Resources(arguments=(f"{lost}=10",) if lost else ())
    resubmitter.check_options(submission._replace(options=resubmitter.changed(submission, given, None)))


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
