import uuid
from typing import NamedTuple

import pytest

from tests.support.servers import s3


class Bucket(NamedTuple):
    url: str
    options: dict
    port: int


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("seaweedfs"), "tests") as port:
        yield port


@pytest.fixture
def bucket(s3_port):
    """An empty prefix on the S3 server, and the `storage_options` that reach it."""
    return Bucket(f"s3://tests/{uuid.uuid4().hex}", s3.storage_options(s3_port), s3_port)
