"""What an attempt learns from the store before it starts."""

import pytest
from tapes import record

import jobtape
from jobtape._base.units import now_us
from jobtape._runner import plan
from jobtape._runner.admission import admit


@pytest.mark.parametrize("is_packed", [False, True])
def test_attempts_keep_their_true_order_on_a_host_whose_clock_is_slow(jt, is_packed):
    record("j", "t", b"first\n", "failed", age_s=-60)
    if is_packed:
        jt("gc")
    jt("run", "--job", "j", "--task", "t", "--", "echo", "second")
    assert jt.json("show", "j")["state"] == "succeeded"
    assert [jt("logs", f"j/t@{number}").stdout for number in (1, 2)] == [b"first\n", b"second\n"]


def test_a_third_attempt_on_a_still_slower_host_comes_last(jt, monkeypatch):
    for age_s, state in [(0, "failed"), (60, "failed"), (120, "succeeded")]:
        monkeypatch.setattr(plan, "now_us", lambda age_s=age_s: now_us() - age_s * 1_000_000)
        order_us = admit(plan.make_plan("run", ["prog"], "prog", job="j", task="t"))[0].start.order_us
        record("j", "t", b"%d" % age_s, state, age_s, order_us=order_us)
    (task,) = jobtape.Store().job("j").tasks()
    assert (task.state, [tape.read().data for tape in task.attempts()]) == ("succeeded", [b"0", b"60", b"120"])
