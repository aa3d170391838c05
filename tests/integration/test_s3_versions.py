"""Histories and views on a real S3 server. With MDS_EVERY_STEP set, the sweeps skip no step."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import mds
from tests.support import python_command, speech
from tests.support.histories import Corpus, check_every_fault, check_every_race, words
from tests.support.servers import proxy, s3


def every(stride):
    return 1 if os.environ.get("MDS_EVERY_STEP") else stride


@pytest.mark.parametrize("kind", ["cut off", "full", "lost reply"])
@pytest.mark.parametrize("job", ["append", "commit", "prune"])
def test_a_fault_at_each_step(bucket, job, kind):
    check_every_fault(bucket.url, bucket.options, job, kind, stride=every(4))


@pytest.mark.parametrize(
    "names", [("append", "append"), ("commit", "append"), ("commit", "prune"), ("prune", "append")]
)
def test_a_rival_at_each_step(bucket, names):
    check_every_race(bucket.url, bucket.options, names, stride=every(11))


@pytest.mark.parametrize("attempts", [1, 3])
def test_a_reply_that_is_lost_on_the_wire_does_not_append_twice(bucket, attempts):
    """With more attempts the driver sends the request again, which the server then refuses."""
    corpus = Corpus(bucket.url, bucket.options)
    with proxy.relay(bucket.port) as relay:
        relay.loses_reply_to = rb"PUT \S+/00000004\.json"
        retries = {"config_kwargs": {"retries": {"total_max_attempts": attempts}}}
        mds.append(corpus.url, words(7), storage_options=s3.storage_options(relay.port) | retries)
        assert relay.loses_reply_to is None
    assert corpus.words() == [*corpus.old, 7]


def test_sixteen_processes_append_at_once_and_one_more_is_killed(bucket):
    code = f"""
        import os, s3fs
        def append(rank, **options):
            for number in range(2):
                word = np.array([f"<word{{rank * 2 + number}}>"], "S10")
                data = mds.MultiDataSet({{"word": word}})
                mds.append(sys.argv[1], data, storage_options={bucket.options!r}, **options)
        for rank in range(5, 21):
            if not os.fork():
                append(rank)
                os._exit(0)
        assert [os.wait()[1] for _ in range(16)] == [0] * 16
        from mds.storage.io.remote.location import RemoteLocation
        RemoteLocation.create = lambda *_, **__: os.kill(os.getpid(), 9)
        append(99)
    """
    corpus = Corpus(bucket.url, bucket.options, has_history=False)
    done = subprocess.run(python_command(code, corpus.url), stderr=sys.stderr)
    assert done.returncode == -signal.SIGKILL
    assert sorted(corpus.words()) == [0, 1, *range(10, 42)]
    assert len(mds.versions(corpus.url, **corpus.options)) == 33
    corpus.check_nothing_else_is_left()


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_an_append_downloads_no_rows(bucket, compression):
    data = mds.MultiDataSet(np.random.RandomState(0).randint(9, size=(200, 8192)))
    mds.reshard(data, bucket.url, shards=2, compression=compression, storage_options=bucket.options)
    with proxy.relay(bucket.port) as relay:
        for _ in range(2):
            relay.reset()
            mds.append(bucket.url, data[:20], storage_options=s3.storage_options(relay.port))
            assert relay.downloaded < 60_000  # Most of it is the headers of the replies.
    assert len(mds.open(bucket.url, storage_options=bucket.options)) == 240


def test_a_view_beside_its_corpus(bucket, tmp_path):
    options = {"storage_options": bucket.options}
    test = speech().commit(f"{bucket.url}/corpus", **options).split([0.5, 0.5])[1]
    test.save_view(f"{bucket.url}/views/test.view", **options)
    mds.append(f"{bucket.url}/corpus", speech(), **options)
    assert mds.load(f"{bucket.url}/views/test.view", **options) == test
    cache = {"simplecache": {"cache_storage": str(tmp_path)}, "s3": bucket.options}
    assert mds.load(f"simplecache::{bucket.url}/views/test.view", storage_options=cache) == test
    for rows in (24, 36):
        assert len(mds.load(f"simplecache::{bucket.url}/corpus", storage_options=cache)) == rows
        mds.append(f"{bucket.url}/corpus", speech(), **options)
