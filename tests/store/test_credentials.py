"""Signing in. Every cloud's metadata address is a loopback mock here, which only `instance` may ask."""

import json
import os
import sys
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import pytest
from stores import Mock, own_authority, set_variables
from support import needs, sh

import jobtape

SECRET = "c2VjcmV0LXRoYXQtbXVzdC1ub3Qtc2hvdw=="
STORES = {"S3": "s3://bucket/logs", "GCS": "gs://bucket/logs", "Azure": "az://container/logs"}


@pytest.fixture(autouse=True)
def metadata_is_left_alone(metadata):
    """A test of `instance` takes the requests that it expects out of the list."""
    yield
    assert [request.path for request in metadata.requests] == []


@pytest.fixture
def keys(s3, server, monkeypatch):
    """The server's keys, which are taken out of the environment."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return server.access_key, server.secret_key


@pytest.fixture
def cloud(isolated, monkeypatch):
    """A server for any cloud's store, which has no objects and notes who asked."""
    with Mock() as mock:
        endpoints = dict.fromkeys(("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"), mock.url)
        set_variables(monkeypatch, **endpoints, AZURE_STORAGE_ACCOUNT_NAME="account")
        yield mock


def write_profiles(jt, text):
    (jt.folder / "home/.aws").mkdir(parents=True)
    (jt.folder / "home/.aws/config").write_text(text)


def profile(name, access_key, secret_key):
    return f"[profile {name}]\naws_access_key_id = {access_key}\naws_secret_access_key = {secret_key}\n"


def check_round_trip(jt, *options):
    jt("run", "--job", "j", *options, "--", "echo", "signed in")
    assert os.listdir(jt.spool) == []
    assert jt("logs", "j", *options).stdout == b"signed in\n"


def signature_sent(cloud, url, credentials="env"):
    jobtape.Store(url, credentials=credentials)
    return cloud.requests[-1].headers["Authorization"]


@pytest.mark.slow
def test_keys_in_the_environment_are_used_and_never_stored(jt, s3, server):
    check_round_trip(jt)
    s3.refuse()
    result = jt("run", "--", "true")
    kept = [path.read_bytes() for path in jt.spool.glob("*/*")]
    assert kept and server.secret_key.encode() not in b"".join([result.stderr, *kept])


