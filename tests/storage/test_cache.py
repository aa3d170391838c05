"""`mds.Cache`: never a wrong byte, never a hang, within its bound, and each byte fetched once."""

import errno
import os
import pickle
import random
import shutil
import signal
import subprocess
import time

import fsspec
import numpy as np
import pytest

import mds
from mds.storage.io import syscalls
from mds.storage.io.cache import cache as caching
from mds.storage.io.cache.cache import Span, read_through
from tests.support import flip, posix_only, python_command
from tests.support.places import FORMS
from tests.support.servers import web


def counting(first=0, rows=300):
    return mds.MultiDataSet(
        {"x": np.arange(first, first + rows * 1000, dtype=np.int32).reshape(rows, -1)}
    )


def save(data, path):
    return data.save(path, sync=False) if path.suffix else mds.reshard(data, path, shards=3)


@pytest.fixture
def served(tmp_path):
    (folder := tmp_path / "served").mkdir()
    return folder


@pytest.fixture
def server(served):
    with web.server(served) as running:
        yield running


@pytest.fixture
def cache(tmp_path):
    return mds.Cache(tmp_path / "cache", 1 << 30)


def copies(cache):
    return sorted(
        each.path for each in os.scandir(cache.folder) if each.name.endswith(".mds-cache")
    )


def size_of(cache):
    return sum(each.stat().st_size for each in os.scandir(cache.folder))


def test_any_spans_read_right_under_any_bound(tmp_path):
    rng, content = random.Random(0), np.random.RandomState(0).bytes((9 << 20) + 5)
    for number, bound in enumerate([1, 50_000, 5 << 20, 1 << 30]):
        cache, fetched = mds.Cache(tmp_path / str(number), bound), []

        def fetch(spans, fetched=fetched):
            fetched += [page for span in spans for page in span.pages]
            return [content[offset:][:size] for _, offset, size in spans]

        for _ in range(40):
            starts = [rng.choice([0, 4 << 20, 9 << 20, rng.randrange(9 << 20)]) for _ in range(3)]
            spans = [Span("a", start, rng.choice([0, 1, 1 << 14, 99_999])) for start in starts]
            assert read_through(cache, spans, fetch) == [content[a:][:n] for _, a, n in spans]
            assert size_of(cache) <= max(bound, 20)
    assert len(fetched) == len(set(fetched))


@pytest.mark.parametrize("form", FORMS)
def test_only_what_is_read_is_fetched_and_only_once(server, served, cache, form):
    save(data := counting(rows=3000), served / form)
    for most in (1.2e6, 20_000):
        server.sent = 0
        assert mds.open(f"{server.url}/{form}", cache=cache)[5] == data[5]
        assert server.sent < most


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("harm", ["flip", "cut", "delete", "swap", "empty the folder"])
def test_a_damaged_copy_is_fetched_again(server, served, cache, form, harm):
    save(data := counting(rows=1200), served / form)
    lazy = mds.open(f"{server.url}/{form}", cache=cache)
    assert lazy == data
    lazy.close()
    first, second, *_ = sorted(copies(cache), key=os.path.getsize, reverse=True)
    {
        "flip": lambda: flip(first, 100_000),
        "cut": lambda: os.truncate(first, 100_000),
        "delete": lambda: os.unlink(first),
        "swap": lambda: shutil.copy(second, first),
        "empty the folder": lambda: shutil.rmtree(cache.folder),
    }[harm]()
    assert lazy.load() == data
    server.sent = 0
    assert mds.load(f"{server.url}/{form}", cache=cache) == data
    assert server.sent < 20_000


@pytest.mark.parametrize("form", FORMS)
def test_a_stale_reader_leaves_nothing_under_its_version(server, served, cache, form):
    save(counting(), path := served / form)
    shutil.copytree(served, served.with_name("old"))
    lazy = mds.open(url := f"{server.url}/{form}", cache=cache)
    readers = lazy, pickle.loads(pickle.dumps(lazy))
    save(counting(1), path)
    for each in readers:
        with pytest.raises(mds.SourceChangedError):
            each[150]
    assert mds.load(url, cache=cache) == counting(1)
    shutil.rmtree(served)
    served.with_name("old").rename(served)
    assert mds.load(url, cache=cache) == counting()


