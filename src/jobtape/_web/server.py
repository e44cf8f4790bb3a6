"""Listens, and takes each request past the guards to its route. An error becomes a response of one line."""

import asyncio
import contextlib
import errno
import functools
import gc
import gzip
import importlib.resources
import ipaddress
import re
import signal
import socket
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import anyio
import msgspec
import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from jobtape._base.errors import Error, InvalidArgument, NotFound, StoreUnavailable, describe, did_you_mean
from jobtape._base.text import storable
from jobtape._base.units import KIB
from jobtape._store.stream import StreamReader
from jobtape._system.host import allow_open_files, keep_freed_memory
from jobtape._web import guards, limits, ray
from jobtape._web.guards import Query, whole_number
from jobtape._web.limits import Busy, ConnectionLimit
from jobtape._web.routes import JsonRoutes
from jobtape._web.shared_store import SharedStore
from jobtape._web.streaming import Feeds, StreamedResponse, download

T = TypeVar("T")

# A route may follow any prefix, since some proxies leave theirs on.
_API_ROUTE = re.compile(r".*/api/v1/([^/]*)")
_RAY_ROUTE = re.compile(r".*?/api/(?:(version)|jobs(?:/|/([^/]+)(/logs|/logs/tail)?)?)")
_PAGE_ROUTE = re.compile(r".*/(?:page/([^/]+))?")

_STATUS_OF = {InvalidArgument: 400, NotFound: 404, Busy: 429, StoreUnavailable: 503}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_WORTH_COMPRESSING_BYTES = 16 * KIB
_READ_ONLY = "this server is read-only: it shows jobs that jobtape recorded, and cannot submit, stop or delete any"
_USUAL_PORT = 8273

_BACKLOG = 2048

# These routes answer with a stream, not a JSON document. Each has its parameters listed.
STREAM_ROUTES = {"events": ("ref", "stream", "cursor"), "download": ("ref", "stream")}