@pytest.mark.slow
def test_a_named_profile_beats_the_environment_and_brings_its_endpoint(jt, s3, keys, monkeypatch):
    write_profiles(jt, profile("lab", *keys) + f"endpoint_url = {s3.url}\nregion = us-east-1\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    set_variables(monkeypatch, AWS_ACCESS_KEY_ID="wrong", AWS_SECRET_ACCESS_KEY="wrong", AWS_SKIP_SIGNATURE="true")
    check_round_trip(jt, "--credentials", "profile:lab")


def test_aws_profile_is_one_of_the_usual_variables(jt, cloud, monkeypatch):
    write_profiles(jt, profile("lab", "LABKEY", SECRET) + "region = eu-north-1\ndefaults_mode = auto\n")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert "Credential=LABKEY/" in (signature := signature_sent(cloud, STORES["S3"]))
    assert "/eu-north-1/" in signature
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    assert "/eu-west-3/" in signature_sent(cloud, STORES["S3"])


@pytest.mark.parametrize("credentials", ["profile:lab", "env"])
def test_the_endpoint_may_be_in_a_services_section(jt, s3, keys, monkeypatch, credentials):
    services = f"[services site]\nsts =\n  endpoint_url = http://127.0.0.1:1\ns3 =\n  endpoint_url = {s3.url}\n"
    write_profiles(jt, profile("lab", *keys) + "services = site\nendpoint_url = http://127.0.0.1:1\n" + services)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    if credentials == "env":
        set_variables(monkeypatch, AWS_PROFILE="lab", AWS_ACCESS_KEY_ID=keys[0], AWS_SECRET_ACCESS_KEY=keys[1])
    check_round_trip(jt, "--credentials", credentials)


def test_keys_in_the_environment_go_with_the_region_in_the_config_file(jt, cloud, monkeypatch):
    write_profiles(jt, "[default]\nregion = eu-north-1\n[profile lab]\nregion = lab\n")
    set_variables(monkeypatch, AWS_ACCESS_KEY_ID="OWNKEY", AWS_SECRET_ACCESS_KEY=SECRET)
    assert "/eu-north-1/" in signature_sent(cloud, STORES["S3"])
    for variable, value in [("AWS_PROFILE", "lab"), ("AWS_DEFAULT_REGION", "usual"), ("AWS_REGION", "own")]:
        monkeypatch.setenv(variable, value)
        assert f"/{value}/s3/" in signature_sent(cloud, STORES["S3"])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[default]\nservices = site\n", r"names \[services site\]"),
        (f"[default]\naws_secret_access_key {SECRET[:-2]}\n", "cannot parse .*config"),
        ("[default]\nca_bundle = absent.pem\n", "cannot read the CA bundle absent.pem"),
        ("[default]\nca_bundle = ~/.aws/config\n", "holds no certificate"),
    ],
    ids=["no services", "garbled", "no bundle", "bad bundle"],
)
def test_a_config_file_that_cannot_be_followed_is_refused(jt, cloud, monkeypatch, text, complaint):
    write_profiles(jt, text)
    set_variables(monkeypatch, AWS_ACCESS_KEY_ID="OWNKEY", AWS_SECRET_ACCESS_KEY=SECRET)
    with pytest.raises(jobtape.Error, match=complaint) as raised:
        jobtape.Store(STORES["S3"])
    assert SECRET[:-2] not in str(raised.value) and not cloud.requests


@needs("openssl")
@pytest.mark.parametrize("source", ["variable", "profile"])
def test_a_sites_own_authority_is_trusted_once_it_is_named(jt, monkeypatch, source):
    with Mock(tls=own_authority()) as site:
        set_variables(monkeypatch, AWS_ENDPOINT_URL=site.url, AWS_ACCESS_KEY_ID="OWNKEY", AWS_SECRET_ACCESS_KEY=SECRET)
        with pytest.raises(jobtape.Error, match=r"its certificate is not trusted.* AWS_CA_BUNDLE"):
            jobtape.Store(STORES["S3"])
        if source == "variable":
            monkeypatch.setenv("AWS_CA_BUNDLE", "cert")
        else:
            write_profiles(jt, "[default]\nca_bundle = cert\n")
        assert "Credential=OWNKEY/" in signature_sent(site, STORES["S3"])


def test_a_profile_may_get_its_keys_from_a_program(jt, cloud):
    (jt.folder / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": "MADEKEY", "SecretAccessKey": SECRET}))
    write_profiles(jt, f"[profile lab]\ncredential_process = cat {jt.folder}/keys\n")
    assert "Credential=MADEKEY/" in signature_sent(cloud, STORES["S3"], "profile:lab")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[profile other]\n", "could not be found"),
        ("[profile lab]\nregion = us-east-1\n", "has no credentials"),
        (f"[profile lab]\naws_secret_access_key {SECRET[:-2]}\n", "Unable to parse"),
        ("[profile lab]\ncredential_process = /no/such/program\n", "No such file"),
        (f"[profile lab]\ncredential_process = echo {SECRET}\n", "cannot use the AWS profile"),
        ("[profile lab]\nrole_arn = r\ncredential_source = Ec2InstanceMetadata\n", "use --credentials instance"),
        (
            "[profile lab]\nrole_arn = r\nsource_profile = b\n[profile b]\nrole_arn = r\nregion = us-east-1\n",
            "cannot use the AWS profile",
        ),
    ],
    ids=["absent", "empty", "garbled", "no program", "bad program", "metadata", "no source"],
)
def test_a_profile_that_cannot_work_is_refused(jt, cloud, text, complaint):
    write_profiles(jt, text)
    with pytest.raises(jobtape.Error, match=complaint) as raised:
        jobtape.Store(STORES["S3"], credentials="profile:lab")
    assert SECRET[:-2] not in str(raised.value)
    assert not cloud.requests


