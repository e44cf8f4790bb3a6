"""Makes a driver: for a new batch, for one that is taken over or run again, or in a background process.

A new batch is no job until its last record is written, so a kill on the way leaves its name free. Likewise a new
edition changes nothing that is stored, and counts from the one entry in the ledger that names it and wants its tasks.
"""

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from jobtape._base.errors import Error, Refused
from jobtape._base.settings import Location
from jobtape._base.units import now_us
from jobtape._batch.attempt_index import AttemptIndex
from jobtape._batch.commands.values import Values
from jobtape._batch.driver.driver import Driver
from jobtape._batch.driver.open_batch import HasDriver, Lease, has_driver, refuse_if_hopeless
from jobtape._batch.driver.pacing import Pacer
from jobtape._batch.private.adoption import open_private_folder
from jobtape._batch.private.encryption import KeyFile
from jobtape._batch.private.folder import ROWS_PER_PART, PrivateFolder
from jobtape._batch.private.manifest import BatchOptions, Manifest
from jobtape._format import keys, names, ranges, records
from jobtape._format.batches import Batch, TaskTable
from jobtape._format.records import RUNNING
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.ledger import Ledger
from jobtape._jobs.removal import finish_interrupted
from jobtape._runner.plan import as_pairs
from jobtape._runner.spawning import check_room_for_one
from jobtape._schedulers import engine_named, runs_locally
from jobtape._schedulers.placement import host_name, is_this_host
from jobtape._secrets.detection import hidden_values, mask_command
from jobtape._store.backends.connect import backend_for_writing, create_if_absent
from jobtape._store.backends.interface import StoreMissing
from jobtape._system import descriptors, host
from jobtape._system.own_processes import prepare_own_process, python_command

if TYPE_CHECKING:
    from jobtape._batch.replanning import Replan, Request


class JobExists(Refused):
    pass


def create(
    catalog: Catalog,
    kind: str,
    manifest: Manifest,
    options: BatchOptions,
    values: Values,
    notify: Callable[[str], None],
) -> Driver:
    """Stores a new batch, whose `values` must have their names. Nothing is submitted until the driver takes a step."""
    job, job_key, url = manifest.job, keys.key_of(manifest.job), catalog.location.url
    check_room_for_one()
    pacer = Pacer(engine_named(options.engine))
    refuse_if_hopeless(pacer.engine, options)  # This comes before the job's name is taken.
    backend, key_file = backend_for_writing(catalog.location), KeyFile()
    if create_if_absent(backend, url):
        notify(f"created a store at {url}")
    finish_interrupted(catalog, job_key)
    try:
        if _exists(catalog, job_key):
            raise HasDriver
        lease = Lease(catalog.ledger(job_key), job)
    except HasDriver:
        advice = f"to run what has not succeeded: jobtape redo {shlex.quote(job)}"
        raise JobExists(f"the job {job} exists; {advice}") from None
    began_us, user, here = now_us(), host.user_name(), host_name()
    batch = Batch(names.new_id(began_us), job, kind, user, here, began_us, manifest.shown_words, len(values.rows))
    private = PrivateFolder(backend, job_key, key_file.ciphers(job_key, batch.id)[0])
    backend.delete([entry.key for entry in backend.walk(private.clear_key_of(""))])  # A killed creator left these.
    _store_edition(private, manifest, dict(enumerate(zip(values.names or [], values.rows, strict=True))))
    private.put_options(1, options)
    key_file.note_job(url, job_key)
    backend.put(keys.batch(job_key), [records.encode(batch)])
    lease.announce()
    driver = Driver(catalog, private, lease, notify)
    driver.pacers[options.engine] = pacer
    return driver


def run_again(catalog: Catalog, request: "Request", notify: Callable[[str], None]) -> Driver:
    """Gives a job of `map` the request as a new edition, and returns a driver that has what must run."""
    from jobtape._batch import replanning

    job, job_key = request.manifest.job, keys.key_of(request.manifest.job)
    replanning.check_is_map(ledger := catalog.ledger(job_key), job)
    if ledger.claim.is_alive:
        raise replanning.still_running(job)
    driver = take_over(catalog, job, notify)
    try:
        refuse_if_hopeless(driver.engine(request.options.engine), request.options)
        if not driver.close_ended_launches():
            raise replanning.still_running(job)
        ledger, private, schedule = driver.ledger, driver.private, driver.schedule
        plan = replanning.replan(request, ledger, private, driver.attempt_index, catalog.location)
        catalog.upgrade()  # An older release would run the first edition.
        driver.lease.check()
        ledger.discard_rosters(but=schedule.editions)  # A killed run may have left some under the next number.
        private.discard_editions(but=schedule.editions)
        tasks = dict(zip(plan.places, zip(plan.names, request.values.rows, strict=True), strict=True))
        _store_edition(private, replace(request.manifest, edition=schedule.last_round + 1), tasks)
        driver.lease.check()
        driver.want(plan.wanted, request.options, listed=ranges.gather(tasks))
        batch = replace(driver.batch, command=request.manifest.shown_words, size=schedule.size)
        ledger.backend.put(keys.batch(job_key), [records.encode(batch)])
    except BaseException:
        with contextlib.suppress(Error):
            driver.leave()
        raise
    for line in plan.summary(job):
        notify(line)
    return driver


