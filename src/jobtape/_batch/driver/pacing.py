"""Decides when an engine is next asked about its launches.

A scheduler that others share gets 12 questions in a driver's first minute, and two a minute after that. Every question
counts, whatever it was for. Submissions and cancels are never put off.
"""

import time

from jobtape._schedulers.interface import Engine

_FIRST_MINUTE_S = 60.0
_QUESTIONS_IN_FIRST_MINUTE = 12
_LATER_QUESTION_S = 30.0
_FIRST_RATIONED_PAUSE_S = 2.0
_NEWS_PAUSE_S = 0.5


class Pacer:
    """Paces the polls of one engine. Its times are those of `time.monotonic`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.polled_at = self._wanted_at = self._allowed_at = float("-inf")
        self._began_at = self._submitted_at = time.monotonic()
        self._cancelled_at: float | None = None
        self._pause_s = 0.0
        self._counted = self._spent = 0

    @property
    def is_rationed(self) -> bool:
        return self.engine.questions_asked > 0

    @property
    def allowed_at(self) -> float:
        """When the ration allows another question."""
        new, self._counted = self.engine.questions_asked - self._counted, self.engine.questions_asked
        if new and self._cancelled_at is None:
            self.spend(new)
        return self._allowed_at if self._cancelled_at is None else float("-inf")

    @property
    def poll_at(self) -> float:
        return max(self._wanted_at, self.allowed_at)

    def spend(self, questions: int) -> None:
        """Counts questions. The fewer that the first minute has left, the further apart they are spread."""
        now, self._spent = time.monotonic(), self._spent + questions
        if (left_s := self._began_at + _FIRST_MINUTE_S - now) > 0:
            left = _QUESTIONS_IN_FIRST_MINUTE - self._spent - (questions > 1)  # The next poll may take two as well.
            self._allowed_at = now + left_s / 2 ** max(left, 0)
        else:
            self._allowed_at = max(self._allowed_at, now) + questions * _LATER_QUESTION_S

    def note_submission(self, is_alone: bool) -> None:
        """Asks for an early poll. `is_alone` if no other launch is live, so that an overdue poll can be dropped."""
        self._submitted_at, self._pause_s = time.monotonic(), 0
        soon = self._submitted_at + _FIRST_RATIONED_PAUSE_S * self.is_rationed
        self._wanted_at = soon if is_alone else min(self._wanted_at, soon)

    def note_cancel(self) -> None:
        """Lifts the ration until the cancelled launches have ended, since the user is waiting for that."""
        self._cancelled_at = time.monotonic()
        self._wanted_at = min(self._wanted_at, self.polled_at + self.engine.least_poll_s)

    def note_poll(self, has_changed: bool, is_cancelling: bool) -> None:
        """Sets the next pause, which grows while nothing changes, and as the last submission ages."""
        self.polled_at, least_s = time.monotonic(), self.engine.least_poll_s
        age_s = self.polled_at - self._submitted_at
        if not is_cancelling:
            self._counted = self._counted if self._cancelled_at is None else self.engine.questions_asked
            self._cancelled_at = None
        if self._cancelled_at is not None and self.is_rationed:
            self._pause_s = min(max(least_s, (self.polled_at - self._cancelled_at) / 2), _LATER_QUESTION_S)
        elif self.is_rationed:
            self._pause_s = min(max(_FIRST_RATIONED_PAUSE_S, age_s), _LATER_QUESTION_S)
        else:
            floor_s = max(least_s, min(age_s / 50, 10 * least_s))
            self._pause_s = floor_s if has_changed else max(floor_s, min(1.3 * self._pause_s, age_s / 10))
            self._pause_s = min(self._pause_s, 30 * least_s)
        self._wanted_at = self.polled_at + self._pause_s

    def expect_news(self) -> None:
        """Asks for a poll soon. A rationed one is put off a little, so that the scheduler has the news by then."""
        self._pause_s = min(self._pause_s, self.engine.least_poll_s)
        soon = time.monotonic() + _NEWS_PAUSE_S if self.is_rationed else self.polled_at + self._pause_s
        self._wanted_at = min(self._wanted_at, soon)
