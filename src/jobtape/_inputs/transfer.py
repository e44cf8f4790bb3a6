"""Copying a source into a folder of our own, with retries, resumption and the check of its digest."""

import contextlib
import functools
import hashlib
import os

from jobtape._base.units import count_of
from jobtape._inputs import entry
from jobtape._inputs.errors import StagingFailed, TransientError, source_changed
from jobtape._inputs.progress import FETCHING, UNPACKING, Meter
from jobtape._inputs.source import FILE, FOLDER, Item, Source, version_of
from jobtape._inputs.spec import Input

PAUSES_S = (0.25, 0.5, 1, 2, 4)
_MAX_PAUSE_S = 20


class Retries:
    """Counts failures in a row."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._failures = 0

    def pause_after(self, failure: StagingFailed) -> None:
        """Returns when it is time for another try, or raises if there is to be none."""
        if self._failures == len(PAUSES_S):
            raise StagingFailed(f"{failure} (tried {count_of(self._failures + 1, 'time')})", failure.cause) from None
        pause_s = PAUSES_S[self._failures] * (0.75 + os.urandom(1)[0] / 512)  # Nodes should not come back in step.
        self._failures += 1
        self._meter.advance(0)
        asked_s = failure.retry_after_s if isinstance(failure, TransientError) else 0
        self._meter.cancellation.sleep(min(max(pause_s, asked_s), _MAX_PAUSE_S))
        self._meter.advance(0)


def look(source: Source, wanted: Input, meter: Meter) -> list[Item]:
    retries = Retries(meter)
    while True:
        try:
            items = source.look()
        except TransientError as hiccup:
            retries.pause_after(hiccup)
            continue
        if items[0].kind == FOLDER and (wanted.sha256 or wanted.unpack):
            raise StagingFailed(f"it is a folder, so it {'cannot be unpacked' if wanted.unpack else 'has no sha256'}")
        return items


def size_of(items: list[Item]) -> int:
    return sum(item.size or 0 for item in items)


def transfer(source: Source, items: list[Item], wanted: Input, folder: str, name: str, meter: Meter) -> None:
    """Puts the entry's data in `folder`. Raises StartOver if the source is no longer as `items` says."""
    entry.make_data_folder(folder)
    data = entry.data_path(folder, name)
    top = f"{folder}/archive" if wanted.unpack else data
    meter.begin(FETCHING, size_of(items) or None)
    for item in items:
        path = f"{top}/{item.path}" if item.path else top
        if item.kind == FOLDER:
            os.mkdir(path, 0o700)
        elif item.kind == FILE:
            _copy(source, item, path, wanted.sha256, meter)
        else:
            os.symlink(str(item.version), path)
        meter.advance(0)
    if not wanted.sha256 and _has_changed(source, items):
        raise source_changed()
    if wanted.unpack:
        from jobtape._inputs.archive import unpack

        meter.begin(UNPACKING)
        unpack(top, data, meter.advance)
        os.unlink(top)


def _copy(source: Source, item: Item, path: str, sha256: str | None, meter: Meter) -> None:
    digest, retries, offset = hashlib.sha256(), Retries(meter), 0
    with open(path, "xb", opener=functools.partial(os.open, mode=0o700 if item.is_executable else 0o600)) as file:
        while True:
            began_at = offset
            try:
                with contextlib.closing(source.read(item, offset)) as chunks:
                    for chunk in chunks:
                        file.write(chunk)
                        if sha256:
                            digest.update(chunk)
                        offset += len(chunk)
                        meter.advance(len(chunk))
                break
            except TransientError as hiccup:
                if offset > began_at:
                    retries = Retries(meter)
                else:
                    retries.pause_after(hiccup)
    if sha256 and digest.hexdigest() != sha256:
        raise StagingFailed(f"its sha256 is {digest.hexdigest()}, not {sha256}")
    if item.modified_ns is not None:  # Tools compare the times of a file and its index.
        os.utime(path, ns=(item.modified_ns, item.modified_ns))


def _has_changed(source: Source, items: list[Item]) -> bool:
    if (version := version_of(items)) is None:
        return False
    try:
        return version_of(source.look()) != version
    except StagingFailed:  # A signed URL may have run out meanwhile, which does not spoil what it gave.
        return False
