"""What may be typed as a source, and how each kind is fetched."""

import base64
import contextlib
import email.utils
import gzip
import itertools
import os
import select
import shlex
import socket
import ssl
import subprocess
from pathlib import Path

import msgspec
import pytest
from origin import Origin
from stagers import DATA, DIGEST
from support import needs, python, wait_for

import jobtape
from jobtape._base.settings import Location
from jobtape._inputs import web
from jobtape._inputs.errors import StagingCancelled
from jobtape._inputs.spec import Input, parse_inputs
from jobtape._secrets.detection import mask_command, mask_source
from jobtape._store.backends.connect import backend_for


def tree_of(top):
    return {str(path.relative_to(top)): path.read_bytes() for path in Path(top).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("typed", "source", "sha256"),
    [
        ("data/a=b#1.fa", "CWD/data/a=b#1.fa", None),
        ("~/ref/", "CWD/home/ref", None),
        ("link/../ref", "CWD/link/../ref", None),
        ("file:///a%20b", "/a b", None),
        (f"/ref#SHA256={DIGEST.upper()}\r", "/ref", DIGEST),
        (f"HTTPS://host/a?b=c#sha256={DIGEST}", "https://host/a?b=c", DIGEST),
        ("https://host/a#top", "https://host/a", None),
        ("abfss://box@me.dfs.core.windows.net/a", "abfss://box@me.dfs.core.windows.net/a", None),
    ],
)
def test_a_source_is_settled_when_it_is_planned(tmp_path, typed, source, sha256):
    (parsed,) = parse_inputs([], [f"ref.fa={typed}"])
    assert parsed == Input("ref.fa", source.replace("CWD", str(tmp_path)), sha256, True)
    assert msgspec.json.decode(msgspec.json.encode(parsed), type=Input) == parsed


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        (["ref.fa"], "is not NAME=SOURCE"),
        (["https://me:hunter2@host/a?sig=hunter2"], "is not NAME=SOURCE"),
        (["..=x"], "an input's name is"),
        (["a="], "is empty"),
        (["a=x", "A=y"], "two inputs are named"),
        (["a=x#sha256=abc"], "64 hexadecimal digits"),
        (["a=x#md5=abc"], "cannot be checked"),
        (["a=ftp://me:hunter2@host/x"], "is not a path, nor"),
        (["a=http://me:hunter2/x@host/x"], "bad host or port"),
        (["a=http:///x"], "bad host or port"),
        (["a=s3://key:hunter2@bucket/x"], "must hold no keys"),
        (["a=caf\udce9"], "not valid UTF-8"),
    ],
)
def test_a_wrong_input_gets_one_line_without_its_secret(typed, said):
    with pytest.raises(jobtape.InvalidArgument, match=said) as raised:
        parse_inputs(typed)
    assert "hunter2" not in str(raised.value)


def test_placeholders_are_filled_before_the_source_is_settled(tmp_path, monkeypatch):
    (parsed,) = parse_inputs(["a={}#sha256={sum}"])
    monkeypatch.chdir("/")
    for value, source in {"x.fq": f"{tmp_path}/x.fq", "/x.fq": "/x.fq", "s3://b/x": "s3://b/x"}.items():
        assert parsed.filled(lambda text, value=value: text.format(value, sum=DIGEST)) == Input("a", source, DIGEST)


@pytest.mark.parametrize(
    ("source", "masked"),
    [
        ("https://token@host/a", "https://***@host/a"),
        ("https://me:p@ss@host:8/a@b", "https://***@host:8/a@b"),
        ("https://host:8/@scope/a", "https://host:8/@scope/a"),
        ("https://host/a?x=1&bare&c2VjcmV0==", "https://host/a?x=***&***&***"),
        ("/data/what?x=1", "/data/what?x=1"),
    ],
)
def test_masking(source, masked):
    assert mask_source(source) == masked


