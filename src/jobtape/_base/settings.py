"""Settings: an argument beats the environment, which beats the config file."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from jobtape._base.errors import InvalidArgument, describe, did_you_mean
from jobtape._base.text import is_utf8
from jobtape._base.units import GIB, KIB, MIB, format_size, parse_duration, parse_size

T = TypeVar("T")

S3, GCS, AZURE = "S3", "GCS", "Azure"
CLOUDS = {"s3": S3, "s3a": S3, "gs": GCS, "az": AZURE, "azure": AZURE, "abfs": AZURE, "abfss": AZURE}
"""Maps a URL's scheme to its cloud."""

S3_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")

NOTIFY_VARIABLE = "JOBTAPE_NOTIFY"

_FROM_ENVIRONMENT = (
    "store",
    "credentials",
    "spool",
    "spool_size",
    "cache",
    "cache_size",
    "keep",
    "ship_every",
    "stall",
    "kill_stalled",
    "notify",
    "notify_on",
)
_FROM_CONFIG = (*_FROM_ENVIRONMENT, "segment_size")
_RAYS_USUAL_BACKUPS = 5
_DATA_BYTES = 16 * MIB


class Location(msgspec.Struct, frozen=True):
    """Where a store is, as a URL or an absolute path, and how to sign in to it.

    `endpoint` is the S3 server that the environment named, for a later `ship` whose environment names none.
    """

    url: str
    credentials: str = "env"
    endpoint: str | None = None

    @property
    def is_remote(self) -> bool:
        return not self.url.startswith("/")

    @property
    def is_export(self) -> bool:
        return not self.is_remote and self.url.lower().endswith(".zip") and not os.path.isdir(self.url)


class Limits(msgspec.Struct, frozen=True):
    """What bounds a tape. A `keep_bytes` of None keeps everything.

    `data_bytes`, if it is set, takes the place of `keep_bytes` for a stdout that turns out to be data.
    """

    segment_bytes: int = 64 * MIB
    keep_bytes: int | None = GIB
    spool_bytes: int = 2 * GIB
    ship_every_s: float = 5.0
    data_bytes: int | None = None


class StallPolicy(msgspec.Struct, frozen=True):
    """When a silent job is looked at, if ever, and whether one that has hung is ended."""

    after_s: float | None = 600.0
    kills: bool = False


class NotifyPolicy(msgspec.Struct, frozen=True):
    """Where messages go, and whether every end gets one or only a failure or a hang. The URLs are secrets."""

    urls: tuple[str, ...] = ()
    tells_of_end: bool = False


