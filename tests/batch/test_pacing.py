"""How often a driver asks a scheduler, on a clock that the test moves."""

import itertools
from types import SimpleNamespace

import pytest

from jobtape._batch.driver import pacing


@pytest.mark.parametrize("questions_in_a_poll", [1, 2])
@pytest.mark.parametrize("at_the_start", [1, 5])
@pytest.mark.parametrize("is_eager", [False, True])
def test_the_ration_holds_and_leaves_no_long_silence(monkeypatch, questions_in_a_poll, at_the_start, is_eager):
    now, engine = 0.0, SimpleNamespace(questions_asked=at_the_start, least_poll_s=0.5)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: now))
    pacer, asked = pacing.Pacer(engine), [now] * at_the_start
    pacer.note_submission(is_alone=True)
    while (now := now + 0.25) < 600:
        if is_eager:
            pacer.expect_news()
        if now >= pacer.poll_at:
            engine.questions_asked += questions_in_a_poll
            asked += [now] * questions_in_a_poll
            pacer.note_poll(has_changed=is_eager, is_cancelling=False)
    later = [at for at in asked if at >= 60]
    assert len(asked) - len(later) <= 12
    assert max(sum(start <= at < start + 60 for at in later) for start in later) == 2
    assert max(b - a for a, b in itertools.pairwise(asked)) <= 31 * questions_in_a_poll
