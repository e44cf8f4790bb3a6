"""Keeping answers, and not waiting for slow ones."""

import threading

import pytest
from support import wait_for
from tapes import record

from jobtape._base.errors import NotFound
from jobtape._base.settings import Settings
from jobtape._jobs.catalog import Catalog
from jobtape._web import shared_store
from jobtape._web.shared_store import StaleCache


def test_the_least_recently_used_goes_first_and_errors_are_not_kept():
    kept = StaleCache(lambda _: 1000, capacity=2)
    with pytest.raises(NotFound):
        kept.get("a", shared_store._removed)
    asked = [kept.get(key, lambda _, number=number: number) for number, key in enumerate("abacab")]
    assert asked == [0, 1, 0, 3, 0, 5]


def test_a_slow_answer_is_given_stale_while_it_is_made_again(monkeypatch):
    monkeypatch.setattr(shared_store, "_WORTH_WAITING_S", -1)
    monkeypatch.setattr(shared_store, "_MOST_STALE_S", 0)
    kept, may_finish = StaleCache(lambda _: 0, capacity=1), threading.Event()
    assert kept.get("key", lambda _: "old") == kept.get("key", lambda _: may_finish.wait() and "new") == "old"
    may_finish.set()
    wait_for(lambda: kept.get("key", lambda before: before) == "new")


def test_a_hurried_listing_passes_over_a_job_that_is_slow_to_read(monkeypatch):
    record("quick")
    record("slow")
    load, may_finish = Catalog.load, threading.Event()

    def held_load(catalog, job_key, **options):
        return (job_key.startswith("quick") or may_finish.wait()) and load(catalog, job_key, **options)

    monkeypatch.setattr(Catalog, "load", held_load)
    monkeypatch.setattr(shared_store, "_HURRIED_S", 0.01)
    jobs = shared_store.SharedStore(Catalog(Settings().location()))

    def names():
        return [summary and summary["job"] for _, summary in jobs.summaries(is_hurried=True)]

    wait_for(lambda: names() == [None, "quick"])
    may_finish.set()
    wait_for(lambda: names() == ["slow", "quick"])
