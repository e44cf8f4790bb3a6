"""Opens a batch's private folder for a driver that takes the batch over.

A job that has nothing under this user's keys was made on a machine with another key, or by a release that encrypted
nothing. Taking it over *adopts* it: its clear objects are encrypted with our key, and drivers, workers and runners then
read only that. So this module alone decides whether clear objects can be trusted:

- They never are if this machine has encrypted the job before, since someone must then have stripped it.
- In a folder, each must be a file of this user's that nobody else can write.
- In a bucket nothing shows who wrote them. Commands are adopted only if the user asks to run them, and pickles never.
"""

import os
import shlex
from collections.abc import Callable

from msgspec.structs import replace

from jobtape._base.errors import Refused
from jobtape._base.settings import Location
from jobtape._base.text import printable
from jobtape._batch.private.call_transport import Transport
from jobtape._batch.private.encryption import KeyFile
from jobtape._batch.private.folder import (
    ROWS_PER_PART,
    PrivateFolder,
    lacks_key,
    manifest_name,
    unpack_rows,
    values_name,
)
from jobtape._batch.private.manifest import RUNNER, BatchOptions, Manifest
from jobtape._format import keys
from jobtape._jobs.ledger import Ledger
from jobtape._secrets.detection import mask_command
from jobtape._system.own_processes import python_command


class _ClearCopies(PrivateFolder):
    """Reads the clear objects of a job that is not adopted. Nothing that it gives may be run."""

    def get(self, name: str) -> bytes | None:
        return self.backend.get(self.clear_key_of(name))


def open_private_folder(
    ledger: Ledger, location: Location, is_asked: bool, notify: Callable[[str], None], is_dry_run: bool = False
) -> PrivateFolder:
    """Opens a job's private folder, and adopts the job if that is needed and safe. A dry run writes nothing."""
    assert ledger.batch
    job, key_file, newest = ledger.batch.job, KeyFile(), manifest_name(ledger.schedule.edition)
    ciphers = key_file.ciphers(ledger.job_key, ledger.batch.id)
    for cipher in ciphers:
        if PrivateFolder(ledger.backend, ledger.job_key, cipher).get(newest):
            return PrivateFolder(ledger.backend, ledger.job_key, cipher, [one for one in ciphers if one is not cipher])
    if key_file.has_noted(location.url, ledger.job_key):
        raise Refused(
            f"{job} cannot be run: what this machine stored of it is damaged, or someone has replaced it; "
            f"if you made a new {job} on another machine, or ran its `map` again there, "
            f"append that machine's key file to {key_file.path}"
        )
    private = PrivateFolder(ledger.backend, ledger.job_key, ciphers[0], ciphers[1:])
    if (manifest := private.clear_copy(newest, Manifest)) is None or keys.key_of(manifest.job) != ledger.job_key:
        raise lacks_key(f"what {job} runs")
    if is_dry_run:
        return _ClearCopies(ledger.backend, ledger.job_key, ciphers[0])
    if location.is_remote:
        _check_unproven(manifest, is_asked, notify)
    _adopt(private, manifest, ledger)
    key_file.note_job(location.url, ledger.job_key)
    return private


def _check_unproven(manifest: Manifest, is_asked: bool, notify: Callable[[str], None]) -> None:
    job, command = manifest.job, shlex.join(mask_command(list(map(os.fsdecode, manifest.words)), os.environ))
    if manifest.runs_calls:
        raise Refused(f"nothing shows who wrote the calls of {job}, so they are not loaded; run them as a new job")
    if not is_asked:
        raise Refused(f"no key here shows who wrote it; if you trust it, run: jobtape redo {shlex.quote(job)}")
    notify(f"no key here shows who wrote {job}, which runs: {printable(command)}")


def _adopt(private: PrivateFolder, manifest: Manifest, ledger: Ledger) -> None:
    """Encrypts a job's clear objects. The manifest is written last and they are deleted after it, so a kill is safe."""
    schedule = ledger.schedule
    spent = [f"assignment.{number}" for number in schedule.submissions]
    for number in range(1, schedule.last_round + 1):
        if options := private.clear_copy(f"terms.{number}", BatchOptions):
            private.put_options(number, options)
            spent += [f"terms.{number}"] * options.may_hold_secret
    for edition in schedule.editions - {schedule.edition}:
        if (older := private.clear_copy(manifest_name(edition), Manifest)) is None:
            raise lacks_key(f"what {manifest.job} ran before")
        spent += _adopt_edition(private, older, ledger)
    if manifest.runs_calls:
        spent += Transport(private).adopt_clear_calls()
        # The stored command may lead to an earlier release's runner, which would load whatever the store holds.
        manifest = replace(manifest, words=list(map(os.fsencode, python_command(RUNNER))))
    spent += _adopt_edition(private, manifest, ledger)
    private.backend.delete([private.clear_key_of(name) for name in spent])


def _adopt_edition(private: PrivateFolder, manifest: Manifest, ledger: Ledger) -> list[str]:
    """Encrypts a manifest and its values, and returns the names of their clear copies if those hold a secret."""
    schedule, edition, has_secret = ledger.schedule, manifest.edition, manifest.has_secret
    size = 0 if manifest.columns is None else schedule.size
    firsts = sorted({task - task % ROWS_PER_PART for task in range(size) if schedule.edition_of(task) == edition})
    for first in firsts:
        if (packed := private.clear_copy(values_name(first, edition), list[bytes])) is None:
            raise lacks_key(f"what {manifest.job} runs")
        rows = unpack_rows(packed)
        own = [row for task, row in enumerate(rows, first) if schedule.edition_of(task) == edition]
        has_secret |= manifest.masked_rows(own)[1]
        private.put_rows(first, edition, rows, has_secret)
    private.put_manifest(manifest, has_secret)
    return [manifest_name(edition), *(values_name(first, edition) for first in firsts)] * has_secret
