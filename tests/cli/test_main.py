"""What a newcomer's wrong calls are told."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("sh train.sh", "to record it: jobtape run -- sh"),
        ("cancel last", "did you mean 'stop'?"),
        ("--store x ls", "options go after the command"),
        ("logs", "name a job, or `last`"),
        ("run --partition gpu -- true", "did you mean '--queue'?"),
        ("logs last -n -3", "'--lines': '-3' is not a whole number from 0 up"),
    ],
)
def test_a_wrong_call_is_offered_the_fix(jt, call, advice):
    assert advice in jt.error(*call.split())


@pytest.mark.parametrize(
    ("program", "advice"), [("fit.py", "Write ./fit.py"), ("ls -l", "quoted as one word"), ("A=1", "env A=1")]
)
def test_a_mistyped_program_is_not_to_be_installed(jt, program, advice):
    Path("fit.py").touch()
    said = jt("run", "--", program, status=127).stderr.decode()
    assert advice in said and "Install" not in said


def test_map_warns_of_what_it_takes_as_typed(jt):
    def doubts(*words):
        return jt("map", "--dry-run", "--", *words).stderr.decode()

    said = doubts("echo", "{1}", ":::", "a", "--on", "slurm")
    assert "--on comes after :::" in said and "{1} is no placeholder" in said
    assert "{%} is GNU parallel's" in doubts("echo", "{%}", ":::", "a")
    assert "{-1} is no placeholder" in doubts("echo", "{1//}", "{-1}", ":::", "a", ":::", "b")
    assert "add --shell" in doubts("echo {} | wc", ":::", "a")
    assert doubts("echo", "--on", "{}", ":::", "-d", "--fast") == ""


def test_a_command_that_needs_no_store_takes_one_all_the_same(jt):
    assert jt.json("cache", "ls", "--store", "elsewhere") == []
