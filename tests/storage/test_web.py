"""Static web servers, secrets in URLs, and the cache on a local disk."""

import copy
import multiprocessing
import os
import pickle
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import cloudpickle
import pytest

import mds
from mds.cli import main
from mds.storage.io.remote import secrets
from mds.storage.io.remote.urls import shown
from tests.support import posix_only, run_python, slow, speech
from tests.support.places import FORMS, WIDE, Place
from tests.support.servers import web

SIGNATURE = "Credential=a%2Fb%2Fc&Signature=SECRET%3D%7E"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for form in FORMS:
        Place("", folder=folder).write(WIDE, form)
    WIDE.save(folder / "no suffix", format="zarr")
    WIDE.save(folder / "blob")
    return folder


@pytest.fixture
def server(site, monkeypatch):
    monkeypatch.setattr("mds.storage.io.remote.web.FIRST_WAIT_SECONDS", 0.001)
    with web.server(site) as running:
        yield running


@pytest.mark.parametrize(
    "settings",
    [
        {"for_folder": "index", "takes_ranges": False},  # python -m http.server
        *slow({"for_folder": "index"}, {"for_folder": 403}, {"for_folder": 500}),
        {"for_folder": 403, "for_missing": 403},  # A bucket that may not be listed
        *slow({"for_folder": "home", "for_missing": "home"}),
    ],
    ids=str,
)
def test_any_static_server_serves_every_form(server, settings):
    vars(server).update(settings)
    for name in (*FORMS, "shards/", "no suffix", "blob"):
        assert mds.open(f"{server.url}/{name}")[[7, 2]] == WIDE[[7, 2]]
        mds.verify(f"{server.url}/{name}")
    assert not [path for path in server.requests if path.endswith(("/", "/shards", ".zarr"))]


def test_a_server_that_ignores_ranges_sends_a_file_once_and_no_copy_stays(
    server, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    server.takes_ranges = False
    assert mds.load(f"{server.url}/set.mds") == WIDE
    assert len(server.requests) == 1
    assert not os.listdir(tmp_path)


def test_a_folder_and_a_pattern_need_an_index_page(server):
    assert mds.open(f"{server.url}/*.mds") == WIDE
    assert len(mds.open(server.url)) == 2 * len(WIDE)


@pytest.mark.parametrize("form", FORMS)
def test_a_signed_url_works_as_given(server, form):
    server.signature = SIGNATURE
    lazy = mds.open(f"{server.url}/{form}?{SIGNATURE}")
    assert lazy == copy.deepcopy(lazy) == WIDE
    assert mds.open(f"{server.url}/moved/{form}") == WIDE


@pytest.mark.parametrize("dumps", [pickle.dumps, pickle._dumps, cloudpickle.dumps])
@pytest.mark.parametrize("form", FORMS)
def test_a_pickle_holds_no_secret(server, form, dumps):
    server.signature = SIGNATURE
    options = {"headers": {"X-Mine": "SECRET"}, "client_kwargs": {"cookies": {"a": "SECRET"}}}
    lazy = mds.open(f"{server.url}/{form}?{SIGNATURE}", storage_options=options)
    assert b"SECRET" not in dumps([lazy, mds.Feed(lazy.shuffle(0), 2)])
    pickled = dumps(lazy)
    assert pickle.loads(pickled) == WIDE
    secrets._remembered.clear()  # As in another process.
    with pytest.raises(PermissionError, match="signature"):
        pickle.loads(pickled)[0]
    server.signature = None
    assert pickle.loads(pickled) == WIDE


@pytest.mark.parametrize(
    "name", ["key", "secret", "token", "password", "pwd", "sas_token", "connection_string", "auth"]
)
def test_the_secrets_of_each_kind_of_store_are_left_out(name):
    options = {name: "SECRET", "region": "north"}
    assert secrets.public_options({"inner": options}) == {"inner": {"region": "north"}}


class PicklingExecutor(ThreadPoolExecutor):
    """As the executors of Dask or MPI, which pickle in their own way."""

    def submit(self, task):
        pickled = cloudpickle.dumps(task)
        secrets._remembered.clear()
        return super().submit(pickle.loads(pickled))


def spawned(workers):
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


@pytest.mark.sweep
def test_worker_processes_get_the_secrets(server):
    server.signature = SIGNATURE
    lazy = mds.open(f"{server.url}/shards?{SIGNATURE}")
    with spawned(1) as pool:
        assert pool.submit(mds.load, lazy).result() == WIDE
    assert lazy.map(mds.merge, workers=1) == WIDE


def test_the_workers_of_any_executor_get_the_secrets(server, tmp_path):
    server.signature = SIGNATURE
    lazy = mds.open(f"{server.url}/shards?{SIGNATURE}")
    with PicklingExecutor() as pool:
        assert lazy.map(mds.merge, executor=pool) == WIDE
        assert mds.reshard(lazy, tmp_path, shards=2, executor=pool) == WIDE


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("status", "error"),
    [(401, PermissionError), (403, PermissionError), (404, FileNotFoundError), (503, OSError)],
)
def test_an_error_has_its_kind_and_shows_no_secret(server, form, status, error):
    server.failures = [status] * 100
    host = server.url.replace("//", "//user:SECRET@")
    with pytest.raises(error, match=form) as caught:
        mds.open(f"{host}/{form}?{SIGNATURE}")
    assert isinstance(caught.value, FileNotFoundError) == (status == 404)
    chain = traceback.format_exception(caught.value)
    assert "SECRET" not in repr(caught.value) + "".join(s for s in chain if "File " not in s)


