"""A web server that inputs are fetched from, and that can stall, break off and lie. The benchmarks use it too."""

import contextlib
import hashlib
import http.server
import select
import threading
from urllib.parse import unquote, urlsplit

LOOPBACK = "127.0.0.1"


class Origin(http.server.ThreadingHTTPServer):
    """Serves `files`, for the length of a `with` block. It will serve them as a proxy too.

    Each download takes the next of `plan`: a status to answer with, "cut" to break off half way, or "stall"
    to wait half way until `resume` is set or the client hangs up. `hook(request)` may answer in its place.
    """

    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__((LOOPBACK, 0), _Handler)
        self.files, self.plan, self.requests, self.downloads = {}, [], [], []
        self.stalls, self.hang_ups = [], []
        self.resume = threading.Event()
        self.hook = lambda request: False
        self.headers_of = lambda data: {"ETag": f'"{hashlib.md5(data).hexdigest()}"'}
        self.on_stall = lambda: None
        self.has_ranges = True
        self.url = f"http{'s' if tls else ''}://{LOOPBACK}:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def add(self, name, data):
        self.files[name] = data
        return f"{self.url}/{name}"

    def handle_error(self, *_):
        """Clients are killed on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        return True

    def serve(self):
        origin = self.server
        origin.requests.append(self)
        if origin.hook(self):
            return
        if (data := origin.files.get(unquote(urlsplit(self.path).path)[1:])) is None:
            self.answer(404)
            return
        headers, asked = origin.headers_of(data), self.headers["Range"]
        step, status = None, 200
        if self.command == "GET" and asked != "bytes=0-0":
            origin.downloads.append(self)
            with contextlib.suppress(IndexError):
                step = origin.plan.pop(0)
        if isinstance(step, int):
            self.answer(step)
            return
        if asked and origin.has_ranges and self.headers["If-Range"] in (None, *headers.values()):
            first, _, last = asked.removeprefix("bytes=").partition("-")
            first, last = int(first), int(last or len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        self.answer(status, headers | {"Content-Length": len(data)})
        if self.command == "GET":
            view, half = memoryview(data), len(data) // 2
            self.wfile.write(view[:half])
            if step != "cut" and (step != "stall" or self.stall()):
                self.wfile.write(view[half:])

    do_GET = do_HEAD = do_CONNECT = serve

    def stall(self):
        """False if the client hung up."""
        self.server.stalls.append(self)
        self.server.on_stall()
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        while not self.server.resume.is_set():
            if poll.poll(5):
                self.server.hang_ups.append(self)
                return False
        return True

    def log_message(self, *_):
        pass
