"""The compute log manager, called as Dagster calls it. test_dagster_runs.py has whole runs and the webserver."""

import asyncio
import importlib.metadata
import importlib.util
import json
import os
import queue
import re
import subprocess
import sys
import tarfile
import threading

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from stores import shipped_size
from support import python, wait_for

import jobtape

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("dagster"), reason="needs Dagster")]

KEY = ["run", "compute_logs", "step"]


@pytest.fixture
def make(monkeypatch):
    from jobtape.dagster import JobtapeComputeLogManager

    monkeypatch.setenv("DAGSTER_DISABLE_TELEMETRY", "1")
    made = []
    yield lambda **options: made.append(JobtapeComputeLogManager(**options)) or made[-1]
    for manager in made:
        manager.dispose()
    assert not [thread for thread in threading.enumerate() if thread.name == "jobtape-subscription"]


@pytest.fixture
def manager(make):
    return make()


@pytest.fixture
def instance(tmp_path, make, request):
    """A test's parameter for it is True if it is to be jobtape's own class."""
    from dagster import DagsterInstance

    config = {"module": "jobtape.dagster", "class": "JobtapeComputeLogManager"}
    overrides = {"compute_logs": config, "telemetry": {"enabled": False}}
    if getattr(request, "param", False):
        overrides["instance_class"] = {"module": "jobtape.dagster", "class": "JobtapeInstance"}
    with DagsterInstance.local_temp(str(tmp_path), overrides=overrides) as made:
        yield made


def io_type(stream="stdout"):
    from dagster._core.storage.compute_log_manager import ComputeIOType

    return ComputeIOType(stream)


def append(manager, key, data, stream="stdout"):
    with manager.open_log_stream(key, io_type(stream)) as file:
        file.write(data)


def chunks_of(manager, key, max_bytes):
    chunks, offset = [], 0
    while (found := manager.get_log_data_for_type(key, io_type(), offset, max_bytes))[0]:
        chunks.append(found[0])
        offset = found[1]
    return chunks


