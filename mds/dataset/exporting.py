"""The methods that write a set out: to a file, or as a table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from mds.base.arguments import checked
from mds.base.progress import Progress
from mds.ops import reading
from mds.sources.base import Source
from mds.storage.io.targets import Target
from mds.storage.layout.limits import Limits
from mds.storage.save import Destination, SaveOptions

if TYPE_CHECKING:
    import pandas
    import pyarrow


class Exporting:
    _source: Source
    _limits = Limits()

    def _require_room(self, size: int) -> None:
        reading.require_room(self._source, self._limits, size)

    @checked
    def save(
        self,
        target: Target,
        *,
        progress: Progress | None = None,
        **saving: Unpack[SaveOptions],
    ) -> None:
        """Write the set, all or nothing, to a path, a URL or a binary file object.

        Args:
            format: `"mds"` or `"zarr"`. By default Zarr for a name that ends in `.zarr`.
            compression: `None`, `"zstd"` or `"lz4"`.
            block_bytes: The size that the blocks of an `.mds` file aim for; by default 64 KiB.
            sync: `False` skips `fsync`. The save stays atomic, but may not outlive a power cut.
            storage_options: Passed to fsspec for a URL.
            progress: Called as `progress(done, total)`.
        """
        Destination(target, saving, progress).save(self._source)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The rows for pyarrow, polars or DuckDB, read afresh at each call and only as needed."""
        return reading.arrow_stream(self._source, requested_schema)

    @checked
    def to_arrow(self, *, progress: Progress | None = None) -> pyarrow.Table:
        """All rows as a pyarrow `Table`, from which `from_table` makes the set again."""
        return reading.to_arrow(self._source, self._limits, progress)

    @checked
    def to_pandas(self, *, progress: Progress | None = None) -> pandas.DataFrame:
        """All rows as a `DataFrame` with nullable dtypes."""
        return reading.to_pandas(self._source, self._limits, progress)
