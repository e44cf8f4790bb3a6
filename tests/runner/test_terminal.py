"""`jobtape run` typed into an interactive shell, on a real pty."""

import contextlib
import fcntl
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
import pytest
from support import JOBTAPE, needs, numbered_lines, python, wait_for

import jobtape

pytestmark = needs("bash")

RUN = shlex.join([JOBTAPE, "run", "--job", "j"])
PROMPT = rb"<status (\d+)>"
CTRL_C, CTRL_D, CTRL_Z = "\x03", "\x04", "\x1a"


class Terminal:
    def __init__(self):
        self.master, slave = os.openpty()
        self._unread = b""
        self.resize(30, 100)
        self.shell = subprocess.Popen(
            ["bash", "--norc", "--noprofile", "--noediting", "+o", "history", "-i"],
            env=os.environ | {"PS1": "<status $?>", "TERM": "xterm", "LESS": "", "PROMPT_COMMAND": ""},
            start_new_session=True,
            preexec_fn=self._log_in,
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
        )
        os.close(slave)
        self.status()

    @staticmethod
    def _log_in():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
            signal.signal(number, signal.SIG_DFL)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def run(self, code, options="", after=""):
        """From a file, so that the echo of the command line holds nothing that a test waits for."""
        Path("job.py").write_text(f"import os, signal, sys, time\n{code}")
        self.type(f"{RUN} {options} {shlex.quote(sys.executable)} job.py {after}\n")

    def expect(self, pattern):
        deadline = time.monotonic() + 30
        while not (found := re.search(pattern, self._unread, re.DOTALL)):
            left_s = max(0, deadline - time.monotonic())
            assert select.select([self.master], [], [], left_s)[0], f"no {pattern} in {self._unread[-2000:]}"
            self._unread += os.read(self.master, 1 << 16)
        self._unread = self._unread[found.end() :]
        return found

    def status(self):
        """Waits for the prompt."""
        return int(self.expect(PROMPT)[1])

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.master, (rows, columns))

    def modes(self):
        return termios.tcgetattr(self.master)

    def hang_up(self):
        if self.master is not None:
            os.close(self.master)
            self.master = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.shell.wait(5)


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    terminal.hang_up()


def recorded(stream="stdout"):
    return b"".join(chunk.data for chunk in jobtape.Store().tape("j").follow(stream))


@pytest.mark.parametrize(
    ("options", "after", "terminals"),
    [
        ("", "", "012"),
        ("--merge", "", "012"),
        ("--no-pty", "", "0"),
        ("-q", "", "0"),
        ("", "2>err", "01"),
        ("", "| cat", "0"),
        ("--no-stdout", "2>err", "01"),
        ("--pty", ">out 2>err", "01"),
    ],
)
def test_which_descriptors_are_terminals(terminal, options, after, terminals):
    terminal.run("open('found', 'w').write(''.join(str(fd) for fd in range(3) if os.isatty(fd)))", options, after)
    assert terminal.status() == 0
    assert Path("found").read_text() == terminals


def test_exact_through_the_pty_and_the_terminal_sees_what_it_would_have(terminal, both_platforms):
    data = bytes(range(256)) * 400 + b"\r\n\n"
    Path("data").write_bytes(b"[[" + data + b"]]")
    terminal.type(f"{RUN} cat data\n")
    terminal.expect(rb"\[\[")
    assert terminal.expect(rb"\A(.*)\]\]")[1] == data.replace(b"\n", b"\r\n")
    assert terminal.status() == 0
    assert recorded() == b"[[" + data + b"]]"


def test_job_has_the_windows_size_and_hears_of_a_resize(terminal):
    terminal.run(
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])\n"
        "while True: print(*os.get_terminal_size(1), *os.get_terminal_size(2)); signal.sigwait([signal.SIGWINCH])"
    )
    terminal.expect(b"100 30 100 30")
    terminal.resize(50, 132)
    terminal.expect(b"132 50 132 50")


