"""A static web server on loopback, which can answer in the ways that real ones do."""

import re
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.servers import serving


class Server(ThreadingHTTPServer):
    """Change any attribute while it runs. By default it is Python's own, but takes ranges."""

    request_queue_size = 128
    takes_ranges = True
    for_folder = "index"
    """Or a status."""
    for_missing = 404
    """Or "home", as a single-page site does."""
    signature = None
    """The query that every request must have, to the letter. HEAD is then refused."""
    tells_times = False
    """Whether it sends Last-Modified."""

    def __init__(self, folder, handler=None):
        super().__init__(("127.0.0.1", 0), partial(handler or Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.failures, self.requests, self.sent = [], [], 0

    def handle_error(self, request, address):
        """A client may hang up."""


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.send_error(403) if self.server.signature else super().do_HEAD()

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        server.requests.append(self.path)
        failure = server.failures.pop(0) if server.failures else None
        if self.path.startswith("/moved/"):
            self._send(302, b"", Location=f"{self.path.removeprefix('/moved')}?{server.signature}")
        elif isinstance(failure, int):
            self.send_error(failure)
        elif server.signature and self.path.partition("?")[2] != server.signature:
            self.send_error(403)
        elif path.is_file():
            self._send_file(path, failure)
        elif (answer := server.for_folder if path.is_dir() else server.for_missing) == "index":
            super().do_GET()
        elif answer == "home":
            self._send(200, b"<!doctype html><title>Home</title>", **{"Content-Type": "text/html"})
        else:
            self.send_error(answer)

    def _send_file(self, path, failure):
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if failure == "hang up":
            return
        headers = {"Last-Modified": self.date_time_string(path.stat().st_mtime)}
        headers = headers if self.server.tells_times else {}
        if not (asked and self.server.takes_ranges):
            self._send(200, path.read_bytes(), failure, **headers)
            return
        with path.open("rb") as file:
            size = file.seek(0, 2)
            file.seek(start := int(asked[1]) if asked[1] else max(0, size - int(asked[2])))
            piece = file.read(min(size, int(asked[2]) + 1 - start) if asked[1] and asked[2] else -1)
        span = f"{start}-{start + len(piece) - 1}" if piece else "*"
        headers["Content-Range"] = f"bytes {span}/{size}"
        self._send(206 if piece else 416, piece, failure, **headers)

    def _send(self, status, body, failure=None, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.server.sent += len(body)
        self.wfile.write(body[: len(body) // 2] if failure == "cut" else body)


def server(folder):
    return serving(Server(folder))