@pytest.mark.parametrize("form", FORMS)
def test_damage_in_the_store_is_not_kept(server, served, cache, form):
    save(counting(), served / form)
    largest = max(filter(os.path.isfile, served.rglob("*")), key=os.path.getsize)
    flip(largest, 100_000)
    with pytest.raises(mds.CorruptFileError):
        mds.load(f"{server.url}/{form}", cache=cache)
    flip(largest, 100_000)
    assert mds.load(f"{server.url}/{form}", cache=cache) == counting()


def test_damage_that_a_merge_met_is_not_kept(tmp_path, cache):
    """A merge copies the blocks of many files undecoded, through one reader."""
    store, parts = fsspec.filesystem("memory"), [counting(), counting(1)]
    urls = [f"memory://{tmp_path.name}/{number}.mds" for number in range(2)]
    for part, url in zip(parts, urls, strict=True):
        part.save(url)
    whole = store.cat_file(urls[1])
    damaged = bytearray(whole)
    damaged[100_000] ^= 1
    store.pipe_file(urls[1], bytes(damaged))
    with pytest.raises(mds.CorruptFileError, match=r"1\.mds"):
        mds.merge([mds.open(urls, cache=cache)], out=tmp_path / "merged.mds")
    store.pipe_file(urls[1], whole)
    merged = mds.merge([mds.open(urls, cache=cache)], out=tmp_path / "merged.mds")
    assert merged == mds.merge(parts)


def test_an_appended_file_has_its_new_rows(server, served, cache):
    counting().save(served / "set.mds")
    old = pickle.dumps(mds.open(f"{server.url}/set.mds", cache=cache))
    assert mds.load(f"{server.url}/set.mds", cache=cache) == counting()
    with mds.Writer(served / "set.mds", "a") as writer:
        writer.append(counting(5))
    assert mds.load(f"{server.url}/set.mds", cache=cache) == mds.merge([counting(), counting(5)])
    assert pickle.loads(old) == counting()


@pytest.mark.parametrize("age", [0, 100])
@pytest.mark.parametrize("tells_times", [False, True])
def test_an_edited_table_is_read_anew(server, served, cache, age, tells_times):
    server.tells_times, path = tells_times, served / "table.jsonl"
    options = {"storage_options": {"simplecache": {"cache_storage": cache.folder}}}
    for label in (0, 1):
        path.write_text(f'{{"y": {label}}}\n' + '{"y": 5}\n' * 9999)
        os.utime(path, (0, time.time() - age / (1 + label)))
        for _ in range(2):
            server.sent = 0
            table = mds.read_table(f"simplecache::{server.url}/table.jsonl", **options)
            assert table.features["y"][0] == label
        assert (server.sent < 20_000) == bool(age and tells_times)


def test_an_edited_table_of_another_driver_is_read_anew(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("mds.storage.io.remote.web.TICK_SECONDS", -1)
    url = f"memory://{tmp_path.name}/table.jsonl"
    for label in (0, 1):
        with fsspec.open(url, "w") as file:
            file.write(f'{{"y": {label}}}\n' + '{"y": 5}\n' * 999)
        table = mds.read_table(
            f"simplecache::{url}", storage_options={"cache_storage": cache.folder}
        )
        assert table.features["y"][0] == label
        time.sleep(0.02)
    assert len(copies(cache)) == 2


def test_the_least_recently_used_goes_and_no_foreign_file(server, served, tmp_path):
    cache = mds.Cache(tmp_path / "cache", 3_000_000)
    os.mkdir(cache.folder)
    (mine := tmp_path / "cache" / ("0" * 32)).write_bytes(bytes(4_000_000))

    def bytes_for(name):
        server.sent = 0
        time.sleep(0.02)  # The clock of a file system is coarse.
        assert mds.load(f"{server.url}/{name}", cache=cache) == counting()
        return round(server.sent / 1.2e6)

    for name in "abc":
        counting().save(served / name)
    assert list(map(bytes_for, "abacab")) == [1, 1, 0, 1, 0, 1]
    assert mine.exists()


def test_by_default_a_tenth_of_the_disk_stays_free(server, served, tmp_path, monkeypatch):
    cache, usage = mds.Cache(tmp_path / "cache"), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(total=10**7, free=free - size_of(cache))
    )
    for name in "abc":
        counting().save(served / name)
    for free, kept in [(4e6, 2), (0.9e6, 0)]:  # noqa: B007
        for name in "abc":
            assert mds.load(f"{server.url}/{name}", cache=cache) == counting()
        assert len(copies(cache)) == kept


