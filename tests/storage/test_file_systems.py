"""File systems that refuse a call: shared disks, FAT, FUSE mounts and sandboxes."""

import ctypes
import errno
import glob
import itertools
import operator
import os
import struct
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

import mds
from mds.storage.io import atomic, syscalls
from tests.support import python_command, speech
from tests.support.damage.interrupts import open_descriptors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it patches Linux's calls")


def refusing(call, code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return mock.patch(call, side_effect=refuse)


def whole_job(folder):
    data = speech(40)
    for name in ("set.mds", "set.zarr") * 2:
        data.save(folder / name)
    for name, mode in (("written.mds", "w"), ("appended.mds", "a"), ("appended.mds", "a")):
        with mds.Writer(folder / name, mode) as writer:
            writer.append(data)
    for _ in range(2):
        mds.reshard(folder / "set.zarr", folder / "shards", shards=2, shuffle=True, seed=0)
    for name in ("set.mds", "written.mds", "appended.mds"):
        assert mds.open(folder / name)[[31, 2]] == data[[31, 2]]
    assert len(mds.load(folder / "shards")) == len(mds.load(folder / "appended.mds")) / 2
    assert not list(folder.rglob(".*"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("call", "code"),
    [
        *[("os.link", code) for code in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)],
        *[("mmap.mmap", code) for code in (errno.ENODEV, errno.ENOMEM)],
        ("os.chmod", errno.EPERM),
    ],
)
def test_the_next_safe_thing_is_done(tmp_path, call, code):
    descriptors = open_descriptors()
    with refusing(call, code) as refused:
        whole_job(tmp_path)
    assert refused.called
    refused.reset_mock()  # It keeps its arguments, and so open files.
    assert open_descriptors() <= descriptors


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        ("fcntl.flock", errno.ENOSYS, "appended.mds is on a file system without locks"),
        ("fcntl.flock", errno.ENOLCK, "a second Writer would not be refused"),
        ("fcntl.flock", errno.EPERM, "without locks"),
        ("os.fsync", errno.EINVAL, "may not outlive a power cut"),
    ],
)
def test_what_cannot_be_promised_is_said(tmp_path, call, code, words):
    with refusing(call, code), pytest.warns(UserWarning, match=words):
        whole_job(tmp_path)


def test_a_refused_full_sync_falls_back_to_fsync(tmp_path):
    with (
        mock.patch("fcntl.F_FULLFSYNC", 51, create=True),
        refusing("fcntl.fcntl", errno.ENOTSUP) as full_sync,
        mock.patch("os.fsync") as fsync,
    ):
        speech().save(tmp_path / "set.mds")
    assert (full_sync.call_count, fsync.call_count) == (2, 2)  # The file, then its folder.


def test_without_hard_links_a_new_file_replaces_no_rivals(tmp_path):
    def rival_comes_first(source, target):
        speech(3).save(target)
        raise OSError(errno.EPERM, "Operation not permitted")

    with mock.patch("os.link", rival_comes_first), mds.Writer(tmp_path / "set.mds", "a") as writer:
        writer.append(speech(2))
    assert len(mds.load(tmp_path / "set.mds")) == 5


def test_without_locks_only_a_dead_saves_file_is_deleted(tmp_path):
    code = """
        import os
        mds.MultiDataSet([1]).save(sys.argv[1], progress=lambda *_: os._exit(9))
    """
    subprocess.run(python_command(code, path := tmp_path / "set.mds"))
    assert os.listdir(tmp_path)
    inner = []
    with refusing("fcntl.flock", errno.ENOSYS):
        speech(5).save(path, progress=lambda *_: inner or inner.append(speech(2).save(path)))
    assert (mds.load(path), os.listdir(tmp_path)) == (speech(5), ["set.mds"])