@pytest.mark.parametrize(
    "line", ["jobtape run --input a=URL", "jobtape run --archive=a=URL x", "sh -c \"j --input 'a=URL' x\""]
)
def test_a_source_is_masked_in_a_command_that_is_itself_recorded(line):
    typed, masked = (shlex.split(line.replace("URL", f"https://{one}@host/a?k={one}&l={one}")) for one in ("pw", "***"))
    assert mask_command(typed, {}) == masked


def test_a_pipe_behind_dev_fd_is_not_called_missing(node):
    with subprocess.Popen(["true"], stdout=subprocess.PIPE) as process:
        assert "neither a file nor a folder" in str(node.failure(f"/dev/fd/{process.stdout.fileno()}"))


def test_planning_loads_nothing_heavy():
    script = "import sys, jobtape._inputs.spec as s; s.parse_inputs(['a=b']); print(*sys.modules)"
    loaded = set(subprocess.check_output(python(script), text=True).split())
    assert not loaded & {"http.client", "ssl", "hashlib", "tarfile", "rich", "obstore", "psutil", "asyncio"}


def test_a_changed_file_is_fetched_again_though_its_size_and_time_are_kept(node, tmp_path):
    for text in (b"one", b"two", b"six"):
        (tmp_path / "ref").write_bytes(text)
        os.utime("ref", (1, 1))
        assert [node.get("ref"), node.get("ref")] == [("fetched", text), ("cached", text)]
    assert len(node.entries()) == 1


def test_a_folder_is_copied_with_its_links_and_times(node, tmp_path):
    (tmp_path / "tree/empty").mkdir(parents=True)
    (tmp_path / "tree/caf\udce9").write_bytes(b"in")
    (tmp_path / "blob").write_bytes(b"out")
    os.utime("blob", (5, 5))
    for name, target in {"inner": tmp_path / "tree/caf\udce9", "outer": "../blob", "dangling": "absent"}.items():
        (tmp_path / "tree" / name).symlink_to(target)
    with node.stage("tree") as staged:
        top = Path(staged.paths["x"])
        assert tree_of(top) == {"caf\udce9": b"in", "inner": b"in", "outer": b"out"}
        assert [os.readlink(top / name) for name in ("inner", "dangling")] == ["caf\udce9", "absent"]
        assert ((top / "empty").is_dir(), (top / "outer").lstat().st_mtime) == (True, 5)
    (tmp_path / "tree/empty/new").touch()
    for how in ("fetched", "cached"):
        with node.stage("tree") as staged:
            assert (staged.records[0].how, len(tree_of(staged.paths["x"]))) == (how, 4)


def test_what_cannot_be_copied_is_the_sources_fault(node, tmp_path):
    os.mkfifo("pipe")
    os.mkdir("tree")
    os.symlink(".", "here")
    said = {
        "absent": "absent: No such file or directory",
        "pipe": "neither a file nor a folder",
        f"tree#sha256={DIGEST}": "has no sha256",
        "here": "is the cache",
        "bad\x1bname": r"bad\x1bname",
    }
    for source, text in said.items():
        failure = node.failure(source)
        assert (text in str(failure), failure.cause, failure.blames_node) == (True, "missing-input", False)


def test_a_file_that_changes_while_it_is_read_is_read_again(node, tmp_path):
    (tmp_path / "ref").write_bytes(DATA)
    changes = [b"new"]

    def change(progress):
        if progress.phase == "fetching":
            (tmp_path / "ref").write_bytes(changes.pop())

    assert node.get("ref", report=change) == ("fetched", b"new")
    assert node.get("ref") == ("cached", b"new")
    changes += [b"x" * size for size in range(10, 50)]
    (tmp_path / "ref").touch()
    assert "kept changing" in str(node.failure("ref", report=change))


def test_a_changed_url_is_fetched_again_and_a_pinned_one_asks_nothing(node, origin):
    url = origin.add("r é.fa", DATA)
    assert [node.get(url)[0] for _ in range(2)] == ["fetched", "cached"]
    assert node.get(f"{url}#sha256={DIGEST}")[0] == "fetched"
    origin.add("r é.fa", b"new")
    assert node.get(url) == ("fetched", b"new")
    origin.requests.clear()
    assert (node.get(f"{url}#sha256={DIGEST}"), origin.requests) == (("cached", DATA), [])


