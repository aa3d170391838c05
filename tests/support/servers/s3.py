"""A real S3 server, SeaweedFS, on loopback. `weed` must be on the PATH."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

KEY, SECRET = "dummy-key", "dummy-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def storage_options(port):
    return {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
    }


@contextmanager
def server(folder: Path, bucket: str):
    """Run a server with one empty bucket, and yield its port."""
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(flags))
    command = [
        *("weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=100"),
        *(f"-{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
    ]
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_until_writable(process, ports[0], bucket, folder / "log")
            yield ports[0]
        finally:
            process.kill()


def _wait_until_writable(process, port, bucket, log):
    import s3fs

    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            files = s3fs.S3FileSystem(skip_instance_cache=True, **storage_options(port))
            files.makedirs(bucket, exist_ok=True)
            files.pipe_file(f"{bucket}/ready", b"ready")
            return
        except OSError:
            time.sleep(0.25)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
