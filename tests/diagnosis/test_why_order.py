"""Which finding comes first, and which attempt it quotes, once a job has been run again or stopped."""

from tapes import Taping, record

import jobtape
from jobtape._base.units import now_us
from jobtape._format.records import STOPPED, Outcome


def test_the_newest_failure_comes_first_and_its_newest_attempt_is_quoted():
    for age_s, error in [(30, b"sh: 1: bwa: not found"), (20, b"ValueError: row 1"), (10, b"ValueError: row 2")]:
        record(output=error + b"\n", state="failed", age_s=age_s)
    newest, older = jobtape.why("j")
    assert (newest.evidence[0].source, older.cause) == ("j/t@3 stdout", "missing-executable")
    assert "row 2" in newest.summary


def test_a_stop_stands_below_the_failure_that_came_before_it():
    record(task="a", output=b"giving up\n", state="failed", age_s=10)
    stopped = Taping(task="b")
    stopped.tape.finish(Outcome("cancelled", now_us(), signal=15, reason=STOPPED))
    stopped.ship().die()
    assert [finding.tasks for finding in jobtape.why("j")] == [["a"], ["b"]]
