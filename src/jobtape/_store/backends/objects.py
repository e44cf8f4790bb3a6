"""A store in S3, GCS or Azure, through obstore, and how to sign in to it.

Given no credentials, obstore asks the cloud's metadata address. So a store is built only once we know
which credentials it will use, and only `instance` lets it go that way.
"""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import obstore.exceptions
import obstore.store

from jobtape._base.errors import Refused, StoreUnavailable, describe
from jobtape._base.settings import AZURE, GCS, S3, Location, s3_endpoint
from jobtape._base.units import to_us
from jobtape._secrets.detection import mask_url
from jobtape._store.backends.interface import Entry, StoreMissing

# obstore's own defaults would wait three minutes on a frozen server. Longer outages are our callers' to wait out.
_RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=3)}
_DEADLINES = {"connect_timeout": "3s", "timeout": "30s"}
_GCS_PAUSE_S = 1.0
_ENDPOINT_VARIABLES = ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "GOOGLE_BASE_URL")

_AZURE_CLIENT = ("AZURE_CLIENT_ID|AZURE_STORAGE_CLIENT_ID", "AZURE_TENANT_ID|AZURE_STORAGE_TENANT_ID")

# Each way to sign in, and the variables that it needs. `|` separates spellings of one variable.
_METHODS: dict[str, dict[str, tuple[str, ...]]] = {
    S3: {
        "keys": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        "web_identity": ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        "profile": ("AWS_PROFILE",),
        "anonymous": ("AWS_SKIP_SIGNATURE",),
    },
    GCS: {
        "file": ("GOOGLE_APPLICATION_CREDENTIALS|GOOGLE_SERVICE_ACCOUNT|GOOGLE_SERVICE_ACCOUNT_PATH",),
        "key": ("GOOGLE_SERVICE_ACCOUNT_KEY",),
        "token": ("GOOGLE_BEARER_TOKEN",),
        "anonymous": ("GOOGLE_SKIP_SIGNATURE",),
    },
    AZURE: {
        "bearer_token": ("AZURE_STORAGE_TOKEN",),
        "access_key": ("AZURE_STORAGE_ACCOUNT_KEY|AZURE_STORAGE_ACCESS_KEY|AZURE_STORAGE_MASTER_KEY",),
        "workload_identity": ("AZURE_FEDERATED_TOKEN_FILE", *_AZURE_CLIENT),
        "client_secret": ("AZURE_CLIENT_SECRET|AZURE_STORAGE_CLIENT_SECRET", *_AZURE_CLIENT),
        "sas_token": ("AZURE_STORAGE_SAS_KEY|AZURE_STORAGE_SAS_TOKEN",),
        "azure_cli": ("AZURE_USE_AZURE_CLI",),
        "anonymous": ("AZURE_SKIP_SIGNATURE",),
    },
}
_ADVICE = {
    S3: "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass --credentials profile:NAME",
    GCS: "set GOOGLE_APPLICATION_CREDENTIALS",
    AZURE: "set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
}
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"
_FROM_METADATA = ("iam-role", "container-role")
_environment_lock = threading.Lock()  # If one thread hid keys that another had seen, obstore would ask for metadata.


