"""A real Ray cluster that stays on loopback. Call `start` before anything imports Ray."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support import ROOT

NODE = {
    "node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "num_cpus": 1,
    "resources": {"TPU": 0},  # Ray asks a metadata server about any that it finds.
}


def start(session, nodes):
    """Start a cluster, and connect to it until the end of pytest's session.

    `ray.shutdown` now and then crashes its own process, and the report of the tests is lost. So the
    process ends without it, once that report is out.
    """
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
    home = tempfile.mkdtemp()  # Not pytest's folder: the paths of Ray's sockets must be short.

    def end():
        import psutil  # Ray brings it.

        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(home, ignore_errors=True)
        sys.stdout.flush()
        os._exit(session.exitstatus)

    session.config.add_cleanup(end)
    # Without this file, Ray asks the clouds' metadata servers which of them it runs in.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=home,
        RAY_TMPDIR=home,
        PYTHONPATH=str(ROOT),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On Linux too, this keeps it to 127.0.0.1.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="",  # Or it reports that reports are off.
    )
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for _ in range(nodes):
        cluster.add_node(**NODE)
    ray.init(cluster.address)
    return ray