@pytest.mark.slow
def test_a_time_of_this_very_second_is_not_trusted(node, origin):
    now = email.utils.formatdate(1e9, usegmt=True)

    def answer(request):
        request.date_time_string = lambda: now

    origin.hook, origin.headers_of = answer, lambda data: {"Last-Modified": now}
    assert [node.get(origin.add("ref", data))[1] for data in (b"one", b"two")] == [b"one", b"two"]


def test_a_server_that_makes_up_a_tag_for_each_answer_still_serves(node, origin):
    tags = itertools.count()
    origin.headers_of = lambda data: {"ETag": f'"{next(tags)}"'}
    assert node.get(origin.add("ref", DATA)) == ("fetched", DATA)


@pytest.mark.parametrize("step", ["stall", "cut"])
def test_a_url_that_changes_while_it_is_read_is_read_again(node, origin, step):
    origin.plan.append(step)
    origin.resume.set()

    def swap(request):
        if origin.downloads:
            origin.add("ref", DATA[::-1])

    origin.hook = swap
    assert node.get(origin.add("ref", DATA)) == ("fetched", DATA[::-1])


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_broken_download_is_resumed_or_begun_again(node, origin, has_ranges):
    origin.plan, origin.has_ranges = ["cut", 503, "cut"], has_ranges
    assert node.get(f"{origin.add('ref', DATA)}#sha256={DIGEST}") == ("fetched", DATA)
    last = origin.downloads[-1].headers["Range"]
    assert (len(origin.downloads), last) == (4, "bytes=150000-" if has_ranges else None)


@pytest.mark.parametrize(
    ("status", "cause", "tries"), [(404, "missing-input", 1), (403, "permission-denied", 1), (503, "network", 6)]
)
def test_a_failure_has_its_cause_and_is_not_cached(node, origin, status, cause, tries):
    origin.plan += [status] * tries
    failure = node.failure(url := origin.add("ref", DATA))
    assert (failure.cause, failure.blames_node, len(origin.downloads)) == (cause, False, tries)
    assert node.get(url) == ("fetched", DATA)


def test_a_wrong_digest_a_dead_server_and_a_short_body_leave_nothing(node, origin):
    failure = node.failure(f"{origin.add('ref', b'other')}#sha256={DIGEST}")
    assert (f"not {DIGEST}" in str(failure), failure.blames_node) == (True, False)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        failure = node.failure(f"http://127.0.0.1:{unheard.getsockname()[1]}/ref")
    assert (failure.cause, "Connection refused (tried 6 times)" in str(failure)) == ("network", True)
    for headers, body in (({"Content-Length": 9}, b"abc"), ({"Transfer-Encoding": "chunked"}, b"3\r\nabc\r\n")):
        origin.hook = lambda request, h=headers, b=body: request.answer(200, h) and request.wfile.write(b)
        assert node.failure(origin.url + "/short").cause == "network"


def test_credentials_go_to_their_own_server_and_nowhere_else(node, origin):
    with Origin() as mirror:
        place = mirror.add("ref", DATA) + "?key=hunter2"
        origin.hook = lambda request: request.answer(302, {"Location": "/b" if "/a" in request.path else place})
        url = origin.url.replace("//", "//me:hunter2%2F@") + "/a?key=hunter2"
        with node.stage(url) as staged:
            kept = [repr(staged.records).encode(), *map(os.fsencode, node.path.rglob("*"))]
            kept += tree_of(node.path).values()
        mirror.files.clear()
        kept.append(str(node.failure(url)).encode())
    assert not [one for one in kept if b"hunter2" in one]
    assert {one.headers["Authorization"] for one in origin.requests} == {
        "Basic " + base64.b64encode(b"me:hunter2/").decode()
    }
    assert {one.headers["Authorization"] for one in mirror.requests} == {None}


