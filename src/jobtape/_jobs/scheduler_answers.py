"""Asks schedulers about jobs, and reuses their answers for a few seconds, also from one command to the next."""

import collections
import contextlib
import os
import re
import threading
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from jobtape._base.errors import Error, InvalidArgument
from jobtape._base.settings import state_path
from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys, records
from jobtape._schedulers import engine_named, scheduler_named
from jobtape._schedulers.interface import Engine, JobInfo

JOB_ID = r"[1-9][0-9]{0,8}"
FOLLOWERS_DEADLINE_S = 10.0
LONGEST_PAUSE_S = 30.0
"""A follower asks at least this often."""

_RETRY_AFTER_US = 10 * SECOND_US
_KEPT_FOR_US = 60 * SECOND_US


class Patience(NamedTuple):
    """How old an answer may be, and how long the scheduler may take over all its commands.

    An answer that another process got is used only if `is_shared`.
    """

    max_age_s: float = 3.0
    deadline_s: float = 1.7
    is_shared: bool = True


class Answer(msgspec.Struct, frozen=True):
    """What a scheduler said of one job. It `is_complete` unless the scheduler's history could not be read.

    If it did not know the job, `cluster` is the name of the cluster that answered.
    """

    time_us: int
    inquiries: list[JobInfo]
    is_complete: bool = True
    cluster: str | None = None


class Trouble(NamedTuple):
    """Why a scheduler did not answer, when it was last asked, and since when it has not answered."""

    error: Error
    time_us: int
    since_us: int


class _Saved(msgspec.Struct, frozen=True):
    """`variables` is a digest of the scheduler's variables, which may point its commands at another cluster."""

    variables: str
    answers: dict[str, Answer]


class SchedulerAnswers:
    """One process's questions. A scheduler that fails is left alone for a while, and `trouble` says why.

    If it `asks_ahead`, each question also covers the jobs that were wanted lately, since they will be wanted again.
    Unless it `may_ask`, it has no answers.
    """

    def __init__(self, may_ask: bool = True) -> None:
        self._may_ask = may_ask
        self.usual_patience = Patience()
        self.asks_ahead = False
        self._wanted_us: dict[str, dict[str, int]] = collections.defaultdict(dict)
        self.trouble: dict[str, Trouble] = {}
        self._engines: dict[tuple[str, float], Engine] = {}
        self._answers: dict[str, dict[str, Answer]] = collections.defaultdict(dict)
        self._lock = threading.Lock()

    def last(self, scheduler: str, job_id: str) -> Answer | None:
        return self._answers[scheduler].get(job_id)

    def get(self, scheduler: str, ids: Collection[str], patience: Patience) -> dict[str, Answer]:
        """Asks in one go about the jobs that have no recent answer. Raises InvalidArgument if one of `ids` is no id."""
        if not self._may_ask:
            return {}
        with self._lock:
            since_us, known = now_us() - round(patience.max_age_s * SECOND_US), self._answers[scheduler]

            def stale() -> list[str]:
                return [one for one in ids if one not in known or not since_us <= known[one].time_us <= now_us()]

            if patience.is_shared and stale():
                known |= {one: answer for one, answer in _load(scheduler).items() if answer.time_us >= since_us}
            trouble, ahead = self.trouble.get(scheduler), self._wanted_with(scheduler, ids)
            if (unasked := stale()) and not (trouble and now_us() < trouble.time_us + _RETRY_AFTER_US):
                from jobtape._schedulers import commands  # Most readers ask nothing, and start faster without it.

                with commands.within(patience.deadline_s):
                    known |= self._ask(scheduler, [*unasked, *ahead], patience.deadline_s)
                for old in [one for one, answer in known.items() if answer.time_us < now_us() - _KEPT_FOR_US]:
                    del known[old]
                _save(scheduler, known)
            return {one: known[one] for one in set(ids).difference(stale())}

    def _wanted_with(self, scheduler: str, ids: Collection[str]) -> list[str]:
        """Notes that these jobs are wanted, and returns the others to ask about. An element's id is asked alone."""
        if not self.asks_ahead or not all(re.fullmatch(JOB_ID, one) for one in ids):
            return []
        lately = {one: at_us for one, at_us in self._wanted_us[scheduler].items() if at_us > now_us() - _KEPT_FOR_US}
        self._wanted_us[scheduler] = lately | dict.fromkeys(ids, now_us())
        return sorted(lately.keys() - ids)

    def _ask(self, scheduler: str, ids: list[str], deadline_s: float) -> dict[str, Answer]:
        try:
            if (engine := self._engines.get((scheduler, deadline_s))) is None:
                engine = self._engines[scheduler, deadline_s] = engine_named(scheduler, deadline_s)
            found = engine.inquire(ids)
            by_id = collections.defaultdict(list)
            for inquiry in found:
                by_id[inquiry.id].append(inquiry)
            if len(ids) == 1:  # A user may have typed an element's id, which the answer does not repeat.
                by_id[ids[0]] = found
            cluster = None if engine.is_history_down or all(by_id[one] for one in ids) else engine.cluster_name()
        except InvalidArgument:
            raise
        except Error as error:
            before = self.trouble.get(scheduler)
            self.trouble[scheduler] = Trouble(error, now_us(), before.since_us if before else now_us())
            return {}
        self.trouble.pop(scheduler, None)
        return {one: Answer(now_us(), by_id[one], not engine.is_history_down, cluster) for one in ids}


def _path(scheduler: str) -> str:
    return state_path("answers", f"{scheduler}-{keys.key_of(os.uname().nodename)}.json")


def _variables(scheduler: str) -> str:
    prefixes = scheduler_named(scheduler).variable_prefixes
    return keys.key_of(" " * 32 + str(sorted(one for one in os.environ.items() if one[0].startswith(prefixes))))


def _load(scheduler: str) -> dict[str, Answer]:
    with contextlib.suppress(OSError), open(_path(scheduler), "rb") as file:
        if (saved := records.decode(file.read(), _Saved)) and saved.variables == _variables(scheduler):
            return saved.answers
    return {}


def _save(scheduler: str, answers: dict[str, Answer]) -> None:
    # The file only spares the scheduler a question, so any failure to write it is ignored.
    path = _path(scheduler)
    with contextlib.suppress(OSError, UnicodeError):
        if answers:
            data = records.encode(_Saved(_variables(scheduler), answers))
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with open(path, "wb") as file:  # A reader that finds it half written asks the scheduler.
                file.write(data)
