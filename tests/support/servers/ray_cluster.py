"""A real Ray cluster that stays on loopback. Enter `cluster` before anything imports Ray."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.support import ROOT

NODE = {
    "node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "num_cpus": 1,
    "resources": {"TPU": 0},  # Ray asks a metadata server about any that it finds.
}


@contextmanager
def cluster(nodes):
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
    # Not pytest's folder: the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks the clouds' metadata servers which of them it runs in.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "PYTHONPATH": str(ROOT),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps it to 127.0.0.1.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # Or it reports that reports are off.
        }
        with mock.patch.dict(os.environ, settings):
            import ray
            from ray.cluster_utils import Cluster

            running = Cluster()
            try:
                for _ in range(nodes):
                    running.add_node(**NODE)
                ray.init(running.address)
                yield running
            finally:
                ray.shutdown()
                running.shutdown()
