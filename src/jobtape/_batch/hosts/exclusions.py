"""What is held against hosts. Each user has their own account of them, which outlasts a job."""

from collections.abc import Collection, Iterable

from jobtape._base.units import now_us
from jobtape._format import keys, records
from jobtape._format.batches import Exclusion, Pardon
from jobtape._store.backends.interface import Backend


class Health:
    """A snapshot of the exclusions that are in force."""

    def __init__(self, backend: Backend, user: str) -> None:
        self._backend = backend
        self._user = user
        self._pardons: dict[str, int] = {}
        self._exclusions: dict[tuple[str, str | None], Exclusion] = {}
        objects = {entry.key: backend.get(entry.key) for entry in backend.walk(keys.nodes(user))}
        for key, data in objects.items():
            if keys.is_pardon(key) and (pardon := records.decode(data, Pardon)):
                self._pardons[pardon.host] = pardon.time_us
        self.consider(filter(None, (records.decode(data, Exclusion) for data in objects.values())))

    @property
    def exclusions(self) -> list[Exclusion]:
        """The newest first."""
        live = (exclusion for exclusion in self._exclusions.values() if exclusion.until_us > now_us())
        return sorted(live, key=lambda exclusion: -exclusion.time_us)

    def consider(self, exclusions: Iterable[Exclusion]) -> list[Exclusion]:
        """Takes in those that are neither over nor forgiven. Returns the ones that are news."""
        news = []
        for one in exclusions:
            if one.until_us > now_us() and one.time_us > self._pardons.get(one.host, 0):
                if (known := self._exclusions.get((one.host, one.need))) is None or known.until_us <= now_us():
                    news.append(one)
                if known is None or known.time_us <= one.time_us:
                    self._exclusions[one.host, one.need] = one
        return news

    def record(self, exclusion: Exclusion) -> None:
        self._backend.put(keys.exclusion(self._user, exclusion.host, exclusion.need), [records.encode(exclusion)])

    def forgive(self, host: str) -> None:
        self._backend.put(keys.pardon(self._user, host), [records.encode(Pardon(host, now_us()))])
        self._backend.delete([keys.exclusion(self._user, *key) for key in self._exclusions if key[0] == host])

    def to_avoid(self, needs: Collection[str] | None, hosts: Collection[str] | None) -> list[Exclusion]:
        """One for each host where a job with these needs, or any job, would meet a fault. One of `hosts` is left."""
        chosen: dict[str, Exclusion] = {}
        for one in self.exclusions:
            applies = needs is None or one.need is None or one.need in needs
            if applies and (not hosts or any(host not in chosen and host != one.host for host in hosts)):
                chosen.setdefault(one.host, one)
        return list(chosen.values())
