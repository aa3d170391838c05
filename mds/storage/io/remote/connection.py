"""Calling a driver, and turning whatever it raises into a clear error with no secret in it."""

import errno
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from mds.base.errors import MdsError, RefusedError, TransferError, import_extra
from mds.base.locks import Lock
from mds.storage.io.remote import web
from mds.storage.io.remote.secrets import secrets_in
from mds.storage.io.remote.urls import Url, without_secrets

R = TypeVar("R")

# The driver for zip files in fsspec 2025.3 answers with a KeyError.
MISSING = (FileNotFoundError, NotADirectoryError, KeyError)

# Other drivers that are not asynchronous may share one socket or file between their calls.
_THREAD_SAFE = {"memory", "file", "hf"}

_one_at_a_time = Lock()
_kept_for_children: list[list[object]] = []


def _keep_drivers() -> None:
    """A forked child shares its parent's sockets and event queue, and must never close a driver.

    fsspec drops its cached ones there, which would close them. This holds on to them.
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
    """Object stores answer a range that starts past the end with an error, not with no bytes."""


class Connection:
    """The driver of a URL, made once in each process for all locations that derive from it."""

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._drivers: dict[int, Any] = {}

    def call(self, url: Url, action: Callable[[Any, str], R]) -> R:
        """`action(driver, path)`. Every error of the driver's comes out as an `OSError`."""
        try:
            driver = self._driver()
            call = partial(action, driver, driver._strip_protocol(url.link))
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
            if self._url.link.startswith(("s3://", "s3a://")):
                import_extra("s3fs", "s3")
            if self._url.is_web:
                driver = web.new_driver(self._options)
            else:
                driver, _ = fsspec.url_to_fs(self._url.in_full, **self._options)
            self._drivers[os.getpid()] = driver
        return driver

    def _translated(self, error: Exception, name: str) -> OSError:
        if isinstance(error, MISSING):
            return FileNotFoundError(errno.ENOENT, "No such object or bucket", name)
        if isinstance(error, IsADirectoryError):
            return IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        said, status = without_secrets(str(error)), _status(error)
        for secret in [self._url.query[1:], *secrets_in(self._options)]:
            said = said.replace(secret, "***") if secret else said
        # gcsfs tells a 403 only by this word.
        if isinstance(error, PermissionError) or status in (401, 403) or said[:10] == "Forbidden:":
            remedy = "check the keys in storage_options or the environment, or the URL's signature"
            return RefusedError(f"{name}: the store refused access ({said})", remedy)
        is_past_the_end = status == 416 or getattr(error, "errno", None) == errno.EINVAL
        return (PastTheEndError if is_past_the_end else TransferError)(
            f"{name}: the transfer failed ({type(error).__name__}: {said})",
            "check the URL, storage_options and the connection, then try again",
        )


def protocols_of(driver: Any) -> set[str]:
    return {driver.protocol} if isinstance(driver.protocol, str) else set(driver.protocol)


def is_asynchronous(driver: Any) -> bool:
    """Whether it runs requests side by side, as the drivers of object stores do."""
    return bool(type(driver).async_impl)


def _status(error: Exception) -> object:
    """The HTTP status, where the clients of aiohttp, Azure, Google or Hugging Face keep it."""
    holders = error, getattr(error, "response", None)
    found = (getattr(each, name, None) for each in holders for name in ("status", "status_code"))
    return next(filter(None, found), None) or vars(error).get("code")
