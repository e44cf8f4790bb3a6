"""Finds the job that a REF on the command line names, and completes REFs for the shell."""

import contextlib
import itertools
import os
import shlex

import click

from jobtape._base.errors import Error, NotFound
from jobtape._base.text import say
from jobtape._format import keys
from jobtape._format.names import LAST
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.refs import Selection, parse_ref
from jobtape._store.tape import StoredTape

UNSEEN_SOURCE = "its scheduler's list, and the last 64 KiB of each output file"

_JOBS_COMPLETED = 100


def select(catalog: Catalog, text: str, is_skimmed: bool = False, for_reading: bool = False) -> Selection:
    """Returns what a REF names. If the REF was `last`, it tells the user which job that is."""
    if _is_export(text) and not catalog.skimmed_recorded(keys.key_of(text)):
        raise NotFound(f"{text} is an export; to read its job, give: last --store {shlex.quote(text)}")
    ref = parse_ref(text)
    selection = Selection(catalog, ref, is_skimmed=is_skimmed, for_reading=for_reading)
    if selection.unseen:
        say(f"{selection.unseen.name} has no tape in this store, so this is from {UNSEEN_SOURCE}")
    if ref.job == LAST:
        say(f"last is {selection.job.name}")
    return selection


def open_store_of(text: str | None, store: str | None, credentials: str | None) -> tuple[Catalog, str | None]:
    """Returns the store that a REF is in, and the REF. The path of an export stands for the job that it holds."""
    if text is None or not _is_export(text):
        return open_catalog(store, credentials), text
    catalog = open_catalog(text, credentials)
    if (name := next(catalog.recent_names(), None)) is None:
        raise NotFound(f"{text} holds no job")
    return catalog, name


def _is_export(text: str) -> bool:
    return text.lower().endswith(".zip") and os.path.isfile(text)


def check_was_ready(name: str, tapes: list[StoredTape]) -> None:
    if not any(tape.status.ready for tape in tapes):
        raise NotFound(f"{name} has no mark 'ready': no line has matched a --ready pattern")


def complete_ref(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    with contextlib.suppress(Error):
        catalog = open_catalog(context.params.get("store"), context.params.get("credentials"))
        job, has_task, _task = typed.partition("/")
        if has_task:
            names = [f"{job}/{task.name}" for task in catalog.job(job).tasks]
        else:
            names = [LAST, *itertools.islice(catalog.recent_names(), _JOBS_COMPLETED)]
        return [name for name in names if name.startswith(typed)]
    return []
