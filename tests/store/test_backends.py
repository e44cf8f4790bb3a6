"""One contract, which every back end inherits.

To run it against a real service too, name a place where it may write: TEST_STORE=gs://bucket/scratch or
TEST_STORE=az://container/scratch, with that cloud's usual variables.
"""

import email.utils
import os
import resource
import threading
import time
import urllib.parse
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from stores import Mock, set_variables
from support import needs_root, numbered_lines
from tapes import Taping

import jobtape
from jobtape._base.errors import Refused, StoreUnavailable
from jobtape._base.settings import Location, Settings
from jobtape._format.packs import add_member
from jobtape._store.backends import objects
from jobtape._store.backends.connect import backend_for, create_if_absent
from jobtape._store.backends.interface import StoreMissing

REAL_STORE = os.environ.get("TEST_STORE")
REAL_VARIABLES = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))}


def keys_of(backend, prefix=""):
    return [entry.key for entry in backend.walk(prefix)]


class ReadingContract:
    """Wants the fixtures `holding`, which makes a back end from a dict, and `missing`, a store's URL."""

    def test_an_object_reads_back_exactly(self, holding):
        data = bytes(range(256)) * 5000
        assert holding({"a/b/c.zst": data}).get("a/b/c.zst") == data

    def test_a_range_is_cut_short_at_the_end(self, holding):
        backend = holding({"ten": b"0123456789", "empty": b""})
        for key, data in (("ten", b"0123456789"), ("empty", b"")):
            for start in (0, 3, 9, 10, 11):
                for end in (None, 0, 3, 10, 11):
                    assert backend.get(key, start, end) == data[start:end], (key, start, end)

    def test_a_missing_object_is_none(self, holding):
        backend = holding({"a/b": b"1"})
        for key in ("a/c", "b/c", "a/bb", "a", "a/b/c"):
            assert [backend.get(key), backend.get(key, 1, 5), backend.get(key, 2, 2)] == [None] * 3, key

    def test_a_walk_is_in_the_order_of_keys(self, holding):
        keys = ["a-b/x", "a.b", "a/b-c", "a/b.c", "a/b/c", "a/b0", "a0", "b_c/d"]
        assert keys_of(holding(dict.fromkeys(reversed(keys), b""))) == keys

    def test_a_prefix_is_a_whole_folder(self, holding):
        backend = holding(dict.fromkeys(["job/a", "job/b/c", "job-2/a", "jobs/a"], b""))
        assert keys_of(backend, "job/") == ["job/a", "job/b/c"]
        assert keys_of(backend, "jo/") == keys_of(backend, "job/b/c/") == []

    def test_an_entry_has_its_size_and_time(self, holding):
        began_s = time.time()
        (entry,) = holding({"a/b": b"12345"}).walk("a/")
        assert entry.size == 5
        assert began_s - 5 <= entry.modified_us / 1e6 <= time.time() + 5

    def test_names_are_those_directly_below(self, holding):
        backend = holding(dict.fromkeys(["r/b/1", "r/a-b/1", "r/a/deep/1", "r/a/2", "r/file", "s/c/1"], b""))
        assert backend.names("r/") == ["a-b/", "a/", "b/", "file"]
        assert backend.names("") == ["r/", "s/"]
        assert backend.names("none/") == []

    def test_a_missing_store_is_not_an_empty_one(self, missing):
        for call in (lambda it: it.get("a"), lambda it: it.get("a", 1, 1), keys_of, lambda it: it.names("a/")):
            with pytest.raises(StoreMissing, match=r"cannot read the store .*: there is no such"):
                call(backend_for(Location(missing)))


