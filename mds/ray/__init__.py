"""Sets as a source and a sink of Ray Data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

from mds.base.arguments import Names, Positive, checked, listed
from mds.base.errors import ArgumentError
from mds.core.field import TimeAxis
from mds.core.merge.attrs import DropAttrs
from mds.core.schema import Schema
from mds.dataset import api
from mds.dataset.api import Sources
from mds.dataset.sets import DataSet, LazyDataSet, source_of
from mds.distributed.sizing import measure
from mds.distributed.workers import connected_ray, to_runner
from mds.storage.io.targets import PathLike, StorageOptions, to_location
from mds.storage.layout.codecs import FileOptions
from mds.storage.layout.limits import Limits
from mds.storage.read.context import ReadContext
from mds.storage.shards.committing import ShardFolder
from mds.storage.shards.job import JobInputs

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["read", "write"]

# Ray's batches cannot carry a schema, so it is kept in the context, which derived datasets inherit.
_SCHEMA_SETTING, _INPUTS_SETTING = "mds.schema", "mds.inputs"
# The least size of a read task, if an input is that large.
_RANGE_BYTES, _RANGE_ROWS = 32 << 20, 1 << 20


@checked
def read(
    sources: Sources,
    *,
    fields: Names | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
    drop_attrs: DropAttrs = False,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
) -> Dataset:
    """Whatever `mds.open` takes, with its options, as a Ray `Dataset` that keeps its order.

    It has a column for each field, and `<field>.mask` for each mask. `mds.metadata` holds each
    example's metadata as MessagePack, and `mds.schema` says which schema a row was read with.
    """
    ray = connected_ray()
    from mds.ray.connectors import MdsDatasource

    data = api.open(
        sources,
        fields=fields,
        time_axis=time_axis,
        promote=promote,
        drop_attrs=drop_attrs,
        storage_options=storage_options,
        limits=limits,
    )
    source = source_of(data)
    ranges = measure(source, _RANGE_BYTES, to_runner("ray", 0), _RANGE_ROWS)
    dataset = ray.data.read_datasource(MdsDatasource(source, ranges))
    dataset.context.execution_options.preserve_order = True
    dataset.context.set_config(_SCHEMA_SETTING, source.schema)
    dataset.context.set_config(_INPUTS_SETTING, JobInputs.of(source))
    return dataset


@checked
def write(
    dataset: Any,
    folder: PathLike,
    *,
    like: DataSet | None = None,
    labels: Names = (),
    shard_rows: Positive | None = None,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
    **saving: Unpack[FileOptions],
) -> LazyDataSet:
    """Write a Ray `Dataset` as a shard set, all or nothing, and return it opened.

    Args:
        like: A set whose fields say what the columns of the same names are: their roles, ragged
            depths, classes, time axes and pad values. Its attrs are kept too. By default it is
            the set that `read` made this dataset from.
        labels: Further columns that are labels. Other new columns are features.
        shard_rows: Gather Ray's blocks into shards of at least this many rows.
        compression, block_bytes, sync, storage_options: As in `save`.
    """
    ray = connected_ray()
    from mds.ray.batches import Template, schema_mark
    from mds.ray.connectors import MdsDatasink

    if not isinstance(dataset, ray.data.Dataset):
        raise ArgumentError(
            f"dataset must be a Ray Dataset, found a {type(dataset).__name__}",
            "for a set, use mds.reshard",
        )
    names = frozenset(listed(labels))
    if like is None:
        schema = dataset.context.get_config(_SCHEMA_SETTING, Schema())
        template = Template(schema, names, schema_mark(schema))
    else:
        template = Template(source_of(like).schema, names, None)
    target = ShardFolder(to_location(folder, storage_options), saving, ReadContext(limits))
    with target.new_job(dataset.context.get_config(_INPUTS_SETTING, JobInputs([], ()))) as job:
        dataset.write_datasink(MdsDatasink(job, template, shard_rows))
    return api.open(folder, storage_options=storage_options, limits=limits)
