"""Both formats on a real S3 server."""

import itertools
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import s3fs
import zarr

import mds
from mds.storage.io.targets import to_location
from tests.support import run_python, speech
from tests.support.places import Behaviour, Place
from tests.support.servers import proxy, s3, web

WIDE = mds.MultiDataSet(np.random.RandomState(0).rand(200, 8192))  # A row is a block.


@pytest.fixture
def url(bucket, suffix):
    return f"{bucket.url}/set.{suffix}"


@pytest.fixture
def direct(bucket):
    return {"storage_options": bucket.options}


@pytest.fixture
def files(bucket):
    return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True, **bucket.options)


@pytest.fixture
def relay(bucket, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    with proxy.relay(bucket.port) as server:
        yield server


@pytest.fixture
def relayed(relay):
    once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    return {"storage_options": s3.storage_options(relay.port) | once}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_round_trip_and_overwrite(url, direct, files, compression):
    for dataset in (speech(500), WIDE, speech()[:0]):
        dataset.save(url, compression=compression, **direct)
        mds.verify(url, **direct)
        assert mds.load(url, **direct) == dataset
        assert mds.open(url, **direct).shuffle(1) == dataset.shuffle(1)
    assert not [name for name in files.find(url) if "features_0" in name or ".tmp" in name]


def test_an_object_of_several_upload_parts(bucket, direct):
    dataset = mds.merge([WIDE] * 6)
    dataset.save(f"{bucket.url}/set.mds", **direct)
    assert mds.load(f"{bucket.url}/set.mds", **direct) == dataset


def test_merge_from_and_to_the_store(bucket, direct, url, tmp_path):
    shards = [speech(5, steps, 5 * steps) for steps in (2, 3, 4)]
    shards[0].save(f"{bucket.url}/s2.zarr", **direct)
    shards[1].save(f"{bucket.url}/s10.mds", **direct)
    shards[2].save(tmp_path / "local.mds")
    for sources in (bucket.url, f"{bucket.url}/s[0-9]*"):
        out = url.replace(bucket.url, f"{bucket.url}/out")
        assert mds.merge([sources, tmp_path], out=out, **direct) == mds.merge(shards)


def test_zarr_python_reads_a_store_that_was_saved_over_another(bucket, direct):
    for rows in (3, 5):
        speech(rows).save(f"{bucket.url}/set.zarr", **direct)
    group = zarr.open_group(f"{bucket.url}/set.zarr", mode="r", **direct)
    assert group["id"][:].tolist() == [0, 1, 2, 3, 4]


def test_opening_takes_at_most_three_requests(bucket, direct, relay, relayed, tmp_path):
    vocabulary = mds.MultiDataSet(mds.Field([0], classes=[f"word{n}" for n in range(100_000)]))
    for dataset in (speech(), WIDE, vocabulary):
        dataset.save(f"{bucket.url}/set.mds", **direct)
        relay.reset()
        assert len(mds.open(f"{bucket.url}/set.mds", **relayed)) == len(dataset)
        assert 0 < len(relay.requests) <= 3, relay.requests


def test_an_appended_file_opens_in_three_requests_too(bucket, files, relay, relayed, tmp_path):
    with mds.Writer(tmp_path / "set.mds", sync=False) as writer:
        for start in range(0, 200, 10):
            writer.append(WIDE[start : start + 10])
            writer.commit()
    files.put_file(str(tmp_path / "set.mds"), f"{bucket.url}/set.mds")
    lazy = mds.open(f"{bucket.url}/set.mds", **relayed)
    assert 0 < len(relay.requests) <= 3
    assert lazy == WIDE


def test_a_batch_fetches_only_its_blocks_with_neighbours_joined(bucket, direct, relay, relayed):
    WIDE.save(f"{bucket.url}/set.mds", **direct)
    lazy, rows = mds.open(f"{bucket.url}/set.mds", **relayed), [150, 11, 10, 12, 70, 11]
    relay.reset()
    assert lazy[rows] == lazy[rows] == WIDE[rows]
    assert len(relay.requests) == 3
    assert 5 * 65536 < relay.downloaded < 5 * 65536 + 5000


@pytest.mark.parametrize(
    "new", [WIDE[::-1], WIDE[:1], None], ids=["same size", "smaller", "removed"]
)
def test_an_object_replaced_under_a_reader(url, direct, files, new):
    WIDE.save(url, **direct)
    lazy = mds.open(url, **direct)
    pickled = pickle.dumps(lazy)
    files.rm(url, recursive=True) if new is None else new.save(url, **direct)
    for stale in (lazy, pickle.loads(pickled)):
        with pytest.raises(mds.SourceChangedError):
            stale[[150]]


def test_damage_is_not_taken_for_a_replacement(url, direct, files):
    WIDE.save(url, **direct)
    key = url if url.endswith(".mds") else f"{url}/features_0/c.0.0"
    data = bytearray(files.cat_file(key))
    data[100] ^= 1
    files.pipe_file(key, bytes(data))
    with pytest.raises(mds.CorruptFileError, match="field 'features_0', row"):
        mds.load(url, **direct)


@pytest.mark.parametrize("size", [0, 30, 500])
def test_a_cut_object(bucket, direct, files, size):
    speech().save(url := f"{bucket.url}/set.mds", **direct)
    files.pipe_file(url, files.cat_file(url)[:size])
    with pytest.raises(mds.CorruptFileError):
        mds.open(url, **direct)


def first_id(lazy):
    return int(lazy[[5]].labels["id"][0])


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers(url, direct, method):
    speech().save(url, **direct)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(first_id, mds.open(url, **direct)).result(60) == 5


def test_a_forked_child_does_not_close_its_parents_driver(bucket):
    code = f"""
        import gc, os, s3fs, weakref
        mds.MultiDataSet([1]).save("{bucket.url}/a.mds", storage_options={bucket.options})
        driver = weakref.ref(s3fs.S3FileSystem.current())
        if not os.fork():
            mds.load("{bucket.url}/a.mds", storage_options={bucket.options})
            gc.collect()
            print(driver() is not None, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == "True"


def test_a_missing_object_or_bucket(url, direct):
    for missing in (url, f"{url}*", "s3://no-such-bucket/set.mds"):
        with pytest.raises(FileNotFoundError):
            mds.open(missing, **direct)


def test_a_refused_key(url, bucket, direct):
    speech().save(url, **direct)
    wrong = {"storage_options": bucket.options | {"secret": "another-dummy"}}
    for attempt in (lambda: mds.load(url, **wrong), lambda: WIDE.save(url, **wrong)):
        with pytest.raises(
            PermissionError, match=r"set\.\w+.*refused access.*storage_options"
        ) as caught:
            attempt()
        assert "another-dummy" not in str(caught.value)
    assert mds.load(url, **direct) == speech()


def test_somebody_elses_objects_are_never_replaced(bucket, direct, files):
    files.pipe({f"{bucket.url}/a.zarr/photo.jpg": b"mine", f"{bucket.url}/b.zarr": b"mine"})
    for name in ("a.zarr", "b.zarr"):
        with pytest.raises(FileExistsError):
            speech().save(f"{bucket.url}/{name}", **direct)
    assert len(files.find(bucket.url)) == 2


def test_a_connection_dropped_during_a_read(url, direct, relay, relayed):
    WIDE.save(url, **direct)
    lazy = mds.open(url, **relayed)
    relay.reset(bytes_left=1 << 20)
    with pytest.raises(OSError, match=r"set\.\w+.*transfer failed"):
        lazy.load()
    relay.reset()
    assert lazy == WIDE


def test_a_connection_dropped_in_a_large_upload(url, direct, relay, relayed):
    speech().save(url, **direct)
    relay.reset(bytes_left=40 << 20)
    with pytest.raises(OSError, match="transfer failed"):
        mds.open([WIDE] * 6).save(url, **relayed)
    assert mds.load(url, **direct) == speech()


def test_a_source_that_fails_midway_publishes_nothing(url, direct, files):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mds.open([WIDE] * 6).save(url, progress=interrupt, **direct)
    with pytest.raises((FileNotFoundError, mds.CorruptFileError), match=r"No such|not finished"):
        mds.open(url, **direct)


@pytest.mark.parametrize(
    "old", [None, mds.MultiDataSet({"old": [1], "x": [2]})], ids=["first", "over"]
)
def test_a_connection_dropped_at_each_request_of_a_save(
    bucket, suffix, direct, relay, relayed, old
):
    new = mds.MultiDataSet({"x": [3, 4]})
    for allowed in itertools.count():
        url = f"{bucket.url}/{allowed}.{suffix}"
        if old is not None:
            old.save(url, **direct)
        relay.reset(requests_left=allowed)
        try:
            new.save(url, **relayed)
            break
        except mds.MdsError as error:
            message = str(error)
        assert "transfer failed" in message
        try:
            assert mds.load(url, **direct) in (old, new)
        except (FileNotFoundError, mds.CorruptFileError):
            assert old is None
        new.save(url, **direct)
        assert mds.load(url, **direct) == new
    assert allowed > 0
    assert mds.load(url, **direct) == new


class TestOnS3(Behaviour):
    @pytest.fixture(params=["", "simplecache::"])
    def place(self, request, bucket, tmp_path):
        cached = {"s3": bucket.options, "simplecache": {"cache_storage": str(tmp_path / "cache")}}
        options = cached if request.param else bucket.options
        return Place(f"{request.param}{bucket.url}/{{}}", options)


def test_parts_are_equal_and_no_upload_is_kept(bucket, direct, monkeypatch):
    sizes, call = [], s3fs.S3File._call_s3

    def watched(file, method, *arguments, **options):
        sizes.extend([len(options["Body"])] if method == "upload_part" else [])
        return call(file, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3File, "_call_s3", watched)
    mds.open([WIDE] * 9).save(f"{bucket.url}/set.mds", **direct)
    assert len(sizes) == 4
    assert set(sizes[:-1]) == {32 << 20}
    assert not s3fs.S3FileSystem(**bucket.options).transaction.files


def test_s3fs_retries_a_passing_failure(tmp_path):
    speech().save(tmp_path / "bucket/set.mds")
    with web.server(tmp_path) as server:
        server.failures = [503, 429, "cut"]
        options = s3.storage_options(server.server_address[1])
        assert mds.load("s3://bucket/set.mds", storage_options=options) == speech()
        assert not server.failures


def test_a_pinned_version_is_read_and_never_written(bucket, direct, files):
    name = f"versions-{bucket.url[-8:]}"
    files.mkdir(name)
    files.make_bucket_versioned(name)
    speech(3).save(url := f"s3://{name}/set.mds", **direct)
    version = files.call_s3("head_object", Bucket=name, Key="set.mds")["VersionId"]
    speech(5).save(url, **direct)
    lazy = mds.open(pinned := f"{url}?versionId={version}", **direct)
    assert lazy == pickle.loads(pickle.dumps(lazy)) == speech(3)
    assert version.encode() in pickle.dumps(lazy)
    with pytest.raises(mds.SchemaError, match="one version of an object"):
        speech().save(pinned, **direct)
    for several in (f"s3://{name}/*.mds", f"s3://{name}/"):
        with pytest.raises(OSError, match=name):
            mds.open(f"{several}?versionId={version}", **direct)
    assert mds.load(url, **direct) == speech(5)


@pytest.mark.parametrize(("given", "expected"), [({}, 64), ({"max_pool_connections": 3}, 3)])
def test_a_window_s_requests_each_get_a_connection_unless_the_user_says_otherwise(given, expected):
    location = to_location("s3://bucket/a.mds", s3.storage_options(9) | {"config_kwargs": given})
    assert location.call(lambda driver, _: driver.config_kwargs["max_pool_connections"]) == expected
