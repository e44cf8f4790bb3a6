"""A webhook on loopback, for notifications."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "s3cretPath0fTheHook"


class Hook(ThreadingHTTPServer):
    """A webhook. It answers with `status`, once `is_open` is set, and keeps the messages that it takes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"json://127.0.0.1:{self.server_port}/{SECRET}"
        self.messages, self.status, self.tries, self.is_open = [], 200, 0, threading.Event()
        self.is_open.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.is_open.set()
        self.shutdown()
        super().server_close()

    @property
    def titles(self):
        return [message["title"] for message in self.messages]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.status
        self.server.tries += 1
        self.server.is_open.wait()
        self.server.messages += [message] * (status == 200)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass
