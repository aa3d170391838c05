"""`simplecache::` and `filecache::`, as fsspec's users write them, for a `Cache`.

fsspec's own caches show a half-written file to a second process, have no bound, and never notice
that the remote file has changed.
"""

import os
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from mds.base.errors import ArgumentError
from mds.storage.io.cache.cache import Cache, temporary_cache

_LINK = re.compile(r"(simplecache|filecache)(://)?::")
# These say when to check the remote file and how to name copies, which a `Cache` decides itself.
_IGNORED_OPTIONS = {"cache_check", "check_files", "expiry_time", "same_names", "cache_mapper"}
_OPTIONS = {"cache_storage", "target_options", *_IGNORED_OPTIONS}


def split_off_cache(
    url: str, options: Mapping[str, Any], given: Cache | None
) -> tuple[str, dict[str, Any], Cache | None]:
    """The URL and options without such a link; and the cache that was given, else the link's."""
    if not (found := _LINK.match(url)):
        return url, dict(options), given
    link = found[1]
    own = options.get(link, {})
    for name in own.keys() - _OPTIONS:
        raise ArgumentError(
            f"storage_options: {link} has no option {name!r}",
            "name its folder with cache_storage, or pass cache=mds.Cache(folder, max_bytes)",
        )
    options = {**options, **own}
    options |= options.get("target_options", {})
    folder = options.get("cache_storage", "TMP")
    folder = folder[-1] if isinstance(folder, list | tuple) else folder
    rest = {name: value for name, value in options.items() if name not in {*_OPTIONS, link}}
    chosen = given or (_of_process(os.getpid()) if folder == "TMP" else Cache(folder))
    return url[found.end() :], rest, chosen


@cache
def _of_process(process: int) -> Cache:
    return temporary_cache(_of_process, None)