def test_a_cookie_from_a_redirect_goes_back_to_its_own_host_alone(node, origin):
    def sign_in(request):
        if request.headers["Cookie"] != "session=hunter2":
            return request.answer(302, {"Location": request.path, "Set-Cookie": "session=hunter2"})
        return request.answer(302, {"Location": place})

    with Origin() as mirror:
        place, origin.hook = mirror.add("ref", DATA).replace("127.0.0.1", "localhost"), sign_in
        assert node.get(origin.url.replace("//", "//me:word@") + "/ref") == ("fetched", DATA)
    assert {one.headers["Cookie"] for one in mirror.requests} == {None}
    assert not [one for one in tree_of(node.path).values() if b"hunter2" in one]


def test_a_url_signed_afresh_for_get_alone_is_one_input(node, origin):
    origin.hook = lambda request: request.command == "HEAD" and request.answer(403)
    url = origin.add("ref", DATA)
    queries = ("id=1&X-Amz-Signature=a", "id=1&X-Amz-Signature=b", "id=2&X-Amz-Signature=a")
    assert [node.get(f"{url}?{query}")[0] for query in queries] == ["fetched", "cached", "fetched"]


@pytest.mark.parametrize(("place", "said"), [("/again", "more than 10 times"), ("file:///x", "not an HTTP URL")])
def test_bad_redirects(node, origin, place, said):
    origin.hook = lambda request: request.answer(307, {"Location": place})
    assert said in str(node.failure(origin.url + "/ref"))


def test_a_metadata_address_is_not_asked(node, origin, monkeypatch):
    assert [web.is_metadata_address(one) for one in ("169.254.0.9", "10.0.0.1", "host")] == [True, False, False]
    monkeypatch.setattr(web, "is_metadata_address", lambda address: address == "127.0.0.1")  # Ours stands in.
    url = origin.add("ref", DATA).replace("127.0.0.1", "localhost")
    assert ("--credentials instance" in str(node.failure(url)), origin.requests) == (True, [])


def test_a_metadata_address_is_not_asked_after_a_redirect_or_through_a_proxy(node, origin, monkeypatch):
    monkeypatch.setattr(web, "is_metadata_address", lambda address: address == "127.0.0.2")  # This one stands in.
    guarded = origin.url.replace("127.0.0.1", "127.0.0.2") + "/ref"
    origin.hook = lambda request: request.answer(302, {"Location": guarded})
    assert "--credentials instance" in str(node.failure(origin.url + "/moved"))
    monkeypatch.setenv("http_proxy", origin.url)
    assert "--credentials instance" in str(node.failure(guarded))
    assert [one.path for one in origin.requests] == ["/moved"]


def test_a_host_with_an_accent_is_sent_as_punycode(node, origin, monkeypatch):
    monkeypatch.setenv("http_proxy", origin.url)
    node.failure("http://bücher.example/ref")
    assert {one.path for one in origin.requests} == {"http://xn--bcher-kva.example/ref"}


def test_a_callers_debug_log_gets_no_signed_url(node, origin, caplog):
    caplog.set_level("DEBUG")
    assert node.get(origin.add("ref", DATA) + "?sig=hunter2") == ("fetched", DATA)
    assert "hunter2" not in caplog.text


def test_a_compressed_answer_is_kept_as_it_was_sent(node, origin):
    origin.headers_of = lambda data: {"Content-Encoding": "gzip"}
    assert node.get(origin.add("ref.gz", packed := gzip.compress(DATA))) == ("fetched", packed)


