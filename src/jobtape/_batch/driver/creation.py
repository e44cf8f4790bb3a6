"""Makes a driver: for a new batch, for one that is taken over, or in a background process.

A new batch is no job until its last record is written, so a kill on the way leaves its name free.
"""

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from msgspec.structs import replace

from jobtape._base.errors import Error, Refused
from jobtape._base.settings import Location
from jobtape._base.units import now_us
from jobtape._batch.commands.values import Values
from jobtape._batch.driver.driver import Driver
from jobtape._batch.driver.open_batch import HasDriver, Lease, has_driver, refuse_if_hopeless
from jobtape._batch.driver.pacing import Pacer
from jobtape._batch.private.adoption import open_private_folder
from jobtape._batch.private.encryption import KeyFile
from jobtape._batch.private.folder import ROWS_PER_PART, PrivateFolder
from jobtape._batch.private.manifest import BatchOptions, Manifest
from jobtape._format import keys, names, records
from jobtape._format.batches import Batch, TaskTable
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.removal import finish_interrupted
from jobtape._runner.plan import as_pairs
from jobtape._runner.spawning import check_room_for_one
from jobtape._schedulers import engine_named, runs_locally
from jobtape._schedulers.placement import host_name, is_this_host
from jobtape._secrets.detection import hidden_values, mask_command
from jobtape._store.backends.connect import backend_for_writing, create_if_absent
from jobtape._system import descriptors, host
from jobtape._system.own_processes import prepare_own_process, python_command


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
        if catalog.ledger(job_key).batch or any(backend.walk(keys.tasks(job_key))) or catalog.lister.packs(job_key):
            raise HasDriver
        lease = Lease(catalog.ledger(job_key), job)
    except HasDriver:
        advice = f"to run what has not succeeded: jobtape redo {shlex.quote(job)}"
        raise JobExists(f"the job {job} exists; {advice}") from None
    began_us, user, here = now_us(), host.user_name(), host_name()
    batch = Batch(names.new_id(began_us), job, kind, user, here, began_us, manifest.shown_words, len(values.rows))
    private = PrivateFolder(backend, job_key, key_file.ciphers(job_key, batch.id)[0])
    backend.delete([entry.key for entry in backend.walk(private.clear_key_of(""))])  # A killed creator left these.
    has_secret = manifest.has_secret
    for first in range(0, len(values.rows), ROWS_PER_PART):
        rows = values.rows[first : first + ROWS_PER_PART]
        shown, hides_something = manifest.masked_rows(rows)
        has_secret |= hides_something
        if manifest.columns is not None:
            private.put_rows(first, manifest.edition, rows, has_secret)
        roster = TaskTable((values.names or [])[first : first + ROWS_PER_PART], manifest.shown_columns, shown)
        backend.put(keys.roster(job_key, first), [records.encode(roster)])
    private.put_manifest(manifest, has_secret)
    private.put_options(1, options)
    key_file.note_job(url, job_key)
    backend.put(keys.batch(job_key), [records.encode(batch)])
    lease.announce()
    driver = Driver(catalog, private, lease, notify)
    driver.pacers[options.engine] = pacer
    return driver


def take_over(
    catalog: Catalog, job: str, notify: Callable[[str], None], manifest: Manifest | None = None, is_asked: bool = True
) -> Driver:
    """Returns a driver for a job that exists. Raises HasDriver if it has one, and Refused if we cannot be it.

    `is_asked` is False if the user did not ask for the job to be run, but only to wait for it or to stop it.
    """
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
    private = open_private_folder(ledger, catalog.location, is_asked, notify)
    if is_asked and private.manifest().is_fed:
        raise Refused(f"{job} belongs to a workflow manager, which knows what needs to run; run the workflow again")
    private.options(ledger.schedule.last_round)  # If they need another key, the job is refused before it is claimed.
    lease = Lease(ledger, job)
    if manifest:
        private.put_manifest(manifest, manifest.has_secret)
    driver = Driver(catalog, private, lease, notify)
    if ledger.is_finished:
        driver.reopen()
    return driver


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