@needs("openssl")
def test_web_identity_is_exchanged_at_sts(jt, keys, monkeypatch):
    tls = own_authority()  # The client will not send its token in the clear.
    (jt.folder / "token").write_text("the-pod's-token")
    granted = (
        "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
        f"<AccessKeyId>{keys[0]}</AccessKeyId><SecretAccessKey>{keys[1]}</SecretAccessKey>"
        "<SessionToken></SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>"
        "</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
    )
    with Mock(lambda request: (200, granted.encode()), tls) as sts:
        set_variables(
            monkeypatch, AWS_WEB_IDENTITY_TOKEN_FILE=jt.folder / "token", AWS_ROLE_ARN="arn:aws:iam::1:role/r"
        )
        set_variables(monkeypatch, AWS_ENDPOINT_URL_STS=sts.url, SSL_CERT_FILE=jt.folder / "cert", AWS_ACCESS_KEY_ID="")
        check_round_trip(jt)
        assert "WebIdentityToken=the-pod's-token" in urllib.parse.unquote(sts.requests[0].path)

        sts.answer = lambda request: (403, b"")
        (jt.folder / "token").write_text(SECRET[:-2])
        assert SECRET[:-2] not in jt.error("ls")


@pytest.mark.parametrize("name", STORES)
def test_without_credentials_run_exits_125_before_the_command(jt, cloud, name):
    line = jt.error("run", "--store", STORES[name], "--", "touch", "ran", status=125)
    assert f"no {name} credentials" in line and "--credentials instance" in line
    assert not os.path.exists("ran") and not cloud.requests


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("S3", {"AWS_ACCESS_KEY_ID": "half"}),
        ("S3", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}),
        ("S3", {"AWS_ROLE_ARN": "half"}),
        ("S3", {"AWS_SKIP_SIGNATURE": "false"}),
        ("GCS", {"GOOGLE_APPLICATION_CREDENTIALS": "/no/such/file"}),
        ("GCS", {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(SECRET)}),
        ("Azure", {"AZURE_CLIENT_ID": "half", "AZURE_CLIENT_SECRET": SECRET}),
        ("Azure", {"AZURE_STORAGE_ACCOUNT_KEY": "!" + SECRET}),
    ],
)
def test_half_given_credentials_do_not_fall_back_on_the_machine(cloud, monkeypatch, name, variables):
    set_variables(monkeypatch, **variables)
    with pytest.raises(jobtape.Error) as raised:
        jobtape.Store(STORES[name])
    assert SECRET not in str(raised.value) and "\n" not in str(raised.value)
    assert not cloud.requests


@pytest.mark.parametrize(
    ("name", "variable", "value", "signature"),
    [
        ("S3", "AWS_SKIP_SIGNATURE", "true", None),
        ("GCS", "GOOGLE_SKIP_SIGNATURE", "true", None),
        ("GCS", "GOOGLE_BEARER_TOKEN", "token", "Bearer token"),
        ("Azure", "AZURE_SKIP_SIGNATURE", "true", None),
        ("Azure", "AZURE_STORAGE_TOKEN", "token", "Bearer token"),
        ("Azure", "AZURE_STORAGE_ACCOUNT_KEY", SECRET, "SharedKey account"),
        ("Azure", "AZURE_STORAGE_SAS_TOKEN", "sv=1&sig=abc", None),
    ],
)
def test_each_way_signs_as_it_should(cloud, monkeypatch, name, variable, value, signature):
    monkeypatch.setenv(variable, value)
    sent = signature_sent(cloud, STORES[name])
    assert (sent and sent.partition(":")[0]) == signature


