"""What a recorder does for the store now and then, once its own tape is safe, so that files stay few with no gc.

It joins its job's small packs, and folds its user's loose entries into a page. Many recorders may end together, so each
takes a bounded share, chosen at random.
"""

import contextlib
import random
import time

from jobtape._base.errors import Error, NotFound
from jobtape._base.settings import Location
from jobtape._format import keys
from jobtape._format.packs import MAX_TAPE_BYTES
from jobtape._format.records import Start
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.survey import footprint_of
from jobtape._store import packing
from jobtape._store.backends.interface import Entry
from jobtape._store.listing import SMALL_PACK_BYTES
from jobtape._store.recent import ENTRIES_IN_A_PAGE, Footprint, RecentEntry, Rows, UnusablePage

_FEWEST_PACKS, _MOST_PACKS = 8, 64
_FEWEST_ENTRIES, _MOST_ENTRIES = 16, 128
_READING_JOBS_S = 0.5


def tidy_after(location: Location, start: Start) -> None:
    """Never raises for the store's sake, since the next recorder or gc will do what this one could not."""
    with contextlib.suppress(Error, packing.SourceGone):
        catalog, job_key = Catalog(location), keys.key_of(start.job)
        if packs := packs_to_join(catalog.lister.packs(job_key)):
            packing.repack(catalog.backend, catalog.lister, job_key, packs, {})
    with contextlib.suppress(Error):
        fold_index(Catalog(location), keys.key_of(start.user))


def packs_to_join(packs: list[Entry]) -> list[Entry]:
    """Picks the smallest packs. One joins only if the rest are half its size, so that a tape is copied few times."""
    chosen: list[Entry] = []
    size = 0
    for pack in sorted(random.sample(packs, min(len(packs), _MOST_PACKS)), key=lambda pack: pack.size):
        if size + pack.size > SMALL_PACK_BYTES or (len(chosen) >= _FEWEST_PACKS and pack.size > 2 * size):
            break
        chosen.append(pack)
        size += pack.size
    return chosen if len(packs) >= _FEWEST_PACKS and len(chosen) > 1 else []


def fold_index(catalog: Catalog, user_key: str) -> None:
    user = catalog.index.of(user_key)
    if len(user.loose) < _FEWEST_ENTRIES:
        return
    entries = random.sample(list(user.loose), min(len(user.loose), _MOST_ENTRIES))
    deadline = time.monotonic() + _READING_JOBS_S
    only = {entry.job_key: entry for entry in entries if sum(one.job_key == entry.job_key for one in entries) == 1}
    rows: Rows = dict.fromkeys(entries)
    rows |= {entry: _footprint_if_single(catalog, entry) for entry in only.values() if time.monotonic() < deadline}
    old_keys = [user.loose[entry] for entry in entries]
    for page in sorted(user.pages, key=lambda page: page.size):
        if page.size < ENTRIES_IN_A_PAGE and len(rows) < ENTRIES_IN_A_PAGE:
            with contextlib.suppress(UnusablePage):
                # Two copies of an entry may disagree, and then neither is believed.
                theirs = user.rows_in(page)
                rows |= {one: found if rows.get(one, found) == found else None for one, found in theirs.items()}
                old_keys.append(page.key)
    user.replace(old_keys, rows)


def _footprint_if_single(catalog: Catalog, entry: RecentEntry) -> Footprint | None:
    """Returns the footprint of a job that is one packed tape. A larger job would take too long to read here."""
    folder = keys.job(entry.job_key)  # `TapeLister.places` would list each loose task of a large array.
    listed = [folder + name for name in catalog.backend.names(folder)] if entry.task_key else []
    packs = list(filter(None, map(keys.parse_pack, listed)))
    if len(packs) != 1 or packs[0].size > MAX_TAPE_BYTES or keys.tasks(entry.job_key) in listed:
        return None
    with contextlib.suppress(NotFound):  # It is being removed.
        job = catalog.load_recorded(entry.job_key)
        return footprint_of(job, is_tidy=True) if job and len(job.tapes) == 1 else None
    return None
