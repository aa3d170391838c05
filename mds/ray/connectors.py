"""The classes that Ray Data calls. Importing this module imports Ray."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
from ray.data import Datasink, Datasource, ReadTask
from ray.data.block import BlockAccessor, BlockMetadata

from mds.core.merge.itemless import resolve_leniently
from mds.core.schema import Schema
from mds.distributed.sizing import SizedRange, combined
from mds.ray.batches import Template, column_names, from_batch, to_block
from mds.sources.base import Source
from mds.sources.memory import read
from mds.sources.merging import item_count, merged
from mds.sources.selection import excerpt
from mds.sources.streaming import portions
from mds.storage.shards.job import ShardJob
from mds.storage.shards.manifest import Shard

_BLOCK_BYTES = 64 << 20


class MdsDatasource(Datasource):  # type: ignore[misc]
    def __init__(self, source: Source, ranges: list[SizedRange]) -> None:
        super().__init__()
        column_names(source.schema)  # Refuse a clash before any task starts.
        self._source, self._ranges = source, ranges or [SizedRange(range(0), 0)]

    def estimate_inmemory_data_size(self) -> int:
        return sum(each.size for each in self._ranges)

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        budget = self.estimate_inmemory_data_size() // parallelism
        return [
            ReadTask(
                partial(_read_blocks, excerpt(self._source, rows)),
                BlockMetadata(
                    num_rows=len(rows), size_bytes=size, input_files=None, exec_stats=None
                ),
            )
            for rows, size in combined(self._ranges, budget, self._source.length)
        ]


def _read_blocks(source: Source) -> Iterator[Any]:
    for rows in portions(source, source.schema.columns, budget=_BLOCK_BYTES):
        yield to_block(read(source, rows))


class _Written(NamedTuple):
    shard: Shard
    schema: Schema
    fields_with_items: set[str]


class MdsDatasink(Datasink):  # type: ignore[misc]
    """Each write task makes one shard, named by the task, so that a retry replaces it."""

    def __init__(self, job: ShardJob, template: Template, shard_rows: int | None) -> None:
        self._job, self._template, self._shard_rows = job, template, shard_rows

    @property
    def min_rows_per_write(self) -> int | None:
        return self._shard_rows

    def write(self, blocks: Iterable[Any], ctx: Any) -> _Written | None:
        accessors = map(BlockAccessor.for_block, blocks)
        parts = [from_batch(a.to_numpy(), self._template) for a in accessors if a.num_rows()]
        if not parts:
            return None
        rows = merged(parts)
        filled = {field.name for field in rows.schema.ragged_fields if item_count(rows, field.name)}
        return _Written(
            self._job.write_shard(ctx.task_idx, rows.schema, [rows]), rows.schema, filled
        )

    def on_write_complete(self, write_result: Any) -> None:
        empty = self._template.schema
        written = [*filter(None, write_result.write_returns)]
        written = written or [_Written(self._job.write_shard(0, empty, []), empty, set())]
        numbers: dict[Schema, int] = {}
        shards = [
            msgspec.structs.replace(shard, schema=numbers.setdefault(schema, len(numbers)))
            for shard, schema, _ in sorted(written, key=lambda each: each.shard.number)
        ]
        # Each task infers its own schema. Check that they merge before an older set is replaced.
        resolve_leniently(
            {each.schema: f"shard {each.shard.number}" for each in written},
            lambda schema, name: any(
                e.schema == schema for e in written if name in e.fields_with_items
            ),
        )
        self._job.commit(list(numbers), shards)