def test_instance_uses_the_machines_role_on_s3(jt, keys, metadata, monkeypatch):
    role = {"AccessKeyId": keys[0], "SecretAccessKey": keys[1], "Token": "", "Expiration": "2099-01-01T00:00:00Z"}
    metadata.answer = lambda request: (200, json.dumps(role).encode() if request.path.endswith("/role") else b"role")
    set_variables(monkeypatch, AWS_ACCESS_KEY_ID="the-job's-own", AWS_SECRET_ACCESS_KEY="wrong")
    check_round_trip(jt, "--credentials", "instance")
    told = jt("run", "--credentials", "instance", "--", *sh("echo $AWS_ACCESS_KEY_ID $JOBTAPE_CREDENTIALS")).stdout
    assert told == b"the-job's-own instance\n"
    assert metadata.requests[0].path == "/latest/api/token"
    metadata.requests.clear()


@pytest.mark.parametrize("name", ["GCS", "Azure"])
def test_instance_uses_the_machines_token(cloud, metadata, monkeypatch, name):
    token = {"access_token": "machine", "expires_in": 3600, "expires_on": "4070908800"}
    metadata.answer = lambda request: (200, json.dumps(token).encode())
    set_variables(monkeypatch, GOOGLE_BEARER_TOKEN="other", AZURE_STORAGE_TOKEN="other")
    assert signature_sent(cloud, STORES[name], "instance") == "Bearer machine"
    assert os.environ["GOOGLE_BEARER_TOKEN"] == os.environ["AZURE_STORAGE_TOKEN"] == "other"
    metadata.requests.clear()


def test_a_thread_that_uses_instance_does_not_take_anothers_keys(cloud, monkeypatch):
    from jobtape._store.backends.objects import signing_in

    set_variables(monkeypatch, AWS_ACCESS_KEY_ID="OWNKEY", AWS_SECRET_ACCESS_KEY=SECRET)
    with ThreadPoolExecutor(1) as pool:
        with signing_in("S3", "instance", STORES["S3"]):
            other = pool.submit(signature_sent, cloud, STORES["S3"])
            with pytest.raises(TimeoutError):
                other.result(timeout=0.2)
        assert "Credential=OWNKEY/" in other.result()


@pytest.mark.slow
def test_a_wrong_key_is_told_without_the_secret_and_does_not_fail_the_job(jt, s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    messages = [jt.error("ls"), jt("run", "--", *sh("exit 3"), status=3).stderr.decode()]
    assert all("SignatureDoesNotMatch" in message and SECRET not in message for message in messages)


@pytest.mark.parametrize("answer", [(403, b""), (400, b"bad request for sig=%s" % SECRET[:-2].encode())])
def test_a_signature_in_a_url_is_never_shown(cloud, monkeypatch, answer):
    cloud.answer = lambda request: answer
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"sv=1&sig={SECRET[:-2]}")
    with pytest.raises(jobtape.Error, match=f"cannot read the store .*{answer[0]}") as raised:
        jobtape.Store(STORES["Azure"])
    assert SECRET[:-2] in cloud.requests[0].path and SECRET[:-2] not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--store", f"s3://key:{SECRET}@bucket/logs"], "must hold no keys"),
        (["--store", STORES["GCS"], "--credentials", "profile:lab"], "is for S3"),
        (["--credentials", "role"], "none of env, profile:NAME and instance"),
        (["--store", "ftp://bucket/logs"], "s3://, gs:// or az://"),
    ],
)
def test_a_wrong_call_says_what_would_be_right(jt, cloud, options, complaint):
    line = jt.error("ls", *options)
    assert complaint in line and SECRET not in line


def test_the_missing_extra_is_named(cloud, monkeypatch):
    monkeypatch.delitem(sys.modules, "jobtape._store.backends.objects", raising=False)
    for name in ("obstore", "obstore.exceptions"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(jobtape.Error, match=r"needs obstore.* pip install .*'obstore>="):
        jobtape.Store(STORES["S3"])