@pytest.mark.parametrize("call", ["write_at", "open_or_create"])
def test_a_full_disk_only_costs_the_copy(server, served, cache, monkeypatch, call):
    def fail(*arguments):
        if call == "write_at":  # There is room for the first piece alone.
            descriptor, pieces, offset = arguments
            real(descriptor, pieces[:1], offset)
            if len(pieces) <= 1:
                return
        raise OSError(errno.ENOSPC, "No space left on device")

    counting().save(served / "set.mds")
    real = getattr(syscalls, call)
    with monkeypatch.context() as patch:
        patch.setattr(syscalls, call, fail)
        assert mds.load(f"{server.url}/set.mds", cache=cache) == counting()
    for _ in range(2):
        server.sent = 0
        assert mds.load(f"{server.url}/set.mds", cache=cache) == counting()
    assert server.sent < 20_000


def test_a_reader_that_is_stuck_holds_no_other_for_long(server, served, cache, monkeypatch):
    monkeypatch.setattr(caching, "_PATIENCE_SECONDS", 0.05)
    counting().save(served / "set.mds")
    mds.open(f"{server.url}/set.mds", cache=cache)[0]
    (path,) = copies(cache)
    with syscalls.open_to_update(path) as held:
        syscalls.try_lock(held)
        assert mds.load(f"{server.url}/set.mds", cache=cache) == counting()


READER = """
    import os, random
    url, folder, bound, seed = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])
    lazy = mds.open(url, cache=mds.Cache(folder, bound), limits=mds.Limits(cache_bytes=1))
    print(flush=True)
    input()
    for start in random.Random(seed).sample(range(0, len(lazy), 250), len(lazy) // 250):
        rows = np.arange(start, start + 250)
        assert (lazy[rows].features["x"] == rows[:, None] * 1000 + np.arange(1000)).all()
"""


def readers(url, cache, seeds):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    commands = (python_command(READER, url, cache.folder, cache.max_bytes, seed) for seed in seeds)
    jobs = [subprocess.Popen(command, **pipes) for command in commands]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        job.stdin.write(b"\n")
        job.stdin.flush()
    return jobs


def exit_codes(jobs):
    return [(job.communicate(timeout=120), job.returncode)[1] for job in jobs]


@pytest.mark.sweep
def test_eight_processes_fetch_each_byte_once(server, served, cache):
    save(data := counting(rows=8000), served / "shards")
    assert exit_codes(readers(f"{server.url}/shards", cache, range(8))) == [0] * 8
    assert data.nbytes < server.sent < 1.01 * data.nbytes


@posix_only("kill")
@pytest.mark.sweep
def test_eight_processes_keep_a_small_bound_while_others_are_killed(server, served, tmp_path):
    save(counting(rows=8000), served / "shards")
    cache, url = mds.Cache(tmp_path / "cache", 10_000_000), f"{server.url}/shards"
    jobs, sizes = readers(url, cache, range(12)), []
    for job in jobs[8:]:
        seen = len(server.requests)
        while len(server.requests) < seen + 9 and job.poll() is None:
            time.sleep(0.001)
        job.send_signal(signal.SIGKILL)
    while any(job.poll() is None for job in jobs):
        with syscalls.open_to_update(os.path.join(cache.folder, "mds-cache.ledger")) as ledger:
            if syscalls.try_lock(ledger) == syscalls.Locking.TAKEN:  # No one writes meanwhile.
                sizes.append(sum(os.path.getsize(p) for p in copies(cache) if os.path.exists(p)))
        time.sleep(0.02)
    assert exit_codes(jobs) == [0] * 8 + [-signal.SIGKILL] * 4
    assert 5_000_000 < max(sizes) <= cache.max_bytes
    assert mds.load(url, cache=cache) == counting(rows=8000)


def test_mistakes_are_named(server, tmp_path):
    (tmp_path / "file").touch()
    for call, problem in [
        (lambda: mds.Cache("s3://key:secret@bucket"), "folder is a URL; name a folder"),
        (lambda: mds.Cache(tmp_path, 0), "max_bytes"),
        (lambda: mds.open(server.url, cache=str(tmp_path)), "cache must be .*mds.Cache"),
        (lambda: mds.open(server.url, cache=mds.Cache(tmp_path / "file")), "cannot be a folder"),
        (
            lambda: mds.open(
                f"simplecache::{server.url}", storage_options={"simplecache": {"dir": ""}}
            ),
            "simplecache has no option 'dir'",
        ),
    ]:
        with pytest.raises(mds.SchemaError, match=problem):
            call()
