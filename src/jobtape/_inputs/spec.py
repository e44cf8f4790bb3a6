"""What is to be staged, and where. This is checked when a job is planned, so it imports nothing heavy."""

import os
import re
from collections.abc import Callable, Iterable

import msgspec

from jobtape._base.errors import InvalidArgument, describe
from jobtape._base.settings import CLOUDS, Settings, parse_from
from jobtape._base.text import is_utf8
from jobtape._secrets.detection import mask_source

WEB_SCHEMES = ("http", "https")


class CacheSpec(msgspec.Struct, frozen=True):
    """Where the cache is, and how to sign in to sources. A `max_bytes` of None is a quarter of the free disk."""

    path: str
    max_bytes: int | None = None
    credentials: str = "env"

    @classmethod
    def of(cls, settings: Settings) -> "CacheSpec":
        return cls(settings.cache(), settings.cache_size(), settings.location().credentials)


class Input(msgspec.Struct, frozen=True, omit_defaults=True):
    """One input of a task. `source` is a URL or an absolute path and may hold credentials, so show only `masked`.

    A source with placeholders stays as typed, and `base` is the folder that it may turn out to be relative to.
    """

    name: str
    source: str
    sha256: str | None = None
    unpack: bool = False
    base: str | None = None

    @property
    def scheme(self) -> str | None:
        return _scheme_of(self.source)

    @property
    def masked(self) -> str:
        return mask_source(self.source)

    def filled(self, fill: Callable[[str], str]) -> "Input":
        """Returns this input with its placeholders replaced by `fill`. Raises InvalidArgument."""
        if self.base is None:
            return self
        source, sha256 = _split_digest(fill(self.source))
        return _resolve(self.name, source, sha256 if self.sha256 is None else fill(self.sha256), self.unpack, self.base)

    def __repr__(self) -> str:
        return f"<Input {self.name}={self.masked}>"


def parse_inputs(inputs: Iterable[str] = (), archives: Iterable[str] = ()) -> list[Input]:
    """Parses the values of `--input` and `--archive`. It opens no source, since only the nodes may see them."""
    parsed = [parse_from("--input", lambda text: _parse_pair(text, False), one) for one in inputs]
    parsed += [parse_from("--archive", lambda text: _parse_pair(text, True), one) for one in archives]
    seen = set()
    for one in parsed:
        if one.name.lower() in seen:  # Some file systems fold case.
            raise InvalidArgument(f"two inputs are named {one.name!r}")
        seen.add(one.name.lower())
    return parsed


def parse_input(name: str, source: str, unpack: bool = False) -> Input:
    """Parses a name and `SOURCE[#sha256=HEX]`."""
    if not _is_name(name):
        raise InvalidArgument("an input's name is a letter or _, then up to 99 letters, digits, dots, dashes or _")
    source, sha256 = _split_digest(source)
    try:
        base = "/" if _scheme_of(source) or source.startswith("/") else os.getcwd()
    except OSError as error:
        raise InvalidArgument(f"{source} is relative, and the working folder is gone: {describe(error)}") from None
    if "{" in source + (sha256 or ""):
        _check_text(base + source)
        return Input(name, os.path.expanduser(source), sha256, unpack, base)
    return _resolve(name, source, sha256, unpack, base)


def _parse_pair(text: str, unpack: bool) -> Input:
    name, has_source, source = text.partition("=")
    if not has_source or "/" in name:
        raise InvalidArgument(f"{mask_source(text)!r} is not NAME=SOURCE")
    return parse_input(name, source, unpack)


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,99}", text))


def _scheme_of(source: str) -> str | None:
    scheme, is_url, _ = source.partition("://")
    return scheme.lower() if is_url and "/" not in scheme else None


def _split_digest(text: str) -> tuple[str, str | None]:
    if not (match := re.fullmatch(r"(?is)(.*)#(sha-?\d+|md5)[=:]([^/]*)", text)):
        return text, None
    if match[2].lower().replace("-", "") != "sha256":
        raise InvalidArgument(f"#{match[2]} cannot be checked; give #sha256=HEX")
    return match[1], match[3]


def _resolve(name: str, source: str, sha256: str | None, unpack: bool, base: str) -> Input:
    if sha256 is not None and not re.fullmatch(r"[0-9a-f]{64}", sha256 := sha256.strip().lower()):
        raise InvalidArgument(f"the sha256 of {name} must be 64 hexadecimal digits, not {sha256[:80]!r}")
    if not source:
        raise InvalidArgument(f"the source of {name} is empty")
    if (scheme := _scheme_of(source)) is None:
        source = os.path.join(base, os.path.expanduser(source))
        # After a link, `..` is not the folder before it.
        source = source if "/.." in source else os.path.normpath(source)
    else:
        source = _normalise_url(scheme, source.partition("://")[2].strip())
    _check_text(source)
    return Input(name, source, sha256, unpack)


def _normalise_url(scheme: str, rest: str) -> str:
    from urllib.parse import unquote, urlsplit

    url = f"{scheme}://{rest}"
    if scheme == "file" and (path := unquote(rest.removeprefix("localhost"))).startswith("/"):
        return path
    if scheme not in (*WEB_SCHEMES, *CLOUDS):
        raise InvalidArgument(f"{mask_source(url)} is not a path, nor an http(s), s3, gs, az or file:/// URL")
    try:
        parts = urlsplit(url)
        is_well_formed = bool(parts.hostname and parts.hostname.encode("idna")) and parts.port != 0
    except ValueError:
        is_well_formed = False
    if not is_well_formed or " " in str(parts.hostname):
        raise InvalidArgument(f"{mask_source(url)} has a bad host or port; in a password, write / ? # as %2F %3F %23")
    if scheme in WEB_SCHEMES:
        return url.partition("#")[0]
    if parts.password is not None or parts.query:
        raise InvalidArgument(f"{mask_source(url)} must hold no keys or tokens; see --credentials")
    return url


def _check_text(source: str) -> None:
    if "\0" in source or not is_utf8(source):
        raise InvalidArgument(f"the source {mask_source(source)!r} holds a NUL or is not valid UTF-8")


def with_paths(words: Iterable[str], paths: dict[str, str]) -> list[str]:
    """Puts each input's path in place of its `{NAME}`."""
    if not paths:
        return list(words)
    return [re.sub(r"(?<!\$)\{([\w.-]+)\}", lambda match: paths.get(match[1], match[0]), word) for word in words]
