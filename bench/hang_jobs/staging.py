"""What the Python jobs share. Nothing here blocks, so each case is stuck in its own lines."""

import os
import socket
import sys
import time

CASE = sys.argv[1]
ODD = int(sys.argv[2])
QUIET_S = float(os.environ["QUIET_S"])

_listeners = []


def begin():
    os.write(1, b"begun\n")


def quiet_time():
    """Yields until a healthy job has been quiet for long enough."""
    end = time.monotonic() + QUIET_S
    while time.monotonic() < end:
        yield


def dead_file():
    """Returns a path that blocks whoever opens it, as one on a dead mount does."""
    os.mkfifo(path := f"shard-{os.getpid()}.bin")
    return path


def deaf_server():
    """Returns the address of a server that takes connections and never answers."""
    _listeners.append(socket.create_server(("127.0.0.1", 0)))
    return _listeners[-1].getsockname()
