"""Listening, and serving until a signal comes."""

import asyncio
import contextlib
import errno
import gc
import ipaddress
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn

from jobtape._base.errors import InvalidArgument, describe
from jobtape._base.units import KIB
from jobtape._system.host import allow_open_files, keep_freed_memory
from jobtape._web.app import App

_USUAL_PORT = 8273

_BACKLOG = 2048


def listen(host: str, port: int | None) -> socket.socket:
    """With no port, the usual one, or any if another user has that."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port or 0, type=socket.SOCK_STREAM))
        if port is None:
            try:
                return socket.create_server((address[0], _USUAL_PORT), family=family, backlog=_BACKLOG)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        where = host if port is None else f"{host} port {port}"
        raise InvalidArgument(f"cannot listen on {where}: {describe(error).partition(' (while')[0]}") from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def run(app: App, listener: socket.socket) -> None:
    allow_open_files()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sys.setswitchinterval(0.001)  # So that threads that search or list hold up followers less.
    gc.set_threshold(50_000, 20, 20)  # A large job is millions of objects, and few of them are ever garbage.
    keep_freed_memory()
    config = uvicorn.Config(
        app,
        http="h11",
        lifespan="off",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=60,
        ws_max_size=4 * KIB,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # A client whose output is held up in a pager answers no pings.
    )
    asyncio.run(_Server(config).serve([listener]))


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals end the process there and then. It has nothing to save, and followers resume by cursor."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        yield
