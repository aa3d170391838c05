"""Emulators of Azure and of Google Cloud, on loopback. `azurite-blob` must be on the PATH."""

import base64
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.support.servers.s3 import free_ports

AZURE_KEY = base64.b64encode(b"dummy-key").decode()


@contextmanager
def _running(command, port, folder, **environment):
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(
            command, stdout=log, stderr=log, cwd=folder, env=os.environ | environment
        ) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(
                        f"{command[0]} did not start:\n{(folder / 'log').read_text()}"
                    )
                time.sleep(0.1)
            yield
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def azurite(folder, container):
    """Run it with one empty container, and yield the `storage_options` that reach it."""
    import adlfs

    (port,) = free_ports(1)
    command = [
        *("azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"),
        *("--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"),
    ]
    with _running(command, port, folder, AZURITE_ACCOUNTS=f"tests:{AZURE_KEY}"):
        options = {
            "connection_string": "DefaultEndpointsProtocol=http;AccountName=tests;"
            f"AccountKey={AZURE_KEY};BlobEndpoint=http://127.0.0.1:{port}/tests"
        }
        adlfs.AzureBlobFileSystem(**options).mkdir(container)
        yield options


@contextmanager
def google(folder, bucket):
    """As `azurite`."""
    import gcsfs

    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with _running(command, port, folder):
        options = {"endpoint_url": url, "token": "anon", "project": "tests"}
        gcsfs.GCSFileSystem(**options).mkdir(bucket)
        yield options