def test_typing_reaches_the_job_and_is_not_recorded(terminal, both_platforms):
    terminal.run("import getpass; print('name?'); print(input().upper(), len(getpass.getpass())); sys.stdin.read()")
    terminal.expect(rb"name\?")
    terminal.type("adx\x7fa\n")
    terminal.expect(b"Password: ")
    terminal.type("secret\n")
    assert b"secret" not in terminal.expect(b".*ADA 6")[0]
    terminal.type(CTRL_D)
    assert terminal.status() == 0
    assert recorded() == b"name?\nADA 6\n"


def test_ctrl_c_ends_the_job_and_the_shells_loop(terminal, both_platforms):
    Path("job.py").write_text("import time\nprint('ready')\nwhile True: time.sleep(0.05)")
    Path("loop.sh").write_text(f"for n in 1 2; do {RUN} {shlex.quote(sys.executable)} job.py; done")
    terminal.type("bash loop.sh\n")
    terminal.expect(b"ready")
    terminal.type(CTRL_C)
    assert terminal.status() == 130
    tape = jobtape.Store().tape("j")
    assert (tape.attempt, tape.signal, tape.complete) == (1, signal.SIGINT, True)
    assert b"KeyboardInterrupt" in recorded("stderr").splitlines()[-1]


def test_job_that_handles_ctrl_c_goes_on(terminal):
    terminal.run("signal.pthread_sigmask(0, [2]); print('ready'); signal.sigwait([2]); print('caught'); exit(input())")
    terminal.expect(b"ready")
    terminal.type(CTRL_C)
    terminal.expect(b"caught")
    terminal.type("bye\n")
    assert terminal.status() == 1
    assert recorded("stderr") == b"bye\n"


def test_ctrl_z_and_fg(terminal, both_platforms):
    terminal.run("print('pid', os.getpid())\nwhile True: print(input().upper())")
    job = psutil.Process(int(terminal.expect(rb"pid (\d+)\r")[1]))
    for word in ("once", "twice"):
        terminal.type(CTRL_Z)
        assert terminal.status() == 128 + signal.SIGTSTP
        assert job.status() == psutil.STATUS_STOPPED
        terminal.type(f"fg\n{word}\n")
        terminal.expect(word.upper().encode())
        wait_for(lambda: job.parent().status() == psutil.STATUS_SLEEPING)  # Nobody types faster than it wakes.
    assert b"ONCE\nTWICE" in jobtape.Store().tape("j").read().data


def test_ctrl_z_and_bg(terminal):
    terminal.run("print('ready')\nwhile not os.path.exists('go'): time.sleep(0.02)\nprint('finished'); exit(3)")
    terminal.expect(b"ready")
    terminal.type(CTRL_Z)
    assert terminal.status() == 128 + signal.SIGTSTP
    terminal.type("bg; touch go; wait %1\n")
    terminal.expect(b"finished")
    assert terminal.status() == 3


def test_job_that_ignores_ctrl_z_keeps_the_terminal(terminal):
    terminal.run("signal.pthread_sigmask(0, [signal.SIGTSTP]); print('ready'); print(input().upper())")
    terminal.expect(b"ready")
    terminal.type(CTRL_Z + "still here\n")
    terminal.expect(b"STILL HERE")
    assert terminal.status() == 0


def test_ctrl_z_that_a_job_ignored_does_not_suspend_run_once_the_job_has_ended(terminal):
    terminal.run(  # The child keeps `run` waiting for longer than it takes to judge Ctrl-Z.
        "import os; signal.pthread_sigmask(0, [signal.SIGTSTP])\n"
        "if not os.fork(): os.execlp('sleep', 'sleep', '1')\n"
        "print('ready', flush=True); signal.sigwait([signal.SIGTSTP]); os._exit(0)"
    )
    terminal.expect(b"ready")
    terminal.type(CTRL_Z)
    assert terminal.status() == 0