def plan_again(catalog: Catalog, request: "Request") -> "Replan | None":
    """Returns what `run_again` would run, or None if there is no such job. It leaves the store as it is."""
    from jobtape._batch import replanning

    job, job_key = request.manifest.job, keys.key_of(request.manifest.job)
    try:
        if not (catalog.check() and _exists(catalog, job_key)):
            return None
    except StoreMissing:
        return None
    replanning.check_is_map(ledger := catalog.ledger(job_key), job)
    (index := AttemptIndex(catalog, ledger)).look()
    if ledger.claim.is_alive or any(index.tape(one).state == RUNNING for one in index if one.state == RUNNING):
        raise replanning.still_running(job)
    private = open_private_folder(ledger, catalog.location, True, lambda _: None, is_dry_run=True)
    return replanning.replan(request, ledger, private, index, catalog.location)


def _exists(catalog: Catalog, job_key: str) -> bool:
    has_tapes = any(catalog.backend.walk(keys.tasks(job_key))) or catalog.lister.packs(job_key)
    return bool(has_tapes or catalog.ledger(job_key).batch)


def _store_edition(private: PrivateFolder, manifest: Manifest, tasks: Mapping[int, tuple[str, list[str]]]) -> None:
    """Stores a manifest, with each task's name and values by its place. A place that has no task is left empty."""
    has_secret, size = manifest.has_secret, max(tasks, default=-1) + 1
    for first in range(0, size, ROWS_PER_PART):
        part = [tasks.get(place, ("", [])) for place in range(first, min(first + ROWS_PER_PART, size))]
        masked, hides_something = manifest.masked_rows([row for name, row in part if name])
        has_secret |= hides_something
        if manifest.columns is not None:
            private.put_rows(first, manifest.edition, (row for _, row in part), has_secret)
        in_turn = iter(masked)
        shown = [next(in_turn) if name else [] for name, _ in part]
        roster = TaskTable([name for name, _ in part], manifest.shown_columns, shown)
        private.backend.put(keys.roster(private.job_key, first, manifest.edition), [records.encode(roster)])
    private.put_manifest(manifest, has_secret)


def take_over(
    catalog: Catalog, job: str, notify: Callable[[str], None], manifest: Manifest | None = None, is_asked: bool = True
) -> Driver:
    """Returns a driver for a job that exists. Raises HasDriver if it has one, and Refused if we cannot be it.

    `is_asked` is False if the user did not ask for the job to be run, but only to wait for it or to stop it.
    """
    ledger, private = open_to_run(catalog, job, notify, is_asked)
    lease = Lease(ledger, job)
    if manifest:
        private.put_manifest(manifest, manifest.has_secret)
    driver = Driver(catalog, private, lease, notify)
    if ledger.is_finished:
        driver.reopen()
    return driver


def open_to_run(
    catalog: Catalog, job: str, notify: Callable[[str], None], is_asked: bool = True, is_dry_run: bool = False
) -> tuple[Ledger, PrivateFolder]:
    """Opens a batch, and refuses one that cannot be taken over. A dry run leaves the store as it is."""
    ledger = catalog.ledger(keys.key_of(job))
    backend_for_writing(catalog.location)  # Refuses an export.
    if ledger.batch is None:
        advice = "for a scheduler's array, `ls --indices` lists the tasks to submit"
        raise Refused(f"{job} was not started by `map` or `run --on`, so jobtape cannot run it again; {advice}")
    if ledger.batch.user != host.user_name():
        raise Refused(f"{job} belongs to {ledger.batch.user}, who alone can run it")
    if ledger.claim.is_alive:
        raise has_driver(ledger, job)
    for submission in ledger.schedule.live_submissions():
        engine_named(submission.engine)
        if runs_locally(submission.engine) and not is_this_host(submission.host):
            raise Refused(f"{job} has tasks on {submission.host} itself; carry on there")
    private = open_private_folder(ledger, catalog.location, is_asked, notify, is_dry_run)
    if is_asked and private.manifest(ledger.schedule.edition).is_fed:
        raise Refused(f"{job} belongs to a workflow manager, which knows what needs to run; run the workflow again")
    private.options(ledger.schedule.last_round)  # If they need another key, the job is refused before it is claimed.
    return ledger, private


def make_manifest(
    job: str, words: Sequence[str], options: dict[str, Any], is_shell: bool = False, columns: list[str] | None = None
) -> Manifest:
    options = options | {name: as_pairs(options.get(name)) for name in ("input", "archive")}
    given = {name: one for name, one in options.items() if one or one is False}
    shown = mask_command(words, os.environ)
    manifest = Manifest(job, list(map(os.fsencode, words)), shown, os.getcwdb(), given, is_shell, columns)
    return replace(manifest, secrets=hidden_values(words, shown))


def detach_driver(driver: Driver, location: Location) -> None:
    """Hands the batch to a background process, and returns once that has the job or has failed to take it."""
    driver.leave()
    if not driver.is_done:
        asked = (f"{name}={pacer.engine.questions_asked}" for name, pacer in driver.pacers.items() if pacer.is_rationed)
        command = python_command(__name__, location.url, location.credentials, driver.batch.job, *asked)
        null = subprocess.DEVNULL
        subprocess.run(command, stdin=null, stdout=subprocess.PIPE, stderr=null, start_new_session=True, check=False)


def main() -> NoReturn:
    """Drives a batch in the background.

    Its arguments are the store, its credentials, the job, and ENGINE=N for each engine that has had N questions.
    """
    url, credentials, job, *asked = sys.argv[1:]
    if os.fork() == 0:
        prepare_own_process("jobtape")
        with contextlib.suppress(Error):
            driver = take_over(open_catalog(url, credentials), job, lambda _: None)
            for name, _, questions in (word.partition("=") for word in asked):
                driver.pacer(name).spend(int(questions))
            descriptors.point_at_null(1)
            driver.run()
    os._exit(0)
