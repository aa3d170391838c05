"""Parsing URLs, and hiding their secrets."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass, replace

_START = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+(://|::.*://)")
_BETWEEN_LINKS = re.compile(r"::(?![0-9a-fA-F:.]*\])")  # But not the "::" in an IPv6 address.
_WEB = ("http://", "https://")
# Except in web URLs, a "?" with no "=" after it is a wildcard and not a query.
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
# How S3, Azure and Google name one version of an object. That is no secret.
_VERSION = re.compile(r"(?i)[?&]((?:versionid|generation)=[^&]+)")
# What precedes the host: "user:password@", or in a web URL any "name@". A colon with only digits
# after it is a port.
_CREDENTIALS = re.compile(
    r"(?<=://)[^/@\s:]*:(?!\d+(/|$))[^@\s]*@|(?:(?<=http://)|(?<=https://))[^/@\s]+@"
)


def is_url(name: str) -> bool:
    return bool(_START.match(name))


def without_secrets(text: str) -> str:
    """Any text, without the queries and passwords of the URLs in it."""
    return _CREDENTIALS.sub("", _QUERY.sub("", text))


def shown(name: str) -> str:
    """A path as it is, or a URL without its secrets."""
    return str(Url.parse(name)) if is_url(name) else name


def _is_store(link: str) -> bool:
    """Whether its driver holds files itself. That of an archive or a cache reads another's."""
    import fsspec

    try:
        driver = fsspec.get_filesystem_class(link.partition("://")[0])
    except (ImportError, ValueError):  # The first call to the driver reports that.
        return False
    return not {"fo", "target_protocol"} & inspect.signature(driver.__init__).parameters.keys()


@dataclass(frozen=True, repr=False)
class Url:
    """A URL that fsspec may chain from several links with `::`.

    `link` is the one that holds the path, and `before` and `after` are the rest of the chain. In
    `blockcache::zip://a/b.mds::s3://bucket/z.zip`, it is `zip://a/b.mds`.
    """

    before: str
    link: str
    query: str
    after: str

    @classmethod
    def parse(cls, text: str) -> Url:
        links = [text] if text.startswith(_WEB) else _BETWEEN_LINKS.split(text)
        own = next((n for n, link in enumerate(links) if re.search("://.", link)), 0)
        if links[0].endswith("://") and not links[0].endswith("cache://"):
            own = 0  # The root of an archive, as in zip://::s3://bucket/z.zip.
        rest = links[own + 1 :]
        if rest and "://" not in "".join(rest) and _is_store(links[own]):
            links[own:] = ["::".join(links[own:])]  # A name such as s3://bucket/run::3.mds.
        link, query = links[own], ""
        if found := re.search(r"\?.*" if link.startswith(_WEB) else r"\?.*=.*", link):
            link, query = link[: found.start()], found[0]
        before, after = "::".join([*links[:own], ""]), "::".join(["", *links[own + 1 :]])
        return cls(before, link, query, after)

    @property
    def is_web(self) -> bool:
        return self.link.startswith(_WEB) and not self.before

    @property
    def version(self) -> str:
        """The part of the query that pins a version of the object, as a query. Empty if none."""
        found = None if self.link.startswith(_WEB) else _VERSION.search(self.query)
        return f"?{found[1]}" if found else ""

    @property
    def path(self) -> str:
        """The link without its scheme and, on the web, its host."""
        rest = self.link.partition("://")[2]
        return rest.partition("/")[2] if self.link.startswith(_WEB) else rest

    @property
    def in_full(self) -> str:
        return self.before + self.link + self.query + self.after

    @property
    def for_driver(self) -> str:
        """Enough to choose the driver. fsspec would take a `::` in the path for a further link."""
        return replace(self, link=_BETWEEN_LINKS.split(self.link)[0]).in_full

    def child(self, name: str) -> Url:
        """The query is kept, since one signature often covers a whole folder."""
        return replace(self, link=f"{self.link.removesuffix('/')}/{name}")

    def parent(self) -> Url:
        return replace(self, link=re.sub(r"[^/]+/*$", "", self.link))

    def __repr__(self) -> str:
        after = [re.sub(r"^(https?://[^?]*)\?.*", r"\1", link) for link in self.after.split("::")]
        own = without_secrets(self.before + self.link) + self.version
        return "::".join([own, *map(without_secrets, after[1:])])
