"""Calling a driver, and turning its errors into clear ones that show no secret."""

import errno
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from mds.base.errors import MdsError, RefusedError, TransferError, import_extra
from mds.base.locks import Lock
from mds.storage.io.remote import web
from mds.storage.io.remote.secrets import secrets_in
from mds.storage.io.remote.urls import Url, without_secrets

R = TypeVar("R")

# The zip driver of fsspec 2025.3 raises KeyError for a missing file.
MISSING = (FileNotFoundError, NotADirectoryError, KeyError)

# Other synchronous drivers may share one socket or file between calls, so they take a lock.
_THREAD_SAFE = {"memory", "file", "hf"}

# The client's own default is 10, which leaves most of a window's requests waiting in line.
_S3_CONNECTIONS = 64

_one_at_a_time = Lock()
_clock = count()
_listings_dropped = WeakKeyDictionary[Any, int]()
_kept_for_children: list[list[object]] = []


def _keep_drivers() -> None:
    """Before a fork, keep a reference to each cached driver, so that the child never frees one.

    fsspec clears its cache in the child. That would close the drivers, whose sockets and event
    queue the parent still uses.
    """
    base = getattr(sys.modules.get("fsspec.asyn"), "AsyncFileSystem", None)
    classes, drivers = [base] if base else [], []
    for each in classes:
        classes += each.__subclasses__()
        drivers += list(each._cache.values())
    _kept_for_children.append(drivers)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_keep_drivers,
        after_in_parent=_kept_for_children.pop,
        after_in_child=_one_at_a_time.renew,
    )


class PastTheEndError(TransferError):
    """A range starts past the end of an object. Object stores treat that as an error."""


class _UnreachableNameError(MdsError, FileNotFoundError):
    """It counts as missing, so that a reader goes on to take the name for a pattern."""


class Connection:
    """The driver for a URL and all locations derived from it. Each process makes its own.

    fsspec shares a driver, and the listings that it has cached, among all its users. A connection
    uses none from before it was made. It drops no others without need, since listing again costs
    requests, of which the Hugging Face Hub allows few.

    Attributes:
        keeps_listings: For a job that only reads, and so may list each folder once.
    """

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._drivers: dict[int, Any] = {}
        self._made, self.keeps_listings = next(_clock), False

    def call(self, url: Url, action: Callable[[Any, str], R]) -> R:
        """Return `action(driver, path)`. Any error of the driver is raised as an `OSError`."""
        try:
            driver = self._driver()
            call = partial(action, driver, _path_for(driver, url))
            is_safe = is_asynchronous(driver) or protocols_of(driver) & _THREAD_SAFE
            return call() if is_safe else _one_at_a_time.call(call)
        except (MdsError, ImportError, MemoryError):
            raise
        except Exception as error:
            translated = self._translated(error, str(url))
        raise translated  # Outside the `except`, so that no traceback shows the driver's message.

    def _driver(self) -> Any:
        import fsspec

        if (driver := self._drivers.get(os.getpid())) is None:
            options = dict(self._options)
            if self._url.link.startswith(("s3://", "s3a://")):
                import_extra("s3fs", "s3")
                options = options if self._url.before else _with_more_connections(options)
            if self._url.version:  # Without this option, a driver would read the newest version.
                options["version_aware"] = True
            if self._url.is_web:
                driver = web.new_driver(self._options)
            else:
                driver, _ = fsspec.url_to_fs(self._url.for_driver, **options)
            if _listings_dropped.get(driver, -1) < self._made:
                drop_listings(driver)
            self._drivers[os.getpid()] = driver
        return driver

    def _translated(self, error: Exception, name: str) -> OSError:
        if isinstance(error, MISSING):
            return FileNotFoundError(errno.ENOENT, "No such object or bucket", name)
        if isinstance(error, IsADirectoryError):
            return IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        message, status = without_secrets(str(error)), _status(error)
        for secret in [self._url.query[1:], *secrets_in(self._options)]:
            message = message.replace(secret, "***") if secret else message
        # gcsfs reports a 403 only by the word "Forbidden".
        if (
            isinstance(error, PermissionError)
            or status in (401, 403)
            or message[:10] == "Forbidden:"
        ):
            remedy = "check the keys in storage_options or the environment, or the URL's signature"
            return RefusedError(f"{name}: the store refused access ({message})", remedy)
        if isinstance(error, TypeError) and "unexpected keyword argument" in message:
            problem = f"{name}: its driver lacks one of the storage_options ({message})"
            return TransferError(problem, "correct it; for a cache, pass cache=mds.Cache(folder)")
        is_past_the_end = status == 416 or getattr(error, "errno", None) == errno.EINVAL
        return (PastTheEndError if is_past_the_end else TransferError)(
            f"{name}: the transfer failed ({type(error).__name__}: {message})",
            "check the URL, storage_options and the connection, then try again",
        )


def _path_for(driver: Any, url: Url) -> str:
    path: str = driver._strip_protocol(url.link + url.version)
    if "?" in url.link and "?" not in path:  # SFTP's would reach "run" for "run?3/set.mds".
        raise _UnreachableNameError(
            f"{url}: its driver cannot reach a name with '?'", "choose another name"
        )
    # The driver of memory:// leaves the root off a path with "::", and then never lists the file.
    return driver.root_marker + path.removeprefix(driver.root_marker) if "::" in path else path


def _with_more_connections(options: dict[str, Any]) -> dict[str, Any]:
    import fsspec
    from fsspec.config import apply_config

    config = apply_config(fsspec.get_filesystem_class("s3"), options).get("config_kwargs") or {}
    return options | {"config_kwargs": {"max_pool_connections": _S3_CONNECTIONS, **config}}


def drop_listings(driver: Any) -> None:
    _listings_dropped[driver] = next(_clock)
    driver.invalidate_cache()


def protocols_of(driver: Any) -> set[str]:
    return {driver.protocol} if isinstance(driver.protocol, str) else set(driver.protocol)


def is_asynchronous(driver: Any) -> bool:
    """Whether the driver runs requests concurrently, as those of object stores do."""
    return bool(type(driver).async_impl)


def _status(error: Exception) -> object:
    """The HTTP status, where the clients of aiohttp, Azure, Google or Hugging Face keep it."""
    holders = error, getattr(error, "response", None)
    found = (getattr(each, name, None) for each in holders for name in ("status", "status_code"))
    return next(filter(None, found), None) or vars(error).get("code")