def test_background_job_that_reads_waits_for_fg(terminal):
    terminal.run("print(input().upper())", after="& wait $!")
    assert terminal.status() == 128 + signal.SIGTTIN
    terminal.type("fg\nword\n")
    terminal.expect(b"WORD")
    assert terminal.status() == 0


def test_curses_reads_single_keys_and_leaves_the_terminal_as_it_was(terminal):
    before = terminal.modes()
    terminal.run(
        "import curses\n"
        "def main(screen): screen.addstr('ready'); return screen.getkey(), screen.getkey()\n"
        "print(*curses.wrapper(main))"
    )
    terminal.expect(b"ready")
    terminal.type("x\x1bOA")
    terminal.expect(b"x KEY_UP")
    assert terminal.status() == 0
    assert terminal.modes() == before


def test_mode_set_after_the_last_output_reaches_the_terminal(terminal):
    terminal.run("import tty; print('ready'); input(); tty.setcbreak(1); print('got', os.read(0, 1))")
    terminal.expect(b"ready")
    terminal.type("\n")
    wait_for(lambda: not terminal.modes()[3] & termios.ICANON)
    terminal.type("x")
    terminal.expect(b"got b'x'")


@needs("less")
def test_pager_pages_suspends_and_quits(jt, terminal):
    before = terminal.modes()
    Path("text").write_bytes(numbered_lines(500))
    terminal.type(f"{RUN} less text\n")
    terminal.expect(b"\n29\r")
    terminal.type("G")
    terminal.expect(b"\n500\r.*END")
    (less,) = jt.processes(lambda process: process.name() == "less")
    wait_for(lambda: less.status() == "sleeping")  # It misses a signal that comes just before it reads.
    terminal.type(CTRL_Z)
    assert terminal.status() == 128 + signal.SIGTSTP
    terminal.type("fg\n")
    terminal.expect(b"\n500\r.*END")
    terminal.type("q")
    assert terminal.status() == 0
    assert terminal.modes() == before


@needs("less")
def test_pager_after_a_pipe_keeps_the_keyboard(terminal):
    terminal.type(f"{RUN} seq 1000000000 | less\n")
    terminal.expect(b"\n29\r")
    terminal.type("q")
    assert terminal.status() == 0
    assert jobtape.Store().tape("j").signal == signal.SIGPIPE


def test_closing_the_terminal_hangs_up_the_job_and_the_tape_says_so(terminal):
    terminal.run("print('ready'); time.sleep(1000)")
    terminal.expect(b"ready")
    terminal.hang_up()
    tape = jobtape.Store().tape("j")
    assert wait_for(lambda: tape.complete) and tape.signal == signal.SIGHUP


def test_detached_job_outlives_its_terminal(terminal):
    terminal.run("while not os.path.exists('go'): time.sleep(0.02)\nprint('alive', os.isatty(0))", "-d")
    assert terminal.status() == 0
    terminal.hang_up()
    Path("go").touch()
    assert recorded() == b"alive False\n"


@needs("cc")
def test_pty_makes_a_c_program_line_buffered_without_a_terminal(jt):
    Path("job.c").write_text('#include <signal.h>\n#include <stdio.h>\nint main(void) { puts("step"); raise(9); }')
    subprocess.run(["cc", "job.c", "-o", "job"], check=True)
    assert jt("run", "./job", status=-9).stdout == b""
    assert jt("run", "--job", "j", "--pty", "./job", status=-9).stdout == recorded() == b"step\n"


def test_exact_through_a_pty_without_a_terminal(jt, both_platforms):
    job = python("import sys; sys.stdout.buffer.write(bytes(range(256)) * 4000)")
    assert jt("run", "--job", "j", "--pty", *job).stdout == recorded() == bytes(range(256)) * 4000


def test_a_pty_whose_reader_has_gone_is_no_fault_of_the_file_system(jt):
    process = jt.start("run", "--job", "j", "--pty", "--", "yes")
    process.stdout.close()
    assert process.wait() != 0 and b"More:" not in process.stderr.read()
    assert jt.json("why", "j")["findings"][0]["cause"] == "cancelled"
