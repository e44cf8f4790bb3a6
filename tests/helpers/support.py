"""What the tests share: the command line, real processes, and waiting on conditions."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

JOBTAPE = os.path.join(os.path.dirname(sys.executable), "jobtape")

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def wait_for(condition, timeout_s=30):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting on {condition.__code__}"
        time.sleep(0.01)
    return value


def python(code):
    return [sys.executable, "-c", code]


def sh(script):
    return ["sh", "-c", script]


def numbered_lines(count, first=1):
    """What `seq` prints."""
    return b"".join(b"%d\n" % number for number in range(first, first + count))


def is_running(pid):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Jobtape:
    """The installed `jobtape` command, as one test uses it."""

    def __init__(self, folder):
        self.folder = folder
        self.store = folder / "store"
        self.spool = folder / "spool"
        self._started = []

    def __call__(self, *arguments, status=0, **options):
        """Runs it to the end, and checks its status unless that is None. Output is bytes."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 90} | options
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        result = subprocess.run([JOBTAPE, *map(_word, arguments)], **options)
        assert status in (None, result.returncode), f"exit {result.returncode}: {result.stderr!r}"
        return result

    def start(self, *arguments, **options):
        """Starts it in a process group of its own, with pipes for all three descriptors."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = pipes | {"start_new_session": True} | options
        self._started.append(subprocess.Popen([JOBTAPE, *map(_word, arguments)], **options))
        return self._started[-1]

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def attempt(self, ref):
        """What `show --json` says of the newest attempt of the one task that `ref` names."""
        (task,) = self.json("show", ref)["tasks"]
        return task["attempts"][-1]

    def error(self, *arguments, status=2, **options):
        """The one line that a wrong call gets."""
        result = self(*arguments, status=status, **options)
        assert result.stdout == b""
        (line,) = result.stderr.decode().splitlines()
        return line

    def processes(self, where=lambda process: True):
        """Every live process that this test started, however far it has strayed. One may end as `where` looks at it."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                is_ours = process.pid != os.getpid() and process.environ().get("TEST_OWNER") == str(self.folder)
                if is_ours and where(process):
                    found.append(process)
        return found

    def recorder(self, supervisor_pid):
        """Waits for a supervisor's recorder, and returns it."""

        def find():
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(supervisor_pid).children()
                return next((one for one in children if one.name() == "jobtape-rec" and is_running(one.pid)), None)

        return wait_for(find)

    def reap(self):
        for process in self._started:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass


def _word(argument):
    return argument if isinstance(argument, bytes) else str(argument)
