"""The list of storage formats. Code outside a format's own folder finds it only here."""

from typing import Literal, TypeAlias

from mds.storage.io.locations import Location
from mds.storage.read.format import Format, SavedFormat
from mds.storage.shards.format import ShardsFormat
from mds.storage.shards.views import FileOrViewFormat
from mds.storage.zarr.format import ZarrFormat

DEFAULT = FileOrViewFormat()
FORMATS: list[Format] = [DEFAULT, ZarrFormat(), ShardsFormat()]
"""In the order in which they are tried."""

FormatName: TypeAlias = Literal["mds", "zarr"] | None

SAVED = {each.name: each for each in FORMATS if isinstance(each, SavedFormat)}
SUFFIXES = tuple(each.suffix for each in SAVED.values())
MARKERS = {each.marker for each in FORMATS if each.marker}


def format_by_suffix(location: Location) -> SavedFormat:
    name = location.base_name.lower()
    return next((each for each in SAVED.values() if name.endswith(each.suffix)), DEFAULT)


def formats_to_try(location: Location) -> list[Format]:
    """A web server may answer anything for a folder's URL, so there try folder formats first."""
    if location.is_listable or location.base_name.lower().endswith(DEFAULT.suffix):
        return FORMATS
    return sorted(FORMATS, key=lambda each: each.marker is None)
