"""The options `--notify` and `--notify-on`, and how commands act on them.

A command's function never gets their values, so they cannot reach a plan, a manifest or a scheduler's script.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import click

from jobtape._base.errors import InvalidArgument, Refused
from jobtape._base.settings import NOTIFY_VARIABLE, Location, NotifyPolicy, Settings, store_flag
from jobtape._base.text import say
from jobtape._format.records import Start
from jobtape._system import host

if TYPE_CHECKING:
    from jobtape._notify.link import NotifierLink

_RANKS_THAT_WATCH = 4


def given_settings() -> Settings:
    """Returns the settings, with this command's `--notify` and `--notify-on`."""
    meta = click.get_current_context().meta
    return Settings(notify=meta.get("notify"), notify_on=meta.get("notify_on"))


def read_policy(is_passed_on: bool = False) -> NotifyPolicy | None:
    """Returns whom this command is to tell, if anyone. Unless it `is_passed_on`, the variable leaves the environment.

    A flag that cannot work is refused. A setting that cannot work is only mentioned, since it must not stop a job.
    """
    context = click.get_current_context()
    words = context.params.get("refs") or (context.params.get("command") or context.params.get("words") or ())[:1]
    if context.meta.get("notify") and any(re.match(r"\w+://", word) for word in words):  # A tape would have it.
        raise InvalidArgument("--notify takes one URL; repeat it for each, or put them all in one pair of quotes")
    if "policy" not in context.meta:
        context.meta["policy"] = _checked_policy(context.meta.get("notify"), context.meta.get("notify_on"))
    if not is_passed_on:
        os.environ.pop(NOTIFY_VARIABLE, None)
    policy: NotifyPolicy | None = context.meta["policy"]
    return policy


def _checked_policy(urls: tuple[str, ...] | None, on: str | None) -> NotifyPolicy | None:
    settings = given_settings()
    try:
        if (policy := settings.notify()).urls:
            from jobtape._notify.services import require_apprise, services_at

            require_apprise()
            if urls and os.isatty(2):  # Somebody has just typed it, so it is worth the second that a check takes.
                services_at(urls)
    except (Refused, InvalidArgument) as error:
        if urls or on:
            raise
        say(f"no message will be sent: {error}")
        return None
    return policy if policy.urls else None


@contextlib.contextmanager
def notifying(location: Location, jobs: Iterable[str]) -> Iterator[None]:
    """Has a notifier follow each job from now until its end, whether or not that comes within the block."""
    links = [_link(location, job, policy) for job in dict.fromkeys(jobs)] if (policy := read_policy()) else []
    yield
    for link in links:
        link.let_go()


class RunNotifier:
    """Starts a notifier for `run` only once there may be something to tell, so that most jobs never pay for one."""

    def __init__(self, location: Location, start: Start, policy: NotifyPolicy) -> None:
        self._location, self._start, self._policy = location, start, policy
        self._link: NotifierLink | None = None
        outer = os.environ.get(host.REF_VARIABLE)
        self._is_inner = outer is not None and outer.startswith(f"{start.job}/")
        # The setting would otherwise send a message for each task of a batch that calls `run`.
        self._is_muted = outer is not None and not self._is_inner and not click.get_current_context().meta.get("notify")

    def after_stall(self) -> None:
        if (self._rank or 0) < _RANKS_THAT_WATCH:
            self.start_notifier()

    def after_end(self, status: int) -> None:
        """A success is left to the outermost tape or the first rank. No element of an array knows of the others'."""
        place = self._start.placement
        is_leader = not (self._is_inner or self._rank or (place and place.array_index is not None))
        if status or (self._policy.tells_of_end and is_leader):
            self.start_notifier(has_failed=bool(status))
        if self._link:
            self._link.let_go()

    @property
    def _rank(self) -> int | None:
        from jobtape._jobs.stacks import rank_of

        return rank_of(self._start)

    def start_notifier(self, has_failed: bool = False) -> None:
        if not (self._link or self._is_muted):
            self._link = _link(self._location, self._start.job, self._policy, self._start, has_failed)


def _link(
    location: Location, job: str, policy: NotifyPolicy, start: Start | None = None, has_failed: bool = False
) -> "NotifierLink":
    from jobtape._notify.link import NotifierLink, Order

    flag = store_flag(click.get_current_context().params.get("store") and location.url)
    return NotifierLink(Order(location, flag, policy, job, start, has_failed))
