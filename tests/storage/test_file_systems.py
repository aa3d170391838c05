"""File systems that refuse a call: shared disks, FAT, FUSE mounts and sandboxes."""

import errno
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import mds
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
    large = mds.MultiDataSet(np.arange(200_000))  # Space is reserved only past a mebibyte.
    large.save(folder / "large.mds")
    assert mds.load(folder / "large.mds") == large
    assert not list(folder.rglob(".*"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("call", "code"),
    [
        *[("os.link", code) for code in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)],
        *[("mmap.mmap", code) for code in (errno.ENODEV, errno.ENOMEM)],
        ("os.posix_fallocate", errno.EOPNOTSUPP),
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
    assert (full_sync.call_count, fsync.call_count) == (1, 2)  # The file, then its folder.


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
