"""The hosts that a batch's tasks could run on, as their engine last told."""

import time
from collections.abc import Callable

from jobtape._base.errors import Refused
from jobtape._batch.private.manifest import Terms
from jobtape._schedulers.interface import Engine, Unanswered

_HOLDS_S = 300.0


class EligibleHosts:
    def __init__(self, terms: Callable[[int], Terms], engine: Callable[[str], Engine]) -> None:
        self._terms, self._engine = terms, engine
        self._seen: dict[int, tuple[float, list[str] | None]] = {}

    def of_round(self, round_number: int) -> list[str] | None:
        """None if there is no telling."""
        seen_at, hosts = self._seen.get(round_number, (float("-inf"), None))
        if time.monotonic() > seen_at + _HOLDS_S:
            terms = self._terms(round_number)
            try:
                hosts = self._engine(terms.engine).hosts(terms.resources)
            except (Unanswered, Refused):  # An earlier round's engine may be out of reach.
                return hosts
            hosts = [name for name in hosts or () if name not in terms.resources.exclude] or None
            self._seen[round_number] = time.monotonic(), hosts
        return hosts
