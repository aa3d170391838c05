"""Two fsspec drivers with the fewest calls, on a local folder. They stand in for cloud ones."""

import os
from pathlib import Path
from typing import ClassVar

import fsspec
from fsspec.spec import AbstractBufferedFile


class Plain(fsspec.AbstractFileSystem):
    """As SFTP: real folders, no `cp_file`, files without `.size`, and a host in its URLs."""

    protocol = "plain"

    def __init__(self, host=None, **options):
        super().__init__(**options)
        assert host == "host", "the URL has lost its host"

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"host": fsspec.utils.infer_storage_options(url).get("host")}

    @classmethod
    def _strip_protocol(cls, url):
        return fsspec.utils.infer_storage_options(url)["path"].rstrip("/")

    def info(self, path, **options):
        kind = "directory" if os.path.isdir(path) else "file"
        return {"name": path, "size": os.stat(path).st_size, "type": kind}

    def ls(self, path, detail=True, **options):
        names = [f"{path}/{name}" for name in os.listdir(path)] if os.path.isdir(path) else [path]
        return [self.info(name) for name in names] if detail else names

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def rmdir(self, path):
        os.rmdir(path)

    def _rm(self, path):
        os.unlink(path)

    def mv(self, old, new):
        os.replace(old, new)

    def _open(self, path, mode="rb", **options):
        if os.path.isdir(path):
            raise OSError("Failure")
        return open(path, mode)


class ReadAhead(Plain):
    """As `hf://`: no `cat_file` of its own, and a file is committed whole when it is closed."""

    protocol = ("ahead", "hf")
    fetched: ClassVar = []
    parts: ClassVar = []
    commits: ClassVar = []

    def _open(self, path, mode="rb", **options):
        return _BufferedFile(self, path, mode, **options)

    def cp_file(self, old, new):
        self.pipe_file(new, Path(old).read_bytes())

    def _rm(self, path):
        os.unlink(path)
        try:
            os.removedirs(os.path.dirname(path))  # It has no empty folders.
        except OSError:
            return


class _BufferedFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        with open(self.path, "rb") as file:
            file.seek(start)
            self.fs.fetched.append(len(data := file.read(end - start)))
        return data

    def _initiate_upload(self):
        self._parts = []

    def _upload_chunk(self, final=False):
        self._parts.append(self.buffer.getvalue())
        self.fs.parts.append(len(self._parts[-1]))
        if final and self.autocommit:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            Path(self.path).write_bytes(b"".join(self._parts))
            self.fs.commits.append(self.path)


fsspec.register_implementation("plain", Plain)
fsspec.register_implementation("ahead", ReadAhead)
