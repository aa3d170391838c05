"""Writing a set as one Parquet file."""

import io
from typing import Any

from mds.base.arguments import checked
from mds.base.errors import SchemaError
from mds.base.progress import Meter, Progress
from mds.dataset.sets import DataSet, source_of
from mds.storage.io.sinks import Sink
from mds.storage.io.targets import StorageOptions, Target, require_file_name, to_location
from mds.storage.layout.codecs import Compression
from mds.storage.save import check_replaceable


@checked
def write_parquet(
    ds: DataSet,
    target: Target,
    *,
    compression: Compression = None,
    sync: bool = True,
    storage_options: StorageOptions = None,
    progress: Progress | None = None,
) -> None:
    """Stream a set to a Parquet file, all or nothing. `read_table` makes the set again.

    The options are those of `save`. `progress` counts rows.
    """
    from mds.arrow.export import Export, pa  # isort: skip (it says how to install pyarrow)
    from pyarrow.parquet import ParquetWriter

    location, source = to_location(target, storage_options), source_of(ds)
    require_file_name(target)
    location.require_writable()
    check_replaceable(source, location)
    for key in source.schema.columns:
        if 0 in (column := source.schema.column(key)).shape:
            raise SchemaError(
                f"Parquet cannot hold {key}, {column}", "leave out what has no values"
            )
    export = Export(source)
    with Meter(progress, source.length, throttled=True) as meter, location.replacing(sync) as sink:
        file = _SinkFile(sink)
        try:
            writer = ParquetWriter(
                file, export.schema, compression=compression or "none", write_page_checksum=True
            )
            for batch in export.batches(meter):
                writer.write_batch(batch)
            writer.close()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise SchemaError(
                f"Parquet cannot hold this set ({error})", "save it as .mds"
            ) from None
        finally:
            file.sink = None


class _SinkFile(io.RawIOBase):
    """A sink as a file for pyarrow.

    After an error, pyarrow still writes a footer when its writer is garbage collected. `sink` is
    None by then, so that write is dropped.
    """

    def __init__(self, sink: Sink) -> None:
        self.sink: Sink | None = sink

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self.sink:
            self.sink.write(memoryview(data))
        return len(data)
