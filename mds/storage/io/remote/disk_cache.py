"""The cache behind `simplecache::` and `filecache::`: whole remote files on a local disk.

fsspec's own caches show a half-written file to a second process, and never notice that the remote
file has changed. Here a file appears atomically, is fetched once, and is kept under its version.
"""

import atexit
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from xxhash import xxh3_128_hexdigest

from mds.base.pickling import picklable
from mds.storage.io import atomic
from mds.storage.io.local import LocalLocation
from mds.storage.io.sinks import Sink

_LINK = re.compile(r"(simplecache|filecache)(://)?::")
# Options of fsspec's caches that are ignored: when to check the remote file, and how to name
# copies.
_UNNEEDED_OPTIONS = {"cache_check", "check_files", "expiry_time", "same_names", "cache_mapper"}
_POLL_SECONDS = 0.02


@picklable
@dataclass(frozen=True)
class DiskCache:
    folder: str

    def path_of(self, identity: str, download: Callable[[Sink], None]) -> str:
        """The path of the cached copy. If it is missing, one process downloads it for all."""
        path = os.path.join(self.folder, xxh3_128_hexdigest(identity.encode()))
        if os.path.exists(path):
            return path
        atomic.make_folders(self.folder, sync=False)
        lock = atomic.FileLock(f"{path}.lock")
        try:
            while not lock.try_acquire():
                time.sleep(_POLL_SECONDS)
            if not os.path.exists(path):
                with LocalLocation(path).replacing(sync=True) as sink:
                    download(sink)
            lock.release()
        except BaseException:
            lock.release()
            raise
        return path


def split_off_cache(
    url: str, options: Mapping[str, Any]
) -> tuple[str, dict[str, Any], DiskCache | None]:
    """The URL and options without a leading `simplecache::` or `filecache::`, and that cache."""
    if not (found := _LINK.match(url)):
        return url, dict(options), None
    options = {**options, **options.get(found[1], {}), **options.get("target_options", {})}
    folder = options.get("cache_storage", "TMP")
    folder = folder[-1] if isinstance(folder, list | tuple) else folder
    ours = {*_UNNEEDED_OPTIONS, found[1], "cache_storage", "target_options"}
    rest = {name: value for name, value in options.items() if name not in ours}
    folder = _temporary_folder(os.getpid()) if folder == "TMP" else os.path.expanduser(folder)
    return url[found.end() :], rest, DiskCache(os.path.abspath(folder))


@cache
def _temporary_folder(owner: int) -> str:
    import tempfile

    folder = tempfile.mkdtemp(prefix="mds-cache-")
    atexit.register(lambda: atomic.remove(folder) if os.getpid() == owner else None)
    return folder
