"""The errors that jobtape raises, and ways to word and outlast them. Each message is one line that names the cause."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator

_REPEAT_AFTER_S = 60.0


class Error(Exception):
    """The base of every error that jobtape raises."""


class InvalidArgument(Error, ValueError):
    """A name, size, reference or setting is not well formed."""


class NotFound(Error, LookupError):
    """The store is readable, and holds no such job, task, attempt, stream or mark."""


class Refused(Error):
    """Going on would be unsafe, and trying again will not help."""


class StoreUnavailable(Error):
    """The store cannot be read or written now. Trying again may help."""


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """Returns a clause that suggests the nearest known names, or an empty text if none is near."""
    import difflib

    wrong, names = wrong.casefold(), {name: name.casefold() for name in known}
    folded = dict.fromkeys(names.values())
    closest = difflib.get_close_matches(wrong, folded) or [name for name in folded if wrong in name][:3]
    near = [name for match in closest for name in names if names[name] == match][:3]
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""


def install_hint(extra: str) -> str:
    """Returns a clause that gives the command to install an extra into the Python that is running.

    The command names the extra's own packages, since jobtape itself is on no package index.
    """
    import importlib.metadata
    import importlib.util
    import shlex

    python = shlex.quote(sys.executable)
    # An environment that uv made has no pip.
    install = f"{python} -m pip install" if importlib.util.find_spec("pip") else f"uv pip install --python {python}"
    try:
        requirements = importlib.metadata.requires("jobtape") or []
    except importlib.metadata.PackageNotFoundError:
        return f"to get it, run in jobtape's checkout: {install} '.[{extra}]'"
    packages = [line.partition(";")[0] for line in requirements if line.endswith(f"extra == '{extra}'")]
    return f"to get it, run: {install} {shlex.join(packages)}"


def describe(error: BaseException) -> str:
    """Returns an error's cause in one line, without Python's `[Errno N]`."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Outage:
    """Lets a polling loop outlast a failing store or scheduler, and reports one error a minute at most."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._notified_at = float("-inf")

    @contextlib.contextmanager
    def tolerate(self) -> Iterator[None]:
        try:
            yield
        except StoreUnavailable as error:
            self.note(error)

    def note(self, error: Error) -> None:
        if time.monotonic() > self._notified_at + _REPEAT_AFTER_S:
            self._notify(f"{error}; still trying")
            self._notified_at = time.monotonic()