def test_a_drivers_own_message_shows_no_secret(monkeypatch):
    def fail(self, path, *arguments, **options):
        raise RuntimeError("no luck with HUNTER2 at https://h/x?sig=SECRET")

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.cat_file", fail)
    with pytest.raises(OSError, match=r"no luck with \*\*\* at https://h/x\)"):
        mds.open("memory://a.mds", storage_options={"account_key": "HUNTER2"})


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://KEY:SE/CRET@bucket/a.mds", "s3://bucket/a.mds"),
        ("https://TOKEN@host:8000/a@b.mds?TOKEN", "https://host:8000/a@b.mds"),
        ("zip://a.mds::https://host/z.zip?TOKEN", "zip://a.mds::https://host/z.zip"),
        ("simplecache::sftp://me:TOKEN@host/a?.mds", "simplecache::sftp://host/a?.mds"),
        ("http://[::1]:80/a.mds?sig=TOKEN", "http://[::1]:80/a.mds"),
        ("abfs://container@account/a.mds", "abfs://container@account/a.mds"),
        ("folder/a?b=c.mds", "folder/a?b=c.mds"),
    ],
)
def test_what_is_shown_of_a_url(url, expected):
    assert shown(url) == expected


@pytest.mark.parametrize(
    "line",
    ["info {}", "verify --json {}", "report {} -o page.html", "convert {} -o {}", "diff {} {}"],
)
@pytest.mark.parametrize("name", ["set.mds", "missing.mds"])
def test_the_command_shows_no_secret(server, tmp_path, monkeypatch, capsys, line, name):
    monkeypatch.chdir(tmp_path)
    main([f"{server.url}/{name}?{SIGNATURE}" if word == "{}" else word for word in line.split()])
    shown = "".join([*capsys.readouterr(), *(page.read_text() for page in tmp_path.iterdir())])
    assert shown
    assert "SECRET" not in shown


@pytest.mark.parametrize("form", FORMS)
def test_a_passing_failure_is_retried_within_a_bound(server, form):
    server.failures = [503, 429, 500, 502]
    lazy = mds.open(f"{server.url}/{form}")
    server.failures = ["cut", "hang up", 504]
    assert lazy[[3]] == WIDE[3]
    assert not server.failures
    server.failures, server.requests = [503] * 100, []
    with pytest.raises(OSError, match=r"transfer failed.*503"):
        lazy[[19]]
    assert len(server.requests) == 6


def test_a_web_server_is_not_written_to(server):
    for write in (speech().save, lambda url: mds.reshard(speech(), url, shards=1)):
        with pytest.raises(mds.SchemaError, match="only reads"):
            write(f"{server.url}/new.zarr")
    assert not server.requests


def epoch(lazy):
    return mds.merge(list(lazy.batches(4))) == WIDE


@pytest.mark.parametrize(
    ("form", "link"), [*zip(FORMS, ["filecache", "simplecache", "simplecache"], strict=True)]
)
@pytest.mark.parametrize("pool", [ThreadPoolExecutor, *slow(spawned)])
def test_a_cache_fetches_each_file_once_for_all_workers(server, tmp_path, form, link, pool):
    options = {link: {"cache_storage": str(tmp_path)}}
    lazy = mds.open(f"{link}::{server.url}/{form}", storage_options=options)
    with pool(3) as workers:
        assert all(workers.map(epoch, [lazy] * 3))
        assert WIDE.nbytes < server.sent < 1.7 * WIDE.nbytes  # Zarr pads its last chunk.
        server.sent = 0
        assert all(workers.map(epoch, [lazy] * 3))
    assert epoch(mds.open(f"{link}::{server.url}/{form}", storage_options=options))
    assert server.sent < 10_000


def test_a_broken_download_leaves_nothing_in_the_cache(server, tmp_path):
    options = {"cache_storage": str(tmp_path)}
    lazy = mds.open(f"simplecache::{server.url}/shards", storage_options=options)
    server.failures = [None] * 2 + ["cut"] * 6
    with pytest.raises(OSError, match="transfer failed"):
        lazy[0]
    assert not os.listdir(tmp_path)
    assert lazy == WIDE


@posix_only("fork")
@pytest.mark.sweep
def test_a_forked_child_reads_from_the_server_that_its_parent_used(server):
    code = """
        import os, signal
        length = len(mds.load(sys.argv[1]))
        if not os.fork():
            signal.alarm(60)  # A hang ends here.
            os._exit(len(mds.load(sys.argv[1])) != length)
        print(os.wait()[1])
    """
    assert run_python(code, f"http://127.0.0.1:{server.server_address[1]}/blob") == "0"