class ObjectBackend:
    """A bucket as a back end. It must not be used after a fork."""

    def __init__(self, location: Location, cloud: str) -> None:
        self._url = location.url
        self._pacer = _WritePacer() if cloud == GCS else None
        with signing_in(cloud, location.credentials, location.url) as arguments:
            client: dict[str, object] = dict(_DEADLINES)
            if cloud == S3:
                profile = _profile_settings(location.credentials.partition(":")[2])
                region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or profile.region
                found = {"endpoint": s3_endpoint() or location.endpoint or profile.endpoint, "region": region}
                arguments |= {name: value for name, value in found.items() if value}
                if bundle := os.environ.get("AWS_CA_BUNDLE") or profile.ca_bundle:
                    client["root_certificate"] = _read_certificates(bundle)
            endpoints = [arguments.get("endpoint", ""), *(os.environ.get(name, "") for name in _ENDPOINT_VARIABLES)]
            client["allow_http"] = any(endpoint.startswith("http://") for endpoint in endpoints)
            build: Any = obstore.store.from_url
            try:
                self.client = build(location.url, client_options=client, retry_config=_RETRIES, **arguments)
            except (obstore.exceptions.BaseError, ValueError) as error:
                raise Refused(f"cannot use the store {self._url}: {cause_of(error)}") from None

    def put(self, key: str, parts: Sequence[bytes]) -> None:
        with self._errors("write"), self._paced(key):
            self.client.put(key, b"".join(parts), use_multipart=False)

    def create(self, key: str, data: bytes) -> bool:
        with self._errors("write"), contextlib.suppress(obstore.exceptions.AlreadyExistsError), self._paced(key):
            self.client.put(key, data, mode="create")
            return True
        return False

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        if end is not None and end <= start:  # HTTP has no empty range.
            return None if self.get(key, 0, 1) is None else b""
        wanted = {"range": {"offset": start}} if end is None else {"range": (start, end)}
        with self._errors("read"):
            try:
                return bytes(self.client.get(key, options=wanted if start or end else {}).bytes())
            except FileNotFoundError as error:
                if lacks_bucket(error):
                    raise
                return None
            except obstore.exceptions.GenericError as error:
                # Servers have many ways to say that a range starts at the end, and all have this word.
                if "range" not in str(error).partition("\n")[0].lower() or self.client.head(key)["size"] > start:
                    raise
                return b""

    def walk(self, prefix: str) -> Iterator[Entry]:
        with self._errors("read"):
            for page in self.client.list(prefix or None):
                for found in page:
                    yield Entry(found["path"], found["size"], to_us(found["last_modified"]))

    def names(self, prefix: str) -> list[str]:
        with self._errors("read"):
            found = self.client.list_with_delimiter(prefix or None)
        folders = (path.rstrip("/").rpartition("/")[2] + "/" for path in found["common_prefixes"])
        return sorted([*folders, *(one["path"].rpartition("/")[2] for one in found["objects"])])

    def delete(self, keys: Sequence[str]) -> None:
        with self._errors("write"):
            try:
                self.client.delete(list(keys))
            except FileNotFoundError:  # GCS and Azure say so of a missing object, and stop there.
                for key in keys:
                    with contextlib.suppress(FileNotFoundError):
                        self.client.delete(key)
                try:
                    self.client.get(keys[0])
                except FileNotFoundError as error:
                    if lacks_bucket(error):  # A delete's answer does not tell which was missing.
                        raise

    def tidy(self, prefix: str, before_us: int) -> None:
        """Does nothing, since an interrupted put leaves nothing behind."""

    def _paced(self, key: str) -> contextlib.AbstractContextManager[None]:
        return self._pacer.writing(key) if self._pacer else contextlib.nullcontext()

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (obstore.exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
            if lacks_bucket(error):
                raise StoreMissing(f"cannot {verb} the store {self._url}: there is no such bucket") from None
            raise StoreUnavailable(f"cannot {verb} the store {self._url}: {cause_of(error)}") from None


class _WritePacer:
    """Keeps a second between two writes to one object, since GCS refuses them if they come any faster."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at: dict[str, float] = {}

    @contextlib.contextmanager
    def writing(self, key: str) -> Iterator[None]:
        time.sleep(max(0.0, self._free_at.get(key, 0.0) - time.monotonic()))
        yield
        with self._lock:
            now = time.monotonic()
            self._free_at = {other: at for other, at in self._free_at.items() if at > now} | {key: now + _GCS_PAUSE_S}


def lacks_bucket(error: Exception) -> bool:
    return "NoSuchBucket" in str(error) or "ContainerNotFound" in str(error)


def cause_of(error: Exception) -> str:
    """Picks the cause out of an obstore error, whose message goes on to dump a chain of Rust errors."""
    text = str(error)
    if server_said := re.search(r"<Code>(\w+)</Code>\s*<Message>([^<\n]*)", text):
        return f"{server_said[1]}: {server_said[2]}"
    host = re.search(r"https?://(?:[^/\s@]*@)?([^/\s?]+)", text)
    if host and (certificate := re.search(r"InvalidCertificate\(\s*(\w+)", text)):
        variable = "AWS_CA_BUNDLE" if "S3" in text.partition("\n")[0] else "SSL_CERT_FILE"
        problem = f"{host[1]}: its certificate is not trusted ({certificate[1]})"
        advice = f"if the site has its own authority, name its file in {variable}"
        return f"{problem}; {advice}" if certificate[1] == "UnknownIssuer" else problem
    if host and (system_said := re.findall(r'message: "([^"]+)"|(TimedOut)', text)):
        return f"{host[1]}: {system_said[-1][0] or 'no answer in time'}"
    if host and "error sending request" in text:
        return f"{host[1]}: the connection was closed"
    # A parser quotes what it could not read, and that may be a key.
    return mask_url(re.sub(r'string ".*"', "string", text.partition("\n")[0]))[:300]


@contextlib.contextmanager
def signing_in(cloud: str, credentials: str, url: str) -> Iterator[dict[str, Any]]:
    """Gives the arguments for obstore. Build the store inside the block, since it reads the environment."""
    kind, _, profile = credentials.partition(":")
    if kind == "profile" and cloud != S3:
        raise Refused(f"--credentials profile:NAME is for S3, and {url} is on {cloud}")
    with _environment_lock:
        if kind == "instance":
            with _without_variables(_variables_of(cloud)):
                yield {"credential_type": "managed_identity"} if cloud == AZURE else {}
        else:
            arguments = _from_profile(profile) if profile else _from_environment(cloud, url)
            # obstore would take an empty variable for a key, and would let SKIP_SIGNATURE beat any key.
            hidden = {name for name in _variables_of(cloud) if not _is_set(name) or "SKIP_SIGNATURE" in name}
            with _without_variables(hidden):
                yield arguments


def _from_environment(cloud: str, url: str) -> dict[str, Any]:
    way = next((way for way, needed in _METHODS[cloud].items() if all(map(_is_set, needed))), None)
    if way is None and not (cloud == GCS and os.path.exists(os.path.expanduser(_GCLOUD_LOGIN))):
        raise Refused(
            f"there are no {cloud} credentials for {url} in the environment; {_ADVICE[cloud]}, "
            "or --credentials instance to use this machine's own role"
        )
    if way == "anonymous":
        return {"skip_signature": True}
    if way == "profile":
        return _from_profile(os.environ["AWS_PROFILE"])
    if way == "token":
        return {"credential_provider": lambda: {"token": os.environ["GOOGLE_BEARER_TOKEN"], "expires_at": None}}
    return {"credential_type": way} if cloud == AZURE else {}


def _from_profile(name: str) -> dict[str, Any]:
    """Signs in through botocore, which knows SSO, roles and credential processes, less its metadata look-ups."""
    import botocore.exceptions
    import botocore.session

    try:
        session = botocore.session.Session(profile=name)
        session.set_config_variable("defaults_mode", "legacy")  # `auto` asks the metadata address for a region.
        session.get_scoped_config()  # This raises if there is no such profile.
        _refuse_metadata_sources(name, session.full_config["profiles"])
        for provider in _FROM_METADATA:
            session.get_component("credential_provider").remove(provider)
        found = session.get_credentials()
    except (botocore.exceptions.BotoCoreError, OSError, ValueError) as error:  # A credential process can fail too.
        raise Refused(f"cannot use the AWS profile {name!r}: {describe(error)}") from None
    if found is None:
        raise Refused(f"the AWS profile {name!r} has no credentials")

    def provide() -> dict[str, object]:
        try:
            now = found.get_frozen_credentials()
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
            raise StoreUnavailable(f"cannot use the AWS profile {name!r}: {describe(error)}") from None
        # botocore renews ten minutes before expiry at the latest, and obstore asks again five before this.
        expires_at = datetime.now(UTC) + timedelta(minutes=9)
        return {
            "access_key_id": now.access_key,
            "secret_access_key": now.secret_key,
            "token": now.token,
            "expires_at": expires_at,
        }

    return {"credential_provider": provide}


class _ProfileSettings(NamedTuple):
    """What an AWS profile says of where S3 is. As with AWS's own tools, it holds wherever the keys come from."""

    endpoint: str | None = None
    region: str | None = None
    ca_bundle: str | None = None


def _profile_settings(name: str) -> _ProfileSettings:
    """Reads a profile, or else the usual one. A file that cannot be read is refused, or requests might go to Amazon."""
    name = name or os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE") or "default"
    config = _read_aws_file("AWS_CONFIG_FILE", "~/.aws/config")
    profile = config.get(f"profile {name}") or (config.get(name, {}) if name == "default" else {})
    profile |= _read_aws_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials").get(name, {})
    endpoint = profile.get("endpoint_url")
    if services := profile.get("services"):
        if (section := config.get(f"services {services}")) is None:
            raise Refused(f"the AWS profile {name!r} names [services {services}], which its config file lacks")
        if own := re.search(r"(?m)^endpoint_url\s*=\s*(\S+)", section.get("s3", "")):
            endpoint = own[1]
    ignore = "ignore_configured_endpoint_urls"
    if (os.environ.get(f"AWS_{ignore.upper()}") or profile.get(ignore, "")).lower() == "true":
        endpoint = None
    return _ProfileSettings(endpoint, profile.get("region"), profile.get("ca_bundle"))


def _read_aws_file(variable: str, usual_path: str) -> dict[str, dict[str, str]]:
    """Returns a file's sections. botocore could, but it takes longer to import than a short job takes to run."""
    path = os.path.expanduser(os.environ.get(variable) or usual_path)
    if not os.path.isfile(path):
        return {}
    import configparser

    parser = configparser.RawConfigParser()
    try:
        parser.read(path, encoding="utf-8")
    except (configparser.Error, UnicodeError) as error:  # Its message quotes the line, which may hold a key.
        raise Refused(f"cannot parse {path} ({type(error).__name__})") from None
    return {" ".join(re.sub("[\"']", "", name).split()): dict(parser[name]) for name in parser.sections()}


def _read_certificates(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            certificates = file.read()
    except OSError as error:
        raise Refused(f"cannot read the CA bundle {path}: {describe(error)}") from None
    if b"-----BEGIN CERTIFICATE-----" not in certificates:
        raise Refused(f"the CA bundle {path} holds no certificate in PEM form")
    return certificates


def _refuse_metadata_sources(name: str, profiles: dict[str, dict[str, str]]) -> None:
    seen = set()
    while name in profiles and name not in seen:
        seen.add(name)
        if profiles[name].get("credential_source", "Environment").lower() != "environment":
            raise Refused(f"the AWS profile {name!r} gets its keys from a metadata address; use --credentials instance")
        name = profiles[name].get("source_profile", "")


def _is_set(spellings: str) -> bool:
    return any(
        os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off", "n") for name in spellings.split("|")
    )


def _variables_of(cloud: str) -> set[str]:
    """Returns the variables that would win over the machine's own role. gcloud keeps a login under HOME."""
    names = {name for needed in _METHODS[cloud].values() for name in needed[0].split("|")}
    return names | {S3: {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}, GCS: {"HOME"}, AZURE: set()}[cloud]


@contextlib.contextmanager
def _without_variables(names: set[str]) -> Iterator[None]:
    saved = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(saved)