class Settings:
    """Resolves settings from the arguments given, where None means "not given"."""

    def __init__(self, **given: object) -> None:
        self._given = given
        self._config_path = os.path.join(config_folder(), "config.toml")
        self._config = _read_config(self._config_path)

    def location(self) -> Location:
        url = self._get("store", _parse_store, default_store())
        if url is None:
            raise InvalidArgument("there is no home folder for the default store; give --store or set JOBTAPE_STORE")
        endpoint = s3_endpoint() if url.startswith("s3") else None
        return Location(url, self._get("credentials", _parse_credentials, "env"), endpoint)

    def spool(self) -> str:
        return self._get("spool", _parse_path, default_spool())

    def cache(self) -> str:
        return self._get("cache", _parse_path, None) or f"{self.spool()}-cache"

    def cache_size(self) -> int | None:
        """Returns the cache's limit, or None for a quarter of the node's free disk."""
        return self._get("cache_size", parse_size, None)

    def limits(self) -> Limits:
        usual = Limits(ship_every_s=15.0) if self.location().is_remote else Limits()
        rays_bytes, rays_backups = _rays_number("RAY_ROTATION_MAX_BYTES"), _rays_number("RAY_ROTATION_BACKUP_COUNT")
        rays_bytes = rays_bytes and max(rays_bytes, KIB)
        segment_bytes = self._get("segment_size", _size_of_at_least(KIB), usual.segment_bytes, rays_bytes or None)
        rays_keep: int | str | None = None
        if (rays_bytes, rays_backups) != (None, None):
            files = max(_RAYS_USUAL_BACKUPS if rays_backups is None else rays_backups, 1) + 1
            rays_keep = "all" if rays_bytes == 0 else (rays_bytes or segment_bytes) * files
        return Limits(
            segment_bytes,
            self._get("keep", _parse_keep, usual.keep_bytes, rays_keep),
            self._get("spool_size", _size_of_at_least(64 * KIB), usual.spool_bytes),
            self._get("ship_every", parse_positive_duration, usual.ship_every_s),
            None if self._get("keep", lambda _: True, False) else _DATA_BYTES,  # A given --keep holds for data too.
        )

    def stall(self) -> StallPolicy:
        after_s = self._get("stall", _parse_stall, StallPolicy().after_s)
        kills = self._get("kill_stalled", _parse_switch, False)
        if after_s is None and self._given.get("kill_stalled"):
            raise InvalidArgument("--kill-stalled needs a --stall that is not off")
        return StallPolicy(after_s, kills)

    def notify(self) -> NotifyPolicy:
        return NotifyPolicy(self._get("notify", _parse_urls, ()), self._get("notify_on", _parse_notify_on, False))

    def _get(self, name: str, parse: Callable[[Any], T], default: T, from_ray: object = None) -> T:
        variable = f"JOBTAPE_{name.upper()}"
        sources = {
            "--" + name.replace("_", "-"): self._given.get(name),
            variable: (os.environ.get(variable) or None) if name in _FROM_ENVIRONMENT else None,
            "RAY_ROTATION_MAX_BYTES and RAY_ROTATION_BACKUP_COUNT": from_ray,
            f"{name} in {self._config_path}": self._config.get(name),
        }
        for source, value in sources.items():
            if value is not None:
                return parse_from(source, parse, value)
        return default


def store_flag(store: str | os.PathLike[str] | None) -> str:
    """Returns the `--store` flag that a suggested command needs in order to find the same store."""
    import shlex

    return "" if store is None else f" --store {shlex.quote(Settings(store=store).location().url)}"


def parse_from(source: str, parse: Callable[[Any], T], value: object) -> T:
    """Parses `value`, and names where it came from if it is wrong."""
    try:
        return parse(value)
    except InvalidArgument as error:
        raise InvalidArgument(f"{source}: {error}") from None
    except TypeError:
        raise InvalidArgument(f"{source}: {value!r} is of the wrong type") from None


def parse_positive_duration(value: Any) -> float:
    if (seconds := parse_duration(value)) == 0:
        raise InvalidArgument("must be more than zero")
    return seconds


def s3_endpoint() -> str | None:
    return next(filter(None, map(os.environ.get, S3_ENDPOINT_VARIABLES)), None)


def config_folder() -> str:
    return _xdg_folder("XDG_CONFIG_HOME", "~/.config") or os.devnull  # With no home there are no files to find.


def default_store() -> str | None:
    """Returns None for a user with no home folder, as in many containers."""
    return _xdg_folder("XDG_DATA_HOME", "~/.local/share")


def launch_folder(name: str) -> str:
    """Returns the folder for a scheduler's own output. It is under the home folder, which nodes usually share."""
    return state_path("launches", name)


def state_path(*parts: str) -> str:
    return os.path.join(_xdg_folder("XDG_STATE_HOME", "~/.local/state") or default_spool(), *parts)


def default_spool() -> str:
    # This is not under $TMPDIR, since schedulers point that at a folder that they erase when the job dies.
    return f"/var/tmp/jobtape-{os.geteuid()}"


def _xdg_folder(variable: str, default: str) -> str | None:
    base = os.environ.get(variable, "")
    base = base if os.path.isabs(base) else os.path.expanduser(default)
    return None if base.startswith("~") else os.path.abspath(os.path.join(base, "jobtape"))


