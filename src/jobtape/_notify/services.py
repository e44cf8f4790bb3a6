"""Sends a message to a URL, through Apprise. No error from here holds any part of the URL but its scheme."""

import importlib.util
import re
from collections.abc import Sequence
from urllib.parse import unquote

from jobtape._base.errors import Error, InvalidArgument, Refused, install_hint
from jobtape._format.records import FAILED, HUNG, SUCCEEDED

# A service that is given up on may yet deliver the message, and would then get it again.
_ANSWER_WITHIN_S = 50.0
_LEVELS = {FAILED: "failure", HUNG: "failure", SUCCEEDED: "success"}


class Undelivered(Error):
    """A service did not take a message."""


class Service:
    """One destination. Making it loads Apprise, which takes a second, and raises InvalidArgument for a wrong URL."""

    def __init__(self, url: str) -> None:
        require_apprise()
        import apprise

        self.url, self.name = url, f"{url.partition('://')[0]}://…"
        asset = apprise.AppriseAsset(app_id="jobtape", app_desc="jobtape", interpret_emojis=False, async_mode=False)
        self._apprise = apprise.Apprise(asset=asset)
        if not (plugin := apprise.Apprise.instantiate(url, asset=asset)) or not self._apprise.add(plugin):
            hint = "a webhook's begins with json:// or jsons://; " * url.startswith("http")
            raise InvalidArgument(f"Apprise cannot use the URL {self.name}; {hint}see appriseit.com for its form")
        if not re.search("[?&]rto=", url):
            plugin.socket_read_timeout = _ANSWER_WITHIN_S

    def send(self, title: str, body: str, kind: str) -> None:
        """Raises Undelivered."""
        import logging

        import apprise

        said: list[str] = []
        try:
            is_taken = bool(
                self._apprise.notify(
                    body,
                    title,
                    apprise.NotifyType(_LEVELS.get(kind, "warning")),
                    body_format=apprise.NotifyFormat.TEXT,
                    log_callback=lambda entry, _service: said.append(entry.message),
                    log_level=logging.WARNING,
                )
            )
        except Exception as error:  # Its text may hold the URL.
            is_taken, said = False, [type(error).__name__]
        if not is_taken:
            why = f": {self._without_url(said[0])}" if said else ""
            raise Undelivered(f"{self.name} did not take the message{why}")

    def _without_url(self, text: str) -> str:
        rest = self.url.partition("://")[2]
        parts = {part for spelling in (rest, unquote(rest)) for part in re.findall(r"\w{3,}", spelling.lower())}
        words = text.partition("\n")[0].rstrip(".").split()
        return " ".join("***" if "://" in one or any(part in one.lower() for part in parts) else one for one in words)


def require_apprise() -> None:
    if not importlib.util.find_spec("apprise"):
        raise Refused(f"notifications need Apprise; {install_hint('notify')}")


def services_at(urls: Sequence[str]) -> list[Service]:
    return list(map(Service, urls))
