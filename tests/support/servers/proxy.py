"""A TCP relay on loopback that records HTTP requests, and can delay them or break off."""

import re
import socket
import socketserver
import threading
import time
from contextlib import suppress

from tests.support.servers import serving


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256
    latency = 0
    """The seconds that each request waits."""
    loses_reply_to = None
    """The next request that matches this is carried out, and its connection then drops."""

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.upstream_port = self.server_address[1], upstream_port
        self.reset()

    def reset(self, bytes_left=None, requests_left=None):
        """Start counting again. Once either allowance is used up, every connection drops."""
        self.requests, self.downloaded = [], 0
        self._bytes_left, self._requests_left = bytes_left, requests_left

    def passes(self, data, is_request):
        if is_request:
            self.requests += (new := re.findall(rb"\A(?:GET|HEAD|PUT|POST|DELETE) \S+", data))
            time.sleep(self.latency * len(new))
        else:
            self.downloaded += len(data)
        if self._bytes_left is not None:
            self._bytes_left -= len(data)
            return self._bytes_left >= 0
        return self._requests_left is None or len(self.requests) <= self._requests_left


class _Connection(socketserver.BaseRequestHandler):
    _loses_reply = False

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            answers = threading.Thread(
                target=self._pump, args=(upstream, self.request, False), daemon=True
            )
            answers.start()
            self._pump(self.request, upstream, True)
            answers.join()

    def _is_lost(self, data, is_request):
        pattern = self.server.loses_reply_to
        if is_request and pattern and re.match(pattern, data):
            self.server.loses_reply_to, self._loses_reply = None, True
        return self._loses_reply and not is_request and not data.startswith(b"HTTP/1.1 100")

    def _pump(self, source, target, is_request):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and self.server.passes(data, is_request):
                if self._is_lost(data, is_request):
                    break
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def relay(upstream_port):
    return serving(Relay(upstream_port))
