"""Choosing how to sign in to an object store.

Given no credentials, obstore asks the cloud's metadata address. So a store is built only once we know
which credentials it will use, and only `instance` lets it go that way.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from jobtape._base.errors import Refused, StoreUnavailable, describe
from jobtape._base.settings import AZURE, GCS, S3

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
            with _without_variables(
                {name for name in _variables_of(cloud) if not _is_set(name) or "SKIP_SIGNATURE" in name}
            ):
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
        config, region = session.get_scoped_config(), session.get_config_variable("region")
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

    arguments = {"region": os.environ.get("AWS_REGION") or region, "endpoint": config.get("endpoint_url")}
    return {"credential_provider": provide} | {key: value for key, value in arguments.items() if value}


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