@pytest.fixture(scope="session")
def conformance_source(pytestconfig):
    version = importlib.metadata.version("dagster")
    folder = pytestconfig.cache.mkdir(f"dagster-{version}")
    if not list(folder.glob("*.tar.gz")):
        download = ["download", "--quiet", "--no-deps", "--no-binary", ":all:", "--no-build-isolation"]
        subprocess.run([sys.executable, "-m", "pip", *download, f"dagster=={version}", "--dest", folder], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        name = f"dagster-{version}/dagster_tests/storage_tests/utils/compute_log_manager.py"
        if name not in archive.getnames():
            pytest.skip(f"the source distribution of Dagster {version} has no tests")
        return archive.extractfile(name).read()


def test_it_passes_dagsters_conformance_class(conformance_source, both_stores, tmp_path):
    (tmp_path / "conformance.py").write_bytes(conformance_source)
    (tmp_path / "test_ours.py").write_text(
        "import conformance, os, pytest, jobtape.dagster\n"
        "class TestOurs(conformance.TestComputeLogManager):\n"
        "    __test__ = True\n"
        "    @pytest.fixture\n"
        "    def compute_log_manager(self, tmp_path):\n"
        "        store = os.environ['JOBTAPE_STORE'] + '/' + tmp_path.name\n"
        "        return jobtape.dagster.JobtapeComputeLogManager(store=store)\n"
        "    write_manager = read_manager = compute_log_manager\n"
    )
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run([sys.executable, "-m", "pytest", "-v"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    only_for_dagsters_cloud_class = {"streaming", "truncation", "complete_checks"}
    assert set(re.findall(r"::test_(\w+) SKIPPED", result.stdout)) <= only_for_dagsters_cloud_class
    assert result.stdout.count(" PASSED") >= 5


def test_a_log_that_is_missing_reads_as_none_before_and_after_there_is_a_store(manager):
    for _ in range(2):
        assert manager.get_log_data(KEY, "3:4")[1:] == (None, None, "3:4")
        assert not manager.is_capture_complete(KEY)
        assert manager.get_log_keys_for_log_key_prefix(KEY[:2], io_type()) == []
        assert manager.get_captured_local_path(KEY, "out") is None
        manager.delete_logs(KEY)
        manager.delete_logs(prefix=KEY[:1])
        append(manager, ["other"], "x")


def test_a_cursor_resumes_each_stream_while_the_capture_runs_and_after(manager):
    with manager.capture_logs(KEY):
        os.write(1, b"one\n")
        os.write(2, b"warning\n")
        wait_for(lambda: manager.get_log_data(KEY).cursor == "4:8")
        assert manager.get_log_data(KEY, max_bytes=2)[1:] == (b"on", b"wa", "2:2")
        os.write(1, b"two\n")
    assert manager.get_log_data(KEY, "4:8")[1:] == (b"two\n", b"", "8:8")
    assert manager.get_log_data(KEY, "8:99")[1:] == (b"", b"", "8:99")
    assert manager.get_log_data(KEY, max_bytes=0)[1:] == (b"", b"", "0:0")


@settings(max_examples=25)
@given(st.lists(st.text("aé€😀\n").map(str.encode) | st.binary(max_size=4), max_size=3), st.integers(1, 6))
@example([b"\xe2\x82"], 1)
@example([b"a\xf0\x9f", b"\x98\x80"], 2)
def test_chunks_add_up_to_the_log_and_split_no_character(manager, parts, max_bytes):
    key = ["chunks", os.urandom(8).hex()]
    for part in parts:
        append(manager, key, part)
    chunks, whole = chunks_of(manager, key, max_bytes), b"".join(parts)
    assert b"".join(chunks) == whole
    assert "".join(chunk.decode(errors="replace") for chunk in chunks) == whole.decode(errors="replace")
    assert all(len(chunk) <= max(max_bytes, 4) for chunk in chunks)


def test_what_the_webserver_shows_is_valid_and_a_download_is_exact(manager):
    append(manager, KEY, b"a\xffb")
    updates = []
    manager.subscribe(KEY)(updates.append)
    for shown in (manager.get_log_data(KEY), *updates):
        assert (shown.stdout.decode(), shown.cursor) == ("a\ufffdb", "3:0")
    with open(manager.get_captured_local_path(KEY, "out"), "rb") as download:
        assert updates and download.read() == b"a\xffb"


def test_half_a_character_waits_for_its_other_half(manager):
    with manager.open_log_stream(KEY, io_type()) as file:
        file.write("a€".encode()[:3])
        wait_for(lambda: manager.get_log_data(KEY).stdout)
        assert manager.get_log_data(KEY)[1:] == (b"a", None, "1:0")
        file.write("a€".encode()[3:])
    assert manager.get_log_data(KEY, "1:0").stdout == "€".encode()


@pytest.mark.parametrize("max_bytes", [None, 1000])
def test_a_huge_log_has_its_head_a_line_for_the_gap_and_its_end(make, max_bytes):
    manager = make(keep="64K", segment_size="16K", quiet=True)
    with manager.capture_logs(KEY):
        print("begin", "€" * 1_000_000, "the end", sep="")
    text = "".join(chunk.decode() for chunk in chunks_of(manager, KEY, max_bytes))
    assert re.fullmatch(r"begin€+\njobtape: gap of .* dropped to stay within --keep\n€+the end\n", text)
    with open(manager.get_captured_local_path(KEY, "out")) as download:
        assert download.read() == text


def test_a_download_is_private_and_is_cleared_away(manager):
    append(manager, KEY, "text")
    path = manager.get_captured_local_path(KEY, "out")
    assert os.stat(os.path.dirname(path)).st_mode & 0o077 == 0
    assert [manager.get_captured_local_path(KEY, extension) for extension in ("err", "complete")] == [None, None]
    manager.dispose()
    assert not os.path.exists(os.path.dirname(path))


def test_a_subscriber_gets_each_write_from_its_cursor_and_then_the_end(both_stores, manager):
    updates = queue.Queue()
    with manager.capture_logs(KEY):
        os.write(1, b"old new")
        wait_for(lambda: manager.get_log_data(KEY).stdout)
        subscription = manager.subscribe(KEY, "4:0")(updates.put)
        assert updates.get_nowait().stdout == b"new"
        os.write(2, b"now\n")  # The end of an unfinished line is held back if a secret could begin so.
        assert updates.get(timeout=30)[1:] == (b"", b"now\n", "7:4")
        assert not subscription.is_complete
    assert updates.get(timeout=30)[1:] == (None, None, "7:4")
    assert subscription.is_complete


def test_a_subscriber_may_come_first_and_may_leave(manager):
    stayed, left = queue.Queue(), []
    manager.subscribe(KEY)(stayed.put)
    manager.subscribe(KEY)(left.append).dispose()
    assert stayed.get_nowait().cursor == "0:0"
    append(manager, KEY, "text")
    assert stayed.get(timeout=30).stdout == b"text"
    assert [update.stdout for update in left] == [None]


def test_a_subscriber_catches_up_past_a_chunk_that_was_cut_short_for_a_character(manager):
    from dagster._core.storage.compute_log_manager import MAX_BYTES_CHUNK_READ

    append(manager, KEY, "€" * MAX_BYTES_CHUNK_READ)
    updates = []
    assert manager.subscribe(KEY)(updates.append).is_complete
    assert [len(update.stdout.decode()) for update in updates] == [MAX_BYTES_CHUNK_READ // 3] * 3 + [1]


def test_the_end_of_a_subscription_does_not_overtake_updates_queued_through_a_loop(manager):
    append(manager, KEY, "text")

    async def listen():
        loop, seen = asyncio.get_running_loop(), asyncio.Queue()
        subscription = manager.subscribe(KEY)

        def observe(_):
            loop.call_soon_threadsafe(lambda: seen.put_nowait(subscription.is_complete))

        thread = threading.Thread(target=subscription, args=[observe])
        thread.start()
        thread.join()
        return await seen.get(), subscription.is_complete

    assert asyncio.run(listen()) == (False, True)


def test_a_subscriber_outlasts_a_store_that_is_away(jt, manager, capfd):
    updates = queue.Queue()
    append(manager, KEY, "text")
    (jt.store / "jobs").rename(jt.folder / "jobs")
    (jt.store / "jobs").symlink_to("jobs")
    subscription = manager.subscribe(KEY)(updates.put)
    assert updates.get_nowait().stdout is None and "still trying" in capfd.readouterr().err
    (jt.store / "jobs").unlink()
    (jt.folder / "jobs").rename(jt.store / "jobs")
    assert updates.get(timeout=30).stdout == b"text"
    wait_for(lambda: subscription.is_complete)


def test_a_log_stream_takes_only_what_is_written_to_it_and_appends(manager, capfd):
    with manager.open_log_stream(KEY, io_type("stderr")) as file:
        os.write(2, b"not for the log")
        file.write("one\n")
    append(manager, KEY, b"two\n", "stderr")
    append(manager, KEY, "out\n")
    assert manager.get_log_data(KEY, "0:2")[1:] == (b"out\n", b"e\ntwo\n", "4:8")
    out, err = capfd.readouterr()
    assert out == "" and err.endswith("not for the log")


def test_stopping_a_log_stream_spares_the_daemon_that_writes_it(make, jt):
    """Here that is this process, which a SIGTERM would end."""
    manager = make(ship_every=0.05)
    with manager.open_log_stream(KEY, io_type()) as file:
        stop = jt.start("stop", "run", "--grace", "0s")
        wait_for(lambda: list(jt.store.glob("jobs/*/stops/*.json")))
        for size in (1, 2, 3):  # Each round of shipping looks for a stop first.
            file.write("\n")
            wait_for(lambda size=size: shipped_size("run") == size)
    assert stop.wait() == 0 and jt.attempt("run")["state"] == "succeeded"


def test_a_store_that_is_down_fails_no_step_and_loses_nothing(s3, manager, jt):
    s3.refuse()
    with manager.capture_logs(KEY):
        print("kept")
    with pytest.raises(jobtape.StoreUnavailable):
        manager.get_log_data(KEY)
    s3.restore()
    jt("ship")
    assert manager.get_log_data(KEY).stdout == b"kept\n"


def test_offsets_hold_when_two_writers_have_one_key(manager):
    with manager.open_log_stream(KEY, io_type()) as first:
        append(manager, KEY, "second\n")
        assert manager.get_log_data(KEY).cursor == "0:0" and not manager.is_capture_complete(KEY)
        first.write("first\n")
    assert manager.get_log_data(KEY).stdout == b"first\nsecond\n"


def test_ticks_and_backfills_log_through_dagsters_logger(instance, jt):
    from dagster._core.definitions.instigation_logger import InstigationLogger, get_instigation_log_records

    backfill = [["backfill", "abc", time] for time in ("20260310_235959", "20260311_000000")]
    ticks = [["repo", "sensor", tick] for tick in ("20260310_090000", "4711", "5001")]
    for key in (*backfill, *ticks):
        with InstigationLogger(key, instance) as logger:
            logger.info(f"at {key[-1]} é")
    manager, stderr = instance.compute_log_manager, io_type("stderr")
    assert [record["msg"] for record in get_instigation_log_records(instance, ticks[1])] == ["at 4711 é"]
    lines, cursor = manager.read_log_lines_for_log_key_prefix(["backfill", "abc"], None, stderr)
    assert [json.loads(line)["msg"] for line in lines if line] == [f"at {key[-1]} é" for key in backfill]
    assert not cursor.has_more_now
    assert manager.get_log_keys_for_log_key_prefix(["repo", "sensor"], stderr) == ticks
    assert manager.get_log_keys_for_log_key_prefix(["repo", "sensor"], io_type()) == []
    jobs = ["backfill.abc", "repo.sensor.20260310", "repo.sensor.4000", "repo.sensor.5000"]
    assert sorted(job["job"] for job in jt.json("ls")) == jobs


def test_any_key_is_a_log_of_its_own(manager):
    keys = [["a.b", "c"], ["a", "b", "c"], ["a/b", "c"], ["a_b", "c"], ["last"], ["..", ".."], [""], ["a", "c@1"]]
    keys += [["a", "c@2"], ["a", "\0\udcff%41"], ["x" * 300, "1"], ["x" * 301, "1"]]
    for number, key in enumerate(keys):
        append(manager, key, str(number))
    assert [int(manager.get_log_data(key).stdout) for key in keys] == list(range(len(keys)))
    manager.delete_logs(prefix=["a"])
    manager.delete_logs(prefix=["x" * 300])
    gone = [key for key in keys if manager.get_log_data(key).stdout is None]
    assert gone == [key for key in keys if key[0] in ("a", "x" * 300)]


def test_dagster_neither_reads_nor_deletes_what_it_did_not_record(jt, manager):
    jt("run", "--job", "run", "--task", "step", "--", "echo", "private")
    assert manager.get_log_data(KEY).stdout is None
    append(manager, KEY, "text")
    manager.delete_logs(prefix=["run"])
    assert manager.get_log_data(KEY).stdout is None
    assert jt("logs", "run").stdout == b"private\n"


def test_deleting_a_runs_logs_removes_its_job_unless_one_is_open(jt, manager):
    append(manager, KEY, "text")
    with manager.open_log_stream([*KEY[:2], "open"], io_type()), pytest.raises(jobtape.Refused, match="still running"):
        manager.delete_logs(prefix=["run"])
    assert manager.get_log_data(KEY).stdout == b"text"
    manager.delete_logs(prefix=["run"])
    assert jt.json("ls") == []


def test_a_location_is_a_command_that_prints_the_log(manager, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=":")
    for attempt in ("first", "second"):
        append(manager, ["run", "compute_logs", f"map[it's]@{attempt}"], attempt)
    metadata = manager.get_log_metadata(["run", "compute_logs", "map[it's]@first"])
    assert subprocess.check_output(metadata.stdout_location, shell=True) == b"first"
    assert metadata.stderr_download_url == "/logs/run/compute_logs/map%5Bit%27s%5D@first/err"


@pytest.mark.parametrize(
    ("error", "state", "causes"),
    [
        (None, "succeeded", []),
        (MemoryError(), "failed", ["out-of-memory"]),
        (KeyboardInterrupt(), "cancelled", ["cancelled"]),
    ],
)
def test_steps_in_one_process_are_one_task_that_ends_as_they_did(instance, error, state, causes):
    from dagster import RetryPolicy, job, op

    @op(retry_policy=RetryPolicy(max_retries=1))
    def flaky(context):
        return 1 / context.retry_number

    @op
    def last(_value):
        if error:
            raise error

    @job
    def pipeline():
        last(flaky())

    pipeline.execute_in_process(instance=instance, raise_on_error=False)
    (recorded,) = jobtape.Store().jobs()
    assert [(task.name, task.state) for task in recorded.tasks()] == [("flaky-and-1-more", state)]
    assert [finding.cause for finding in jobtape.why(recorded.name)] == causes
    assert not recorded.confirmed


@pytest.mark.parametrize("instance", [True], indirect=True)
@pytest.mark.parametrize(
    ("failing", "states"),
    [
        (None, {"dagster-run": "succeeded", "load": "succeeded"}),
        ("op", {"dagster-run": "failed", "load": "failed"}),
        ("resource", {"dagster-run": "failed"}),
    ],
)
def test_a_run_in_one_process_ends_as_dagster_says(instance, failing, states):
    from dagster import job, op, resource

    @resource
    def database():
        return 1 / (failing != "resource")

    @op(required_resource_keys={"database"})
    def load():
        return 1 / (failing != "op")

    @job(resource_defs={"database": database})
    def pipeline():
        load()

    pipeline.execute_in_process(instance=instance, raise_on_error=False)
    (recorded,) = jobtape.Store().jobs()
    assert {task.name: task.state for task in recorded.tasks()} == states and recorded.confirmed
    assert ["ZeroDivisionError" in one.summary for one in jobtape.why(recorded.name)] == [True] * bool(failing)


def test_bad_input_gets_one_line(make, manager):
    calls = {
        "--keep: 'lots'": lambda: make(keep="lots"),
        "'x:y' is not a cursor": lambda: manager.get_log_data(KEY, "x:y"),
        "'-1:0' is not a cursor": lambda: manager.subscribe(KEY, "-1:0"),
        "cannot be negative": lambda: manager.get_log_data(KEY, max_bytes=-1),
        "a log key is a list": lambda: manager.get_log_data([]),
        "needs a log_key or a prefix": manager.delete_logs,
        "of no kind that jobtape knows": lambda: make(store="ftp://host/logs").get_log_data(KEY),
    }
    for text, call in calls.items():
        with pytest.raises(jobtape.Error, match=re.escape(text)) as raised:
            call()
        assert "\n" not in str(raised.value)


def test_without_dagster_the_import_says_what_to_install():
    code = f"import sys; sys.path.insert(0, {os.path.dirname(jobtape.__path__[0])!r}); import jobtape.dagster"
    result = subprocess.run([sys.executable, "-S", *python(code)[1:]], capture_output=True, text=True)
    line = r"\nModuleNotFoundError: jobtape.dagster needs dagster; to get it, run.* pip install .*dagster.*\n\Z"
    assert re.search(line, result.stderr) and result.stderr.count("Traceback") == 1


def test_the_config_has_every_key_that_was_released(manager):
    released = (
        "store credentials spool ready keep segment_size spool_size echo ship_every quiet merge pty no_stdout watch"
    )
    assert manager.config_type().keys() >= set(released.split())