class App:
    def __init__(self, store: SharedStore, guard: guards.AccessGuard, store_flag: str) -> None:
        self._store, self._guard = store, guard
        self._routes = JsonRoutes(store, store_flag).routes
        self._threads = {kind: anyio.CapacityLimiter(count) for kind, count in limits.THREADS.items()}
        self._feeds = Feeds(self._threads["catch up"])
        self._followers = ConnectionLimit(limits.FOLLOWERS, "followers")
        self._transfers = ConnectionLimit(limits.TRANSFERS, "downloads and Ray clients")
        files = importlib.resources.files("jobtape._web").joinpath("page").iterdir()
        self._files = {file.name: file.read_bytes() for file in files if _media_type(file.name)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def send_guarded(message: Message) -> None:
            nonlocal has_begun
            if not has_begun and "headers" in message:
                caching = b"no-cache" if _is_for_page(scope["path"]) else b"no-store"
                message["headers"] = [*message["headers"], *guards.HEADERS, (b"cache-control", caching)]
            has_begun = True
            await send(message)

        request = HTTPConnection(scope)
        try:
            self._guard.check_host(request)
            if scope["type"] == "websocket":
                await self._tail(WebSocket(scope, receive, send_guarded))
            else:
                await (await self._respond(request))(scope, receive, send_guarded)
        except Exception as error:
            response = _error_response(error, is_json="/api/v1/" in scope["path"])
            if not has_begun:
                await response(scope, receive, send_guarded)

    async def _respond(self, request: HTTPConnection) -> Response:
        path, is_reading = request.scope["path"], request.scope["method"] in ("GET", "HEAD")
        if is_reading and _is_for_page(path):
            return self._page(request)
        self._guard.check_origin(request)
        self._guard.check_token(request)
        if not is_reading or "/api/packages/" in path:
            raise HTTPException(405, _READ_ONLY, {"allow": "GET, HEAD"})
        if ours := _API_ROUTE.fullmatch(path):
            return await self._answer_api(request, ours[1])
        if rays := _RAY_ROUTE.fullmatch(path):
            return await self._answer_ray(request, *rays.groups())
        raise NotFound(f"there is no route {path!r}")

    def _page(self, request: HTTPConnection) -> Response:
        """Serves the page's own files. They hold no data, so they need no token."""
        path, is_opened = request.scope["path"], "text/html" in request.headers.get("accept", "")
        found = _PAGE_ROUTE.fullmatch(path + "/" * (is_opened and not _PAGE_ROUTE.fullmatch(path)))
        if not found or (name := found[1] or "index.html") not in self._files:
            raise NotFound("there is no such page")
        # Only a browser knows if its address lacks the last slash, so the page sends the token again once it has that.
        token = None if is_opened else request.query_params.get("token")
        if token is not None and self._guard.is_token(token):
            return Response(None, 303, {"location": "./", "set-cookie": self._guard.cookie_for(request)})
        etag = {"etag": f'"{zlib.crc32(self._files[name]):08x}"'}
        if token is None and request.headers.get("if-none-match") == etag["etag"]:
            return Response(None, 304, etag)
        return Response(self._files[name], 200 if token is None else 403, etag, _media_type(name))

    async def _answer_api(self, request: HTTPConnection, name: str) -> Response:
        if name in STREAM_ROUTES:
            query = Query(request.query_params, STREAM_ROUTES[name])
            return await self._on_thread("read", self._events if name == "events" else self._download, request, query)
        if (route := self._routes.get(name)) is None:
            raise NotFound(f"there is no route {name!r}{did_you_mean(name, [*self._routes, *STREAM_ROUTES])}")
        query = Query(request.query_params, route.parameters.split())
        return await self._on_thread(route.threads, _as_json, request, functools.partial(route.answer, query))

    def _download(self, request: HTTPConnection, query: Query) -> Response:
        tape = self._store.tape(query.required("ref"))
        return download(tape, query.stream(tape), request.headers, self._transfers)

    def _events(self, request: HTTPConnection, query: Query) -> Response:
        tape, resumed = self._store.tape(query.required("ref")), request.headers.get("last-event-id")
        reader = StreamReader(tape, query.stream(tape))
        cursor = whole_number("Last-Event-ID", resumed) if resumed else query.number("cursor") or 0
        if resumed and reader.has_ended_at(cursor):
            return Response(None, 204)  # That is what stops a browser from coming back.
        events = self._feeds.follow(tape, reader.name, reader.size, cursor)
        headers = {"content-type": "text/event-stream", "x-accel-buffering": "no"}
        return StreamedResponse(events, self._followers, headers)

    async def _answer_ray(
        self, request: HTTPConnection, version: str | None, job: str | None, part: str | None
    ) -> Response:
        if version:
            return _as_json(request, lambda: ray.VERSION)
        if job is None:
            return await self._on_thread("list", _as_json, request, lambda: ray.list_details(self._store))
        if part is None:
            return await self._on_thread("list", _as_json, request, lambda: ray.details(self._store, job))
        if part != "/logs":
            raise InvalidArgument("this route is a WebSocket")
        selection = await self._on_thread("list", ray.select, self._store, job)
        return StreamedResponse(ray.logs(selection), self._transfers, {"content-type": "application/json"})

    async def _tail(self, socket: WebSocket) -> None:
        self._guard.check_origin(socket)
        self._guard.check_token(socket)
        found = _RAY_ROUTE.fullmatch(socket.scope["path"])
        if not found or found[3] != "/logs/tail":
            raise NotFound("there is no such socket")
        with self._transfers.taken():
            await ray.tail(socket, await self._on_thread("list", ray.select, self._store, found[2]), self._store)

    async def _on_thread(self, kind: str, function: Callable[..., T], *arguments: object) -> T:
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._threads[kind])


def _is_for_page(path: str) -> bool:
    return "/api/" not in path


def _media_type(name: str) -> str | None:
    return _MEDIA_TYPES.get(name.rpartition(".")[2])


def _as_json(request: HTTPConnection, answer: Callable[[], object]) -> Response:
    body, headers = msgspec.json.encode(answer()) + b"\n", {}
    if len(body) > _WORTH_COMPRESSING_BYTES and "gzip" in request.headers.get("accept-encoding", ""):
        body, headers = gzip.compress(body, 1), {"content-encoding": "gzip"}
    return Response(body, 200, headers, "application/json")


def _error_response(error: Exception, is_json: bool) -> Response:
    """Returns an error as JSON for our own API, and otherwise as the plain text that Ray's clients expect."""
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, Error):
        status = next((status for kind, status in _STATUS_OF.items() if isinstance(error, kind)), 500)
        message, headers = storable(str(error)), None
    else:
        traceback.print_exception(error)
        status, message, headers = 500, "the server met a fault of its own; its terminal has the details", None
    if is_json:
        return Response(msgspec.json.encode({"error": message}) + b"\n", status, headers, "application/json")
    return PlainTextResponse(message + "\n", status, headers)


def listen(host: str, port: int | None) -> socket.socket:
    """Opens the server's socket. With no port given, it takes the usual one, or any if that is in use."""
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
    sys.setswitchinterval(0.001)  # Threads that search or list then hold up followers less.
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
