"""Requests to a static web server, through the aiohttp session of fsspec's HTTP driver.

The driver's own calls report every failure as a missing file, never retry, and need HEAD requests,
which a signed URL does not allow.
"""

import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from mds.base.errors import import_extra

R = TypeVar("R")

TICK_SECONDS = 2
"""A file's time may be this coarse, so a younger file can still change and keep its time."""
TRIES = 6
FIRST_WAIT_SECONDS = 0.25
# No wait is longer, whatever a server's Retry-After asks for.
_LONGEST_WAIT_SECONDS = 8
_SILENCE_SECONDS = 60
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_REQUESTS_AT_ONCE = 16


class RangeResponse(NamedTuple):
    """The response to a request for a range of bytes."""

    data: bytes
    file_size: int | None
    stamp: str | None
    temporary_file: str | None = None
    """If the server ignored the range, the path of a copy of the whole file."""


class StatusError(OSError):
    def __init__(self, response: Any) -> None:
        super().__init__(f"HTTP {response.status} {response.reason}")
        self.status, asked = response.status, response.headers.get("Retry-After", "")
        self.retry_after = int(asked) if asked.isdecimal() else 0


def new_driver(options: Mapping[str, Any]) -> Any:
    import fsspec

    timeout = import_extra("aiohttp", "http").ClientTimeout(
        sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS
    )
    # Quoting a signed URL again, even after a redirect, would break its signature.
    client = {"timeout": timeout, "requote_redirect_url": False, **options.get("client_kwargs", {})}
    return fsspec.filesystem("http", **{**options, "encoded": True, "client_kwargs": client})


def read_spans(driver: Any, url: str, spans: Sequence[tuple[int, int]]) -> list[RangeResponse]:
    """At most `size` bytes from each `(offset, size)`. An HTML page counts as a folder's index."""

    async def read_range(response: Any) -> RangeResponse:
        total = response.headers.get("Content-Range", "").rpartition("/")[2]
        size = int(total) if total.isdecimal() else None
        if response.status == 416:
            return RangeResponse(b"", size, _stamp(response.headers))
        if response.status != 206:
            return await _download(response)
        data = await response.read()
        if response.headers.get("Content-Range", "").startswith("bytes 0-"):
            _refuse_html(response, data)
        return RangeResponse(data, size, _stamp(response.headers))

    ranges = [{"Range": f"bytes={start}-{start + size - 1}"} for start, size in spans]
    return _get_all(driver, [(url, each) for each in ranges], read_range)


def read_files(driver: Any, urls: Sequence[str]) -> list[bytes | None]:
    """Whole files, or None for a missing one. Some servers send their home page in its place."""

    async def content(response: Any) -> bytes | None:
        data: bytes = await response.read()
        return None if _is_html(response, data) else data

    return _get_all(driver, [(url, {}) for url in urls], content, missing=lambda: None)


async def _download(response: Any) -> RangeResponse:
    import tempfile

    with tempfile.NamedTemporaryFile(prefix="mds-", delete=False) as copy:
        try:
            async for data in response.content.iter_chunked(1 << 20):
                if not copy.tell():
                    _refuse_html(response, data)
                copy.write(data)
        except BaseException:
            copy.close()
            os.unlink(copy.name)
            raise
        return RangeResponse(b"", copy.tell(), _stamp(response.headers), copy.name)


def _stamp(headers: Mapping[str, str]) -> str | None:
    """Many servers make their ETag of the time too, so neither counts for a file just written."""
    from email.utils import parsedate_to_datetime

    tag, when = headers.get("ETag", ""), headers.get("Last-Modified", "")
    if when:
        try:
            age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(when)
        except (KeyError, ValueError, TypeError):
            return None
        if age.total_seconds() <= TICK_SECONDS:
            return None
    return f"{tag} {when}".strip() or None


def _is_html(response: Any, start: bytes) -> bool:
    return response.content_type == "text/html" and start.lstrip()[:1] == b"<"


def _refuse_html(response: Any, start: bytes) -> None:
    if _is_html(response, start):
        raise IsADirectoryError


def _raise_missing() -> Any:
    raise FileNotFoundError


def _get_all(
    driver: Any,
    requests: Sequence[tuple[str, dict[str, str]]],
    read: Callable[[Any], Awaitable[R]],
    missing: Callable[[], R] = _raise_missing,
) -> list[R]:
    import asyncio

    from fsspec.asyn import sync

    async def get(url: str, headers: dict[str, str]) -> R:
        headers = {**driver.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers}
        session, options = await driver.set_session(), {**driver.kwargs, "headers": headers}
        async with session.get(driver.encode_url(_quoted(url)), **options) as response:
            if response.status in (404, 410):
                return missing()
            if response.status >= 300 and response.status != 416:
                raise StatusError(response)
            return await read(response)

    async def get_all() -> list[R]:
        slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)

        async def retried(request: tuple[str, dict[str, str]]) -> R:
            async with slots:
                result: R = await _retrying()(get, *request)
                return result

        tasks = [asyncio.ensure_future(retried(request)) for request in requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:  # If one request has failed for good, stop the others.
                task.cancel()

    results: list[R] = sync(driver.loop, get_all)
    return results


def _quoted(url: str) -> str:
    """Quote the characters that cannot be sent, such as a space, and change nothing else."""
    url = re.sub("%(?![0-9a-fA-F]{2})", "%25", url.partition("#")[0])
    return quote(url, safe="%/:?[]@!$&'()*+,;=")


def _retrying() -> Any:
    import aiohttp
    import tenacity

    def is_transient(error: BaseException) -> bool:
        if isinstance(error, StatusError):
            return error.status in _TRANSIENT_STATUSES
        is_dropped = isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)
        return is_dropped and not isinstance(error, aiohttp.ClientSSLError)

    def wait(state: Any) -> float:
        doubling = tenacity.wait_exponential(multiplier=FIRST_WAIT_SECONDS)
        backoff = doubling + tenacity.wait_random(0, FIRST_WAIT_SECONDS)
        asked = getattr(state.outcome.exception(), "retry_after", 0)
        return min(max(backoff(state), asked), _LONGEST_WAIT_SECONDS)

    stop, retry = tenacity.stop_after_attempt(TRIES), tenacity.retry_if_exception(is_transient)
    return tenacity.AsyncRetrying(stop=stop, wait=wait, retry=retry, reraise=True)