def test_a_silent_server_and_a_refusing_proxy_are_named(node, origin, monkeypatch):
    monkeypatch.setattr(web, "_SILENCE_S", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/ref"
        assert "127.0.0.1: no answer in time" in str(node.failure(url))
    monkeypatch.setattr(web, "_SILENCE_S", 30)
    monkeypatch.setenv("https_proxy", origin.url)
    origin.hook = lambda request: request.answer(407)
    assert "the proxy 127.0.0.1 answered 407" in str(node.failure(url.replace("http", "https")))


@needs("openssl")
def test_https_directly_and_through_a_proxy(node, origin, monkeypatch):
    def tunnel(request):
        if request.command != "CONNECT":
            return False
        with socket.create_connection(("127.0.0.1", secure.server_port)) as far, contextlib.suppress(OSError):
            request.answer(200)
            other = {far: request.connection, request.connection: far}
            while data := (end := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[end].sendall(data)
        return True

    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=t"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    with Origin(tls) as secure:
        assert "certificate is not trusted" in str(node.failure(url := secure.add("ref", DATA)))
        monkeypatch.setenv("SSL_CERT_FILE", os.path.abspath("cert"))
        assert node.get(url) == ("fetched", DATA)
        origin.hook = tunnel
        for name in ("https_proxy", "http_proxy"):
            monkeypatch.setenv(name, origin.url.replace("//", "//me:pass@"))
        assert node.get(secure.add("far", DATA)) == ("fetched", DATA)
        assert {(one.command, one.headers["Proxy-Authorization"]) for one in origin.requests} == {
            ("CONNECT", "Basic bWU6cGFzcw==")
        }
        assert not any(one.headers["Proxy-Authorization"] for one in secure.requests)
        secure.hook = lambda request: request.answer(302, {"Location": origin.add("plain", DATA)})
        assert "from HTTPS to plain HTTP" in str(node.failure(url))
        assert node.get(f"{url}#sha256={DIGEST}") == ("fetched", DATA)
        assert origin.requests[-1].path == origin.url + "/plain"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    node.get(origin.url + "/plain")
    assert origin.requests[-1].path == "/plain"


def test_objects_and_prefixes(node, s3, metadata, monkeypatch):
    url = os.environ["JOBTAPE_STORE"]
    bucket = backend_for(Location(url))
    files = {"a b.fa": DATA, "deep/er/empty": b"", "deep/c": b"c"}
    for key, data in files.items():
        bucket.put(f"refs/{key}", [data])
    assert [node.get(f"{url}/refs/a b.fa") for _ in range(2)] == [("fetched", DATA), ("cached", DATA)]
    bucket.put("refs/a b.fa", [DATA + b"more"])
    assert node.get(f"{url}/refs/a b.fa") == ("fetched", DATA + b"more")
    with node.stage(f"{url}/refs") as staged:
        assert tree_of(staged.paths["x"]) == files | {"a b.fa": DATA + b"more"}
    for absent in (f"{url}/ref", "s3://no-such-bucket/ref"):
        assert node.failure(absent).cause == "missing-input"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2")
    assert node.failure(f"{url}/refs/a b.fa").cause == "permission-denied"
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "there are no S3 credentials" in str(node.failure(f"{url}/refs/a b.fa"))
    assert metadata.requests == []


@pytest.fixture
def bucket(origin, metadata, monkeypatch):
    """The web server passes for S3, where a test needs it to misbehave."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", origin.url)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    origin.headers_of = lambda data: {"ETag": '"1"', "Last-Modified": "Mon, 02 Mar 2020 10:00:00 GMT"}
    origin.add("bucket/ref", DATA * 5)
    return "s3://bucket/ref"


def test_a_broken_object_is_resumed(node, origin, bucket):
    origin.plan += ["cut"] * 4
    assert node.get(bucket) == ("fetched", DATA * 5)
    assert origin.downloads[-1].headers["Range"]


@pytest.mark.parametrize("stage", ["asking", "reading"])
def test_cancelling_closes_the_connection_to_an_object_store(node, origin, bucket, stage):
    origin.plan.append("stall")
    origin.hook = lambda request: stage == "asking" and not request.stall()
    task = node.begin(bucket)
    wait_for(lambda: origin.stalls)
    task.cancellation.cancel()
    assert isinstance(task.exception(), StagingCancelled)
    wait_for(lambda: origin.hang_ups, timeout_s=20)  # Sooner than obstore would give up by itself.
    assert node.leftovers() == []
