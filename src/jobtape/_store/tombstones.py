"""Reads what `rm` leaves behind, by which a tape that was removed is told from one that is lost or has moved."""

from collections.abc import Collection

from jobtape._format import keys, records
from jobtape._format.names import time_of_id
from jobtape._format.records import Tombstone
from jobtape._store.backends.interface import Backend

_MOST_LOOKED_UP = 8


def removed_us(backend: Backend, job_key_or_id: str) -> int:
    """Returns when a job or an attempt was removed, or 0 if it has no tombstone."""
    tombstone = records.decode(backend.get(keys.tombstone(job_key_or_id)), Tombstone)
    return tombstone.time_us if tombstone else 0


def removed_among(backend: Backend, job_key: str, prefixes: Collection[str]) -> set[str]:
    """Returns those of a job's tapes that a tombstone covers."""
    job_removed_us = removed_us(backend, job_key) if prefixes else 0
    found = {prefix for prefix in prefixes if time_of_id(keys.id_in(prefix)) <= job_removed_us}
    others = [prefix for prefix in prefixes if prefix not in found]
    if len(others) > _MOST_LOOKED_UP:
        listed = {keys.REMOVED + name for name in backend.names(keys.REMOVED)}
        others = [prefix for prefix in others if keys.tombstone(keys.id_in(prefix)) in listed]
    return found | {prefix for prefix in others if removed_us(backend, keys.id_in(prefix))}
