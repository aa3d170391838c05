"""Where `map` keeps its finished batches. Any later save to the same target deletes them."""

import os
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from mds.storage.io import atomic
from mds.storage.io.locations import Location


def folder_for(out: Location) -> Path:
    """Beside a local `out`, whose disk must have room anyway. For a URL, in the user's cache."""
    name = atomic.temporary_name(
        out.base_name, f"map-{xxh3_64_hexdigest(os.fsencode(out.base_name))}"
    )
    if out.local_path:
        return Path(out.local_path).parent / name
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache / "mds" / f"{xxh3_64_hexdigest(out.resolved().encode())}{name}"


def lock_for(folder: Path) -> atomic.FileLock:
    return atomic.FileLock(f"{folder}.lock.tmp")


def clear(out: Location) -> None:
    """Remove what a failed `map` left for a target that has now been written."""
    if out.is_stream() or not os.path.isdir(folder := folder_for(out)):
        return
    lock = lock_for(folder)
    try:
        with suppress(OSError):  # The save has succeeded, so do not fail it now.
            if lock.try_acquire():
                atomic.remove(str(folder))
    finally:
        lock.release()