class Contract(ReadingContract):
    """Wants the fixtures `backend`, which is empty, and `missing`."""

    @pytest.fixture
    def holding(self, backend):
        def fill(contents):
            for key, data in contents.items():
                backend.put(key, [data])
            return backend

        return fill

    def test_put_joins_its_parts_and_replaces(self, backend):
        backend.put("a/b", [b"a longer one"])
        backend.put("a/b", [b"one", b"", b"two"])
        backend.put("a/c", [])
        assert (backend.get("a/b"), backend.get("a/c")) == (b"onetwo", b"")

    def test_create_leaves_what_is_there(self, backend):
        assert backend.create("a/b", b"first")
        assert not backend.create("a/b", b"second")
        assert (backend.get("a/b"), keys_of(backend)) == (b"first", ["a/b"])

    def test_one_of_racing_creates_wins(self, backend):
        start = threading.Barrier(6)

        def race(key, data):
            start.wait()
            return backend.create(key, data)

        entrants = [b"%d" % number for number in range(6)]
        with ThreadPoolExecutor(6) as pool:
            for key in ("a/1", "b/c/2", "a/3"):
                won = pool.map(race, [key] * 6, entrants)
                assert [data for data, has_won in zip(entrants, won, strict=True) if has_won] == [backend.get(key)]

    def test_no_reader_sees_part_of_an_object(self, backend):
        versions = [bytes([number]) * (300_000 + number) for number in range(6)]
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(lambda: [backend.put("a/b", [data[:9], data[9:]]) for data in versions])
            while not writing.done():
                assert backend.get("a/b") in (None, *versions)
                assert keys_of(backend) in ([], ["a/b"])
            writing.result()

    def test_delete_takes_many_keys_and_missing_ones(self, holding):
        backend = holding(dict.fromkeys(["a/1", "a/2", "b/c/1", "kept/1"], b"x"))
        backend.delete([])
        backend.delete(["a/0"])
        backend.delete(["a/1", *(f"a/missing-{number}" for number in range(self.many)), "b/c/1", "a/2"])
        assert (keys_of(backend), backend.names("")) == (["kept/1"], ["kept/"])

    def test_tidy_spares_objects(self, holding):
        backend = holding({"a/b": b"1"})
        backend.tidy("a/", time.time_ns())
        assert backend.get("a/b") == b"1"

    def test_no_write_creates_the_store(self, missing):
        backend = backend_for(Location(missing))
        for call in (lambda: backend.put("a/b", []), lambda: backend.create("a", b""), lambda: backend.delete(["a"])):
            with pytest.raises(StoreMissing, match="cannot write the store"):
                call()

    def test_a_store_of_a_newer_format_is_refused(self, backend):
        assert [create_if_absent(backend, "it") for _ in range(2)] == [True, False]
        backend.put("jobtape.json", [b'{"format": 99}'])
        with pytest.raises(Refused, match="upgrade jobtape"):
            create_if_absent(backend, "it")

    many = 1100  # More than S3 takes in one request.


