"""Servers on loopback, and stand-ins for remote stores."""

import threading
from contextlib import contextmanager


@contextmanager
def serving(server):
    """Run a server of `socketserver` on a thread, and close it at the end."""
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
