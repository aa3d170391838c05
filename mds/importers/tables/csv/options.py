"""The arguments of `read_table` that describe CSV. This module needs no pyarrow."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from mds.base.errors import ArgumentError


@dataclass(frozen=True)
class CsvOptions:
    """As `read_table` documents them."""

    separator: str | None = None
    skip_rows: int | None = None
    names: Sequence[str] | None = None
    encoding: str | None = None
    quotes: bool | None = None
    nulls: Sequence[str] = ()
    escape: str | None = None

    def __post_init__(self) -> None:
        for name, given in (("separator", self.separator), ("escape", self.escape)):
            if given is not None and (len(given.encode()) != 1 or given in '"\r\n\0'):
                raise ArgumentError(
                    f"{name} must be one ASCII character, and no quote, found {given!r:.40}"
                )
        if self.names is not None and not (self.names and all(self.names)):
            raise ArgumentError(f"names must name each column, found {self.names!r:.200}")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise ArgumentError(
                f"encoding must be one that Python knows, found {self.encoding!r:.40}"
            ) from None

    @property
    def are_given(self) -> bool:
        return self != CsvOptions()
