"""`jobtape.stage`, which copies an input to this node's cache."""

import contextlib
import os
import pathlib
from collections.abc import Iterator

from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import Settings
from jobtape._inputs.progress import progress_display
from jobtape._inputs.spec import CacheSpec, parse_input
from jobtape._inputs.staging import stage_inputs

_NAME = "input"


@contextlib.contextmanager
def stage(
    source: str | os.PathLike[str],
    *,
    unpack: bool = False,
    cache: str | os.PathLike[str] | None = None,
    cache_size: str | int | None = None,
    credentials: str | None = None,
) -> Iterator[pathlib.Path]:
    """Gives the path of a read-only copy of `source` in this node's cache, which stays for the length of the block.

    `source` is a file, a folder or a URL, and may end in `#sha256=HEX`. With `unpack` it is a tar or zip
    file, and the path is the folder of its contents. Raises StagingFailed.
    """
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgument(f"the source must be a path or a URL, not a {type(source).__name__}")
    wanted = parse_input(_NAME, os.fsdecode(source), unpack).filled(str)
    spec = CacheSpec.of(Settings(cache=cache, cache_size=cache_size, credentials=credentials))
    with contextlib.ExitStack() as stack:
        with progress_display([_NAME]) as report:
            staged = stack.enter_context(stage_inputs([wanted], spec, report=report))
        yield pathlib.Path(staged.paths[_NAME])
