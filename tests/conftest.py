import contextlib
import os
import signal

import psutil
import pytest
from hypothesis import HealthCheck, settings
from support import Jobtape, wait_for

pytest_plugins = ["clusters", "sge_cluster", "stagers", "stores"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# What a developer's shell, or a scheduler that the tests run under, must not leak into them.
_FOREIGN = (
    "JOBTAPE_",
    "SLURM",
    "LSB_",
    "SGE_",
    "RAY_",
    "AWS_",
    "AZURE_",
    "GOOGLE_",
    "OMPI_",
    "PMI",
    "RANK",
    "NO_COLOR",
)
_LONGEST_FILES = (
    *("test_docs.py", "test_ray.py", "test_nfs.py", "test_page.py", "test_same_results.py", "test_map_on_clusters.py"),
    *(
        "test_dagster_runs.py",
        "test_biocparallel.py",
        "test_plain_jobs.py",
        "test_engines_sge_slow.py",
        "test_engines.py",
    ),
)
_BUFFERING = ("PYTHONUNBUFFERED", "GFORTRAN_UNBUFFERED_PRECONNECTED", "PYTHONDONTWRITEBYTECODE")


def pytest_configure():
    """Undoes what `nohup`, `&` and `su` leave behind: ignored signals, and locked folders on the PATH."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    os.environ["PATH"] = os.pathsep.join(folder for folder in os.get_exec_path() if os.access(folder, os.X_OK))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Gives each test its own home, store and spool, and ends any process that it leaves behind."""
    for name in list(os.environ):
        if name.startswith(_FOREIGN + _BUFFERING):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("JOBTAPE_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("JOBTAPE_SPOOL", str(tmp_path / "spool"))
    monkeypatch.setenv("TEST_OWNER", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    command_line = Jobtape(tmp_path)
    yield command_line

    def all_are_gone():
        left = command_line.processes()
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        return not left

    wait_for(all_are_gone)
    command_line.reap()


@pytest.fixture
def jt(isolated):
    """The `jobtape` command."""
    return isolated


@pytest.fixture(params=["linux", "portable"])
def both_platforms(request, monkeypatch):
    """Runs a test with the Linux-only calls, and again with their fallbacks."""
    if request.param == "portable":
        monkeypatch.setenv("JOBTAPE_PORTABLE", "1")


def pytest_collection_modifyitems(config, items):
    """Starts the longest slow files first, so that no worker is left with one of them at the end."""
    if config.option.markexpr == "slow":
        items.sort(key=lambda item: item.path.name not in _LONGEST_FILES)


def pytest_sessionfinish(session):
    """In CI every outside program is installed, so a skip there would hide a test."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("NO_SKIPS") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