class TestFolder(Contract):
    @pytest.fixture
    def backend(self, jt):
        jt.store.mkdir()
        return backend_for(Location(str(jt.store)))

    @pytest.fixture
    def missing(self, tmp_path):
        return str(tmp_path / "missing")

    def test_a_write_that_fails_halfway_leaves_nothing(self, jt, backend):
        backend.put("a/old", [b"old"])
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
        try:
            for key in ("a/old", "a/new"):
                with pytest.raises(StoreUnavailable, match="File too large"):
                    backend.put(key, [bytes(1 << 20)] * 17)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (os.listdir(jt.store / "a"), backend.get("a/old")) == (["old"], b"old")

    def test_what_a_killed_write_left_is_hidden_and_then_tidied(self, jt, backend):
        (jt.store / "a").mkdir()
        (left := jt.store / "a/.writing-0123").write_bytes(b"half")
        backend.tidy("a/", left.stat().st_mtime_ns // 1000 - 10**6)
        assert left.exists() and keys_of(backend) == []
        backend.tidy("a/", left.stat().st_mtime_ns // 1000 + 10**6)
        assert os.listdir(jt.store) == []

    def test_create_works_without_hard_links(self, backend, monkeypatch):
        def link(*_):
            raise PermissionError(1, "Operation not permitted")

        monkeypatch.setattr(os, "link", link)
        assert [backend.create("a", b"1"), backend.create("a", b"2"), backend.get("a")] == [True, False, b"1"]

    def test_a_file_in_place_of_the_store_is_not_an_empty_store(self, jt):
        jt.store.touch()
        for call in (lambda it: it.get("a"), keys_of, lambda it: it.put("a/b", [])):
            with pytest.raises(StoreUnavailable, match="Not a directory"):
                call(backend_for(Location(str(jt.store))))

    @needs_root
    def test_what_it_makes_has_the_group_and_mode_of_the_root(self, jt, backend):
        os.chown(jt.store, -1, 4321)
        jt.store.chmod(0o770)
        backend.put("a/b", [])
        made = [(jt.store / name).stat() for name in ("a", "a/b")]
        assert [(found.st_gid, found.st_mode & 0o777) for found in made] == [(4321, 0o770), (4321, 0o660)]


class TestS3(Contract):
    @pytest.fixture
    def backend(self, s3):
        return backend_for(Settings().location())

    @pytest.fixture
    def missing(self, s3):
        return "s3://no-such-bucket/logs"

    def test_a_store_sees_nothing_beside_its_prefix(self, backend):
        backend_for(Location(os.environ["JOBTAPE_STORE"] + "-2")).put("a/b", [b"1"])
        assert keys_of(backend) == backend.names("") == []

    def test_a_server_that_is_down_is_named_in_one_line(self, s3, backend):
        s3.refuse()
        with pytest.raises(StoreUnavailable, match=r"\Acannot write the store s3://\S+: 127.0.0.1:\d+: [\w ]{5,60}\Z"):
            backend.put("a", [b"1"])


class TestGcsMock(Contract):
    """Shows that our side copes with GCS's dialect as we understand it, and nothing about the service."""

    many = 20

    @pytest.fixture(autouse=True)
    def service(self, metadata, monkeypatch):
        monkeypatch.setattr(objects, "_GCS_PAUSE_S", objects._GCS_PAUSE_S * Gcs.SECOND_S)
        with Mock((gcs := Gcs()).answer) as mock:
            set_variables(monkeypatch, GOOGLE_BASE_URL=mock.url, GOOGLE_BEARER_TOKEN="a-token")
            yield
        assert not metadata.requests and not gcs.written_too_soon

    @pytest.fixture
    def backend(self):
        return backend_for(Location("gs://bucket/logs"))

    @pytest.fixture
    def missing(self):
        return "gs://missing/logs"

    def test_a_tape_past_its_limit_does_not_write_its_status_too_often(self):
        taping = Taping(store="gs://bucket/logs", keep=9000, segment_size=4096)
        for _ in range(6):
            taping.write(numbered_lines(2000)).ship()
        taping.finish()
        assert jobtape.Store("gs://bucket/logs").tape("j").tail(lines=1) == b"2000\n"


class Gcs:
    """As much of the XML API as jobtape uses, with one bucket and two objects to a page."""

    SECOND_S = 0.1  # GCS allows one write a second to an object. Its seconds pass faster here.

    def __init__(self):
        self.written_too_soon = []
        self._written_at = {}
        self._objects = {}
        self._lock = threading.Lock()

    def answer(self, request):
        url = urllib.parse.urlsplit(request.path)
        bucket, _, key = urllib.parse.unquote(url.path[1:]).partition("/")
        with self._lock:
            if request.headers["Authorization"] != "Bearer a-token":
                return self._error(401, "AuthenticationRequired")
            if bucket != "bucket":
                return self._error(404, "NoSuchBucket")
            return self._on_object(request, key) if key else self._list(dict(urllib.parse.parse_qsl(url.query)))

    def _on_object(self, request, key):
        headers = {"ETag": '"1"', "x-goog-generation": 1, "Last-Modified": email.utils.formatdate(usegmt=True)}
        if request.command == "PUT":
            if request.headers["x-goog-if-generation-match"] == "0" and key in self._objects:
                return self._error(412, "PreconditionFailed")
            if time.monotonic() < self._written_at.get(key, 0) + self.SECOND_S:
                self.written_too_soon.append(key)
                return self._error(429, "SlowDown")
            self._objects[key], self._written_at[key] = request.body, time.monotonic()
            return 200, b"", headers
        if (data := self._objects.get(key)) is None:
            return self._error(404, "NoSuchKey")
        if request.command == "DELETE":
            del self._objects[key]
            return 204, b""
        if not request.headers["Range"]:
            return 200, data, headers
        first, last = request.headers["Range"].removeprefix("bytes=").split("-")
        if not (part := data[int(first) : int(last) + 1 if last else None]):
            return self._error(416, "InvalidRange")
        return 206, part, headers | {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"}

    def _list(self, query):
        prefix, rows = query.get("prefix", ""), {}
        for key in sorted(key for key in self._objects if key.startswith(prefix)):
            name, is_folder, _ = key.removeprefix(prefix).partition("/")
            if is_folder and "delimiter" in query:
                rows[name + "/"] = f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
            else:
                facts = f"<Size>{len(self._objects[key])}</Size><LastModified>{datetime.now(UTC):%FT%TZ}</LastModified>"
                rows[key] = f"<Contents><Key>{key}</Key>{facts}</Contents>"
        first = int(query.get("continuation-token", 0))
        more = f"<NextContinuationToken>{first + 2}</NextContinuationToken>" * (len(rows) > first + 2)
        page = "".join(list(rows.values())[first : first + 2])
        return 200, f"<ListBucketResult>{page}{more}</ListBucketResult>".encode()

    def _error(self, status, code):
        return status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()


class TestZip(ReadingContract):
    @pytest.fixture(params=["exported", "zipped again"])
    def holding(self, request, tmp_path):
        def fill(contents):
            with zipfile.ZipFile(tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
                for key, data in contents.items():
                    if request.param == "exported":
                        add_member(archive, key, data, time.time_ns() // 1000)
                    else:
                        archive.writestr(zipfile.ZipInfo(key, time.gmtime()[:6]), data, zipfile.ZIP_DEFLATED)
            return backend_for(Location(str(tmp_path / "export.zip")))

        return fill

    @pytest.fixture
    def missing(self, tmp_path):
        return str(tmp_path / "missing.zip")

    def test_writes_are_refused(self, holding):
        backend = holding({"a": b"1"})
        for call in (lambda: backend.put("b", []), lambda: backend.create("b", b""), lambda: backend.delete(["a"])):
            with pytest.raises(Refused, match="can only be read"):
                call()


if REAL_STORE:

    class TestRealStore(Contract):
        @pytest.fixture(autouse=True)
        def signed_in(self, isolated, monkeypatch):
            set_variables(monkeypatch, **REAL_VARIABLES)

        @pytest.fixture
        def backend(self):
            backend = backend_for(Location(f"{REAL_STORE}/{os.urandom(8).hex()}"))
            yield backend
            backend.delete(keys_of(backend))

        @pytest.fixture
        def missing(self):
            return f"{REAL_STORE.partition(':')[0]}://missing-{os.urandom(16).hex()}"