def test_a_stale_handle_means_that_the_file_was_replaced(tmp_path):
    speech().save(tmp_path / "set.mds")
    lazy = mds.open(tmp_path / "set.mds")
    with refusing("os.preadv", errno.ESTALE), pytest.raises(mds.SourceChangedError):
        lazy.load()
    with refusing("os.preadv", errno.EIO), pytest.raises(OSError, match=r"set\.mds"):
        lazy.load()


def test_macos_flushes_the_drive_after_the_rename_too(tmp_path):
    flushed = []

    def full_sync(descriptor, command):
        flushed.append((os.path.isdir(operator.index(descriptor)), path.exists()))

    with mock.patch("fcntl.F_FULLFSYNC", 51, create=True), mock.patch("fcntl.fcntl", full_sync):
        speech().save(path := tmp_path / "set.mds")
    assert flushed == [(False, False), (True, True)]


@pytest.mark.parametrize("code", [errno.EOPNOTSUPP, errno.ENOSPC])
def test_space_is_reserved_only_where_that_writes_nothing(tmp_path, code):
    """glibc's `posix_fallocate` never refuses: it writes to each block in place of the call."""

    def fallocate(*arguments):
        ctypes.set_errno(code)
        return -1

    large = mds.MultiDataSet(np.arange(200_000))  # Space is reserved only past a mebibyte.
    with (
        mock.patch.object(syscalls, "_c_fallocate", return_value=fallocate),
        mock.patch("os.posix_fallocate", side_effect=AssertionError),
        pytest.raises(OSError, match="No space") if code == errno.ENOSPC else nullcontext(),
    ):
        large.save(tmp_path / "set.mds")
        assert mds.load(tmp_path / "set.mds") == large


def test_reserving_allocates(tmp_path):
    with syscalls.create(str(tmp_path / "file")) as descriptor:
        syscalls.reserve(descriptor, 1 << 20, 1 << 20)
    assert (tmp_path / "file").stat().st_size == 2 << 20


def test_on_smb_a_writer_locks_no_byte_that_is_read(tmp_path):
    import fcntl

    def is_locked(start, size):
        with open(path, "rb") as file:
            asked = struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, start, size, 0)
            return (
                struct.unpack("hhqqi4x", fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked))[0]
                != fcntl.F_UNLCK
            )

    def fstatfs(descriptor, status):
        status[0] = 0xFE534D42
        return 0

    speech().save(path := tmp_path / "set.mds")
    with (
        mock.patch.object(syscalls, "_c_fstatfs", return_value=fstatfs),
        mock.patch("fcntl.flock", side_effect=AssertionError),
    ):
        with mds.Writer(path, "a"):
            assert (is_locked(0, 2**40), is_locked(2**40, 1)) == (False, True)
            with pytest.raises(BlockingIOError, match="another Writer"):
                mds.Writer(path, "a")
        assert not is_locked(0, 0)


@pytest.fixture
def nfs(monkeypatch):
    """Deleting a file that this process has open renames it, and the new name cannot be deleted."""
    unlink, numbers = os.unlink, itertools.count()

    def rename_if_open(path):
        if os.path.basename(path).startswith(".nfs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        is_open = os.path.realpath(path) in map(os.path.realpath, glob.glob("/proc/self/fd/*"))
        if not (is_open and str(path).endswith(".mds")):
            return unlink(path)
        return os.rename(path, os.path.join(os.path.dirname(path), f".nfs{next(numbers):024x}"))

    monkeypatch.setattr("os.unlink", rename_if_open)


def test_on_nfs_a_reader_does_not_fail_the_next_job(tmp_path, nfs):
    kept = mds.reshard(speech(12), tmp_path / "set", shards=2)
    assert kept[:5] == speech(12)[:5]
    for rows in (5, 7):
        assert mds.reshard(speech(rows), tmp_path / "set", shards=3) == speech(rows)
    assert list(tmp_path.rglob(".nfs*"))
    atomic.remove(str(tmp_path / "set"))
    assert {file.name[:4] for file in tmp_path.rglob("*") if file.is_file()} == {".nfs"}