def _rays_number(variable: str) -> int | None:
    """Reads a variable as Ray does: a plain integer, where less than zero counts as zero."""
    value = os.environ.get(variable)
    try:
        return max(int(value), 0) if value else None
    except ValueError:
        raise InvalidArgument(f"{variable}: {value!r} is not a whole number") from None


def _read_config(path: str) -> dict[str, object]:
    if not os.path.exists(path):
        return {}
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            table = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot read {path}: {describe(error)}") from None
    config = {name.replace("-", "_"): value for name, value in table.items()}
    for name in config:
        if name not in _FROM_CONFIG:
            raise InvalidArgument(f"{path}: there is no setting {name!r}{did_you_mean(name, _FROM_CONFIG)}")
    return config


def _parse_path(value: str | os.PathLike[str]) -> str:
    if not (typed := os.fsdecode(value)) or "\0" in typed:
        raise InvalidArgument(f"{typed!r} is not a path")
    if (expanded := os.path.expanduser(typed)).partition("/")[0] == "~":
        raise InvalidArgument(f"there is no home folder for the ~ in {typed!r}")
    path = os.path.abspath(expanded)
    if not is_utf8(path):
        raise InvalidArgument(f"the path {path!r} is not valid UTF-8")
    return path


def _parse_store(value: str | os.PathLike[str]) -> str:
    scheme, is_url, rest = os.fsdecode(value).partition("://")
    if not is_url or "/" in scheme:
        return _parse_path(value)
    if scheme.lower() == "file":
        from urllib.parse import unquote

        return _parse_path(unquote(rest.removeprefix("localhost")))
    if "?" in rest or ":" in rest.rpartition("@")[0]:
        raise InvalidArgument(
            "a store's URL must hold no keys or tokens, since it is stored and shown; see --credentials"
        )
    return f"{scheme.lower()}://{rest.rstrip('/')}"


def _parse_credentials(value: object) -> str:
    kind, _, profile = str(value).partition(":")
    if value not in ("env", "instance") and not (kind == "profile" and profile):
        raise InvalidArgument(f"{value!r} is none of env, profile:NAME and instance")
    return str(value)


def _parse_keep(value: str | int) -> int | None:
    if str(value).strip().lower() == "all":
        return None
    if (size := parse_size(value)) == 0:
        raise InvalidArgument("0 would keep nothing; write all to keep everything")
    return size


def _parse_stall(value: Any) -> float | None:
    return None if value is False or str(value).strip().lower() == "off" else parse_positive_duration(value)


def _parse_urls(value: object) -> tuple[str, ...]:
    """Reads `off`, or URLs that a list or spaces keep apart. Its errors never quote the value."""
    texts = value if isinstance(value, list | tuple) else [value]
    urls = [url for text in texts for url in (text.split() if isinstance(text, str) else [""])]
    if value is False or [url.lower() for url in urls] == ["off"]:
        return ()
    if not all(is_utf8(url) and url.partition("://")[0].isalnum() and "://" in url for url in urls):
        raise InvalidArgument("that is not a URL such as ntfy://TOPIC; see appriseit.com for each service's")
    return tuple(dict.fromkeys(urls))


def _parse_notify_on(value: object) -> bool:
    if value not in ("failure", "end"):
        raise InvalidArgument("it must be failure or end")  # The value may be a misplaced URL.
    return value == "end"


def _parse_switch(value: object) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "1", "false", "0"):
        raise InvalidArgument(f"{value!r} is neither true nor false")
    return word in ("true", "1")


def _size_of_at_least(least: int) -> Callable[[str | int], int]:
    def parse(value: str | int) -> int:
        if (size := parse_size(value)) < least:
            raise InvalidArgument(f"must be at least {format_size(least)}")
        return size

    return parse
