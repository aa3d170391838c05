"""Only the importer of arrays still uses this. Move it there, and delete this module."""

from typing import Any, NamedTuple


class Unpacked(NamedTuple):
    values: Any
    present: Any = None
    """A mask that is false at the nulls, if there are any."""
    classes: tuple[str | int, ...] | None = None
