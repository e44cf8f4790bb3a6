"""Which round and which launch each task of a batch belongs to. The ledger's entries may be applied in any order."""

import collections
import functools
import itertools
from collections.abc import Iterator

from jobtape._format.batches import Halt, LaunchEnd, LaunchId, LedgerEntry, Round, Submission
from jobtape._format.ranges import RangeMap, spread
from jobtape._format.records import PlaceInBatch


class Schedule:
    def __init__(self) -> None:
        self.submissions: dict[int, Submission] = {}
        self.ends: dict[LaunchId, LaunchEnd] = {}
        self.last_round = 0
        self.size = 0
        self.edition = 1
        self._editions = RangeMap(1)
        self._replanned_in = RangeMap(0)
        self._rounds = RangeMap(0)
        self._launches = RangeMap[LaunchId | None](None)
        self._returned_by = RangeMap[LaunchId | None](None)
        self._ended = collections.Counter[int]()
        self._halts_of_all: list[Halt] = []
        self._halts = RangeMap[Halt | None](None)

    @property
    def edges(self) -> set[int]:
        """The tasks of which it may say something else than of the task before."""
        maps = self._rounds, self._launches, self._returned_by, self._halts, self._editions, self._replanned_in
        return {edge for one in maps for edge in one.edges}

    @property
    def editions(self) -> set[int]:
        """The newest edition, and the older ones that dropped tasks were last listed in."""
        return {self.edition, *(self._editions[edge] for edge in self._editions.edges if edge < self.size)}

    def apply(self, entry: LedgerEntry | Halt) -> None:
        match entry:
            case Round():
                self._want(entry)
            case Submission():
                self._assign(entry)
            case LaunchEnd():
                self._ended[entry.launch[0]] += entry.launch not in self.ends
                self.ends[entry.launch] = entry
                self._returned_by.update(entry.returned, functools.partial(_later, entry.launch))
            case Halt(tasks=None):
                self._halts_of_all.append(entry)
            case Halt():
                self._halts.update(entry.tasks or (), lambda known: max(known or entry, entry, key=_strength))

    def round_of(self, task: int) -> int:
        return self._rounds[task]

    def edition_of(self, task: int) -> int:
        """Returns the last edition that listed a task."""
        return self._editions[task]

    def is_dropped(self, task: int) -> bool:
        return self.edition > 1 and self._editions[task] < self.edition

    def is_outdated(self, task: int, attempt: PlaceInBatch | None) -> bool:
        """Tells whether an attempt came before an edition that wanted its task again, perhaps with another command."""
        submission = self.submissions.get(attempt.submission) if attempt and self.edition > 1 else None
        return submission is not None and submission.round < self._replanned_in[task]

    def launch_of(self, task: int, newest: PlaceInBatch | None = None) -> LaunchId | None:
        """Returns the launch that has a task in its present round, given the place of the task's `newest` attempt.

        That is the launch whose share it was last in, unless another of the same team has tried it or returned it.
        """
        launch = self._launches[task]
        if not launch or self.submissions[launch[0]].round < self.round_of(task):
            return None
        return self._holder(task, launch[0], newest) or launch

    def end_of(self, task: int, newest: PlaceInBatch | None = None) -> LaunchEnd | None:
        """Returns the end of the launch that has a task, unless another of its team may yet run the task."""
        if (launch := self.launch_of(task, newest)) is None:
            return None
        submission = self.submissions[launch[0]]
        may_move = submission.teams and self._ended[launch[0]] < len(submission.launches)
        return None if may_move and not self._holder(task, launch[0], newest) else self.ends.get(launch)

    def tasks_of(self, launch: LaunchId) -> Iterator[int]:
        """Yields a launch's own share."""
        return spread(self.submissions[launch[0]].launches[launch[1]])

    def team_of(self, launch: LaunchId) -> list[LaunchId]:
        return [(launch[0], index) for index in self.submissions[launch[0]].team_of(launch[1])]

    def tasks_open_to(self, launch: LaunchId) -> Iterator[int]:
        """Yields all the tasks that a launch may run, which are those of its team."""
        return itertools.chain.from_iterable(map(self.tasks_of, self.team_of(launch)))

    def live_submissions(self) -> list[Submission]:
        """Returns the submissions that have a launch which has not been seen to end."""
        return [
            submission
            for number, submission in self.submissions.items()
            if any((number, index) not in self.ends for index in range(len(submission.launches)))
        ]

    def is_halted(self, round_number: int) -> bool:
        return any(halt.round >= round_number for halt in self._halts_of_all)

    def halt_of(self, task: int, in_round: int | None = None) -> Halt | None:
        if not self._halts_of_all and self._halts[task] is None:
            return None
        least_round = self.round_of(task) if in_round is None else in_round
        halts = (halt for halt in (*self._halts_of_all, self._halts[task]) if halt and halt.round >= least_round)
        return max(halts, key=_strength, default=None)

    def was_removed(self, task: int) -> bool:
        halt = self._halts[task]
        return bool(halt and halt.is_removal and halt.round >= self.round_of(task))

    def _holder(self, task: int, submission: int, newest: PlaceInBatch | None) -> LaunchId | None:
        if newest and newest.submission == submission:
            return newest.id
        return launch if (launch := self._returned_by[task]) and launch[0] == submission else None

    def _want(self, wanted: Round) -> None:
        self.last_round = max(self.last_round, wanted.number)
        self.size = max([self.size, *(end for _, end in wanted.tasks)])
        self._rounds.update(wanted.tasks, at_least := functools.partial(max, wanted.number))
        if wanted.listed:
            self.edition = at_least(self.edition)
            self._editions.update(wanted.listed, at_least)
            self._replanned_in.update(wanted.tasks, at_least)

    def _assign(self, submission: Submission) -> None:
        if (known := self.submissions.get(submission.number)) is None:
            for index, tasks in enumerate(submission.launches):
                self._launches.update(tasks, functools.partial(_later, (submission.number, index)))
        self.submissions[submission.number] = known if known and known.id else submission


def _later(launch: LaunchId, known: LaunchId | None) -> LaunchId:
    return max(launch, known or launch)


def _strength(halt: Halt) -> tuple[int, bool, bool]:
    return halt.round, halt.is_removal, halt.stop is not None
