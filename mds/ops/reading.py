"""Reading a whole set out: as one column, as a table, or as a flat dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.ops import columns
from mds.sources.base import Source
from mds.sources.streaming import total_bytes
from mds.storage.layout.limits import Limits, check_limit

if TYPE_CHECKING:
    import pandas
    import pyarrow

    from mds.arrow.export import Export


def require_room(source: Source, limits: Limits, size: int) -> None:
    """Refuse to bring this many bytes of the source into memory, if that is past the limit."""
    check_limit(limits, "load_bytes", size, f"the size of {source.name or 'the set'} in memory")


def column(source: Source, name: Any, progress: Progress | None) -> Any:
    with concerning("name"), columns.column_meter(source, progress, name) as meter:
        return columns.as_array(columns.row_values(source, name, meter).preloaded(meter))


def arrow_stream(source: Source, requested_schema: object) -> object:
    return _export(source).stream(requested_schema)


def to_arrow(source: Source, limits: Limits, progress: Progress | None) -> pyarrow.Table:
    require_room(source, limits, total_bytes(source))
    return _export(source).table(Meter(progress, source.length))


def to_pandas(source: Source, limits: Limits, progress: Progress | None) -> pandas.DataFrame:
    require_room(source, limits, total_bytes(source))
    return _export(source).frame(Meter(progress, source.length))


def _export(source: Source) -> Export:
    from mds.arrow.export import Export  # pyarrow is optional, and slow to import.

    return Export(source)


def with_masks_by_name(values: Mapping[Any, Any], masks: Mapping[Any, Any]) -> dict[str, Any]:
    """One dict with the values by name, and each mask as `<name>_mask`."""
    flat = {}
    for name, array in values.items():
        flat[name] = array
        if masks.get(name) is not None:
            if f"{name}_mask" in values:
                raise SchemaError(
                    f"{name + '_mask'!r} names both a field and the mask of {name!r}",
                    "rename the field",
                )
            flat[f"{name}_mask"] = masks[name]
    return flat
