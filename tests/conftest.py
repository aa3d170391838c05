import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import mds
from tests.support import speech

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


def pytest_addoption(parser):
    parser.addoption(
        "--thorough",
        action="store_true",
        help="also run the sweeps, and give each property test 60 examples in place of 10",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep: slow or exhaustive, so run only with --thorough")
    examples = 60 if config.getoption("thorough") else 10
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=int(os.environ.get("MDS_EXAMPLES", examples)),
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[t for t in items if t.get_closest_marker("sweep")])
        items[:] = [test for test in items if not test.get_closest_marker("sweep")]


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored, and tests send that signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session")
def samples():
    """Real files that other software wrote. They are not ours to ship."""
    if not os.environ.get("MDS_SAMPLES"):
        pytest.skip("set MDS_SAMPLES to the folder of sample files")
    return Path(os.environ["MDS_SAMPLES"])


@pytest.fixture(params=["mds", "zarr"])
def suffix(request):
    return request.param


@pytest.fixture
def path(tmp_path, suffix):
    """A target in each format."""
    return tmp_path / f"set.{suffix}"


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Make small sets span many blocks, so that every edge is met."""
    monkeypatch.setattr("mds.storage.binary.encoder.BLOCK_BYTES", 24)
    monkeypatch.setattr("mds.storage.zarr.writer.CHUNK_BYTES", 56)


@pytest.fixture
def shard_set(tmp_path):
    """A shard set of `speech(12)`."""
    mds.reshard(speech(12), tmp_path / "set", shards=3, sync=False)
    return tmp_path / "set"
