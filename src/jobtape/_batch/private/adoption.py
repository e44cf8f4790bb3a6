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
from jobtape._batch.private.folder import ROWS_PER_PART, PrivateFolder, lacks_key, unpack_rows
from jobtape._batch.private.manifest import RUNNER, BatchOptions, Manifest
from jobtape._format import keys
from jobtape._jobs.ledger import Ledger
from jobtape._secrets.detection import mask_command
from jobtape._system.own_processes import python_command


def open_private_folder(
    ledger: Ledger, location: Location, is_asked: bool, notify: Callable[[str], None]
) -> PrivateFolder:
    """Opens a job's private folder, and adopts the job if that is needed and safe."""
    assert ledger.batch
    job, key_file = ledger.batch.job, KeyFile()
    ciphers = key_file.ciphers(ledger.job_key, ledger.batch.id)
    for cipher in ciphers:
        if PrivateFolder(ledger.backend, ledger.job_key, cipher).get("manifest"):
            return PrivateFolder(ledger.backend, ledger.job_key, cipher, [one for one in ciphers if one is not cipher])
    if key_file.has_noted(location.url, ledger.job_key):
        raise Refused(
            f"{job} cannot be run: what this machine stored of it is damaged, or someone has replaced it; "
            f"if you made a new {job} on another machine, append that machine's key file to {key_file.path}"
        )
    private = PrivateFolder(ledger.backend, ledger.job_key, ciphers[0], ciphers[1:])
    if (manifest := private.clear_copy("manifest", Manifest)) is None or keys.key_of(manifest.job) != ledger.job_key:
        raise lacks_key(f"what {job} runs")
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
    schedule, has_secret = ledger.schedule, manifest.has_secret
    spent = [f"assignment.{number}" for number in schedule.submissions]
    for number in range(1, schedule.last_round + 1):
        if options := private.clear_copy(f"terms.{number}", BatchOptions):
            private.put_options(number, options)
            spent += [f"terms.{number}"] * options.may_hold_secret
    firsts = range(0, 0 if manifest.columns is None else schedule.size, ROWS_PER_PART)
    for first in firsts:
        if (packed := private.clear_copy(f"values.{first}", list[bytes])) is None:
            raise lacks_key(f"what {manifest.job} runs")
        rows = unpack_rows(packed)
        has_secret |= manifest.masked_rows(rows)[1]
        private.put_rows(first, rows, has_secret)
    if manifest.runs_calls:
        spent += Transport(private).adopt_clear_calls()
        # The stored command may lead to an earlier release's runner, which would load whatever the store holds.
        manifest = replace(manifest, words=list(map(os.fsencode, python_command(RUNNER))))
    private.put_manifest(manifest, has_secret)
    spent += ["manifest", *(f"values.{first}" for first in firsts)] * has_secret
    private.backend.delete([private.clear_key_of(name) for name in spent])
