"""Ptys that stand in for the user's terminal.

The job keeps the real terminal as its input and its controlling terminal, so typing, Ctrl-C and Ctrl-Z
need no help. Only its output goes to ptys. But programs set the terminal's modes through stdout or
stderr, and pagers read their keys from stderr, so both of those are carried across.
"""

import contextlib
import fcntl
import os
import struct
import termios
from typing import Any

from jobtape._system import descriptors
from jobtape._system.loop import Loop

_INPUT, _OUTPUT, _LOCAL, _CHARACTERS = 0, 1, 3, 6
_CHECK_MODES_EVERY_S = 0.2
_SIZE_WITHOUT_TERMINAL = struct.pack("HHHH", 24, 80, 0, 0)


class Pty:
    """Bytes come out of `master` exactly as they went into `slave`."""

    def __init__(self, loop: Loop, target: int, carries_keys: bool) -> None:
        self.master, self.slave = os.openpty()
        self._loop = loop
        self._terminal = descriptors.copy_of(target) if os.isatty(target) else None
        self._carries_keys = carries_keys
        self._is_carrying_keys = False
        self._size = b""
        modes = termios.tcgetattr(self.slave if self._terminal is None else self._terminal)
        modes[_OUTPUT] &= ~termios.OPOST  # The real terminal adds its own carriage returns.
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        self._modes = self._first_modes = termios.tcgetattr(self.slave)
        self.match_size()
        self._watch_modes()

    def match_size(self) -> bool:
        """Whether the terminal's size had changed."""
        before = self._size
        with contextlib.suppress(OSError):
            size = _SIZE_WITHOUT_TERMINAL
            if self._terminal is not None:
                size = fcntl.ioctl(self._terminal, termios.TIOCGWINSZ, size)
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)
            self._size = size
        return self._size != before

    def mirror_modes(self) -> None:
        """Makes on the real terminal any change that the job has made to this one."""
        with contextlib.suppress(OSError, termios.error):
            if self._terminal is not None and (modes := termios.tcgetattr(self.master)) != self._modes:
                self._modes = modes
                termios.tcsetattr(self._terminal, termios.TCSANOW, _with_input_of(modes, self._terminal))
                is_raw = not modes[_LOCAL] & termios.ICANON and self._first_modes[_LOCAL] & termios.ICANON
                self._carry_keys(self._carries_keys and bool(is_raw))

    def close(self) -> None:
        self.mirror_modes()
        self._carry_keys(False)
        if self._terminal is not None:
            os.close(self._terminal)
            self._terminal = None

    def _watch_modes(self) -> None:
        """Output is the usual sign of a change, but a job may set a mode and then only read."""
        if self._terminal is not None:
            self.mirror_modes()
            self._loop.call_later(_CHECK_MODES_EVERY_S, self._watch_modes)

    def _carry_keys(self, is_wanted: bool) -> None:
        if self._terminal is not None and is_wanted != self._is_carrying_keys:
            self._is_carrying_keys = is_wanted
            if is_wanted:
                self._loop.on_readable(self._terminal, self._pass_keys)
            else:
                self._loop.forget(self._terminal)

    def _pass_keys(self) -> None:
        self.mirror_modes()
        if self._terminal is not None and self._is_carrying_keys:
            try:
                if not os.write(self.master, os.read(self._terminal, 1024)):
                    self._carry_keys(False)
            except OSError:
                self._carry_keys(False)


def _with_input_of(modes: list[Any], terminal: int) -> list[Any]:
    wanted = termios.tcgetattr(terminal)
    for part in (_INPUT, _LOCAL, _CHARACTERS):
        wanted[part] = modes[part]
    wanted[_OUTPUT] = wanted[_OUTPUT] & ~termios.ONLCR | modes[_OUTPUT] & termios.ONLCR
    return wanted
