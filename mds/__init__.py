"""A container for training data: features, labels and masks in checksummed, crash-safe files."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from mds import old_names as _old_names
from mds.base.errors import (
    CorruptFileError,
    FormatError,
    LimitError,
    MdsError,
    MdsWarning,
    SchemaError,
    SourceChangedError,
    UnsupportedVersionError,
)
from mds.base.pickling import _restore as _restore
from mds.core.field import Field
from mds.core.ragged import Ragged

__version__ = "1.1.0"

_old_names.install()

__all__ = [
    "CorruptFileError",
    "Feed",
    "Field",
    "FormatError",
    "LazyDataSet",
    "LimitError",
    "Limits",
    "MdsError",
    "MdsWarning",
    "MultiDataSet",
    "Normalizer",
    "Ragged",
    "SchemaError",
    "SourceChangedError",
    "UnsupportedVersionError",
    "Writer",
    "diff",
    "from_table",
    "load",
    "merge",
    "open",
    "pack",
    "read_arrays",
    "read_idx",
    "read_kaldi",
    "read_mnist",
    "read_nd4j",
    "read_sequences",
    "read_table",
    "read_vectors",
    "recover",
    "reshard",
    "verify",
    "write_nd4j",
    "write_parquet",
]

# Imported at first use, to keep `import mds` quick.
_ON_DEMAND = {
    "Feed": "mds.dataset.feed",
    "LazyDataSet": "mds.dataset.sets",
    "Limits": "mds.storage.layout.limits",
    "MultiDataSet": "mds.dataset.sets",
    "Normalizer": "mds.dataset.normalizer",
    "Writer": "mds.dataset.writer",
    "diff": "mds.dataset.api",
    "from_table": "mds.importers.tables",
    "load": "mds.dataset.api",
    "merge": "mds.dataset.api",
    "open": "mds.dataset.api",
    "pack": "mds.dataset.packing",
    "read_arrays": "mds.importers.arrays",
    "read_idx": "mds.importers.idx",
    "read_kaldi": "mds.importers.kaldi",
    "read_mnist": "mds.importers.idx",
    "read_nd4j": "mds.importers.nd4j.reading",
    "read_sequences": "mds.importers.sequences",
    "read_table": "mds.importers.tables",
    "read_vectors": "mds.importers.vectors",
    "recover": "mds.dataset.api",
    "reshard": "mds.dataset.resharding",
    "verify": "mds.dataset.api",
    "write_nd4j": "mds.exporters.nd4j",
    "write_parquet": "mds.exporters.parquet",
}

if _TYPE_CHECKING:
    from mds import keras as keras
    from mds import ray as ray
    from mds import torch as torch
    from mds.dataset.api import diff, load, merge, open, recover, verify
    from mds.dataset.feed import Feed
    from mds.dataset.normalizer import Normalizer
    from mds.dataset.packing import pack
    from mds.dataset.resharding import reshard
    from mds.dataset.sets import LazyDataSet, MultiDataSet
    from mds.dataset.writer import Writer
    from mds.exporters.nd4j import write_nd4j
    from mds.exporters.parquet import write_parquet
    from mds.importers.arrays import read_arrays
    from mds.importers.idx import read_idx, read_mnist
    from mds.importers.kaldi import read_kaldi
    from mds.importers.nd4j.reading import read_nd4j
    from mds.importers.sequences import read_sequences
    from mds.importers.tables import from_table, read_table
    from mds.importers.vectors import read_vectors
    from mds.storage.layout.limits import Limits
else:

    def __getattr__(name: str) -> object:
        if name in _ON_DEMAND:
            found = globals()[name] = getattr(_importlib.import_module(_ON_DEMAND[name]), name)
            return found
        if name in ("keras", "ray", "torch"):
            return _importlib.import_module(f"mds.{name}")
        raise AttributeError(f"module 'mds' has no attribute {name!r}")


def __dir__() -> list[str]:
    # Without the frameworks: `help` fetches every name here, and theirs may not be installed.
    return [*__all__, "__version__"]
