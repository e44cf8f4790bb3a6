"""Which round and which launch each task of a batch belongs to. The ledger's entries may be applied in any order."""

import functools
from collections.abc import Iterator

from jobtape._format.batches import Halt, LaunchEnd, LaunchId, LedgerEntry, Round, Submission
from jobtape._format.ranges import RangeMap, spread


class Schedule:
    def __init__(self) -> None:
        self.submissions: dict[int, Submission] = {}
        self.ends: dict[LaunchId, LaunchEnd] = {}
        self.last_round = 0
        self.size = 0
        self._rounds = RangeMap(0)
        self._launches = RangeMap[LaunchId | None](None)
        self._halts_of_all: list[Halt] = []
        self._halts = RangeMap[Halt | None](None)

    @property
    def edges(self) -> set[int]:
        """The tasks of which it may say something else than of the task before."""
        return {*self._rounds.edges, *self._launches.edges, *self._halts.edges}

    def apply(self, entry: LedgerEntry | Halt) -> None:
        match entry:
            case Round():
                self._want(entry)
            case Submission():
                self._assign(entry)
            case LaunchEnd():
                self.ends[entry.launch] = entry
            case Halt(tasks=None):
                self._halts_of_all.append(entry)
            case Halt():
                self._halts.update(entry.tasks or (), lambda known: max(known or entry, entry, key=_strength))

    def round_of(self, task: int) -> int:
        return self._rounds[task]

    def launch_of(self, task: int) -> LaunchId | None:
        """Returns the launch that a task was last given to in its present round."""
        launch = self._launches[task]
        return launch if launch and self.submissions[launch[0]].round >= self.round_of(task) else None

    def tasks_of(self, launch: LaunchId) -> Iterator[int]:
        return spread(self.submissions[launch[0]].launches[launch[1]])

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

    def _want(self, wanted: Round) -> None:
        self.last_round = max(self.last_round, wanted.number)
        self.size = max([self.size, *(end for _, end in wanted.tasks)])
        self._rounds.update(wanted.tasks, functools.partial(max, wanted.number))

    def _assign(self, submission: Submission) -> None:
        if (known := self.submissions.get(submission.number)) is None:
            for index, tasks in enumerate(submission.launches):
                self._launches.update(tasks, functools.partial(_later, (submission.number, index)))
        self.submissions[submission.number] = known if known and known.id else submission


def _later(launch: LaunchId, known: LaunchId | None) -> LaunchId:
    return max(launch, known or launch)


def _strength(halt: Halt) -> tuple[int, bool, bool]:
    return halt.round, halt.is_removal, halt.stop is not None
