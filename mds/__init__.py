"""A container for training data: features, labels and masks in checksummed, crash-safe files."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from mds.core.errors import (
    CorruptFileError,
    FormatError,
    LimitError,
    MdsError,
    SchemaError,
    SourceChangedError,
    UnsupportedVersionError,
)
from mds.core.field import Field
from mds.core.ragged import Ragged
from mds.dataset.functions import diff, load, merge, open, recover, verify
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.dataset.writer import Writer
from mds.storage.limits import Limits

__version__ = "1.0.0"

__all__ = [
    "CorruptFileError",
    "Field",
    "FormatError",
    "LazyDataSet",
    "LimitError",
    "Limits",
    "MdsError",
    "MultiDataSet",
    "Ragged",
    "SchemaError",
    "SourceChangedError",
    "UnsupportedVersionError",
    "Writer",
    "diff",
    "load",
    "merge",
    "open",
    "recover",
    "verify",
]

# Imported at first use, to keep `import mds` quick.
_ON_DEMAND = {
    "pack": "mds.dataset.packing",
    "read_arrays": "mds.interop.arrays",
    "read_idx": "mds.interop.idx",
    "read_kaldi": "mds.interop.kaldi",
    "read_mnist": "mds.interop.idx",
    "read_nd4j": "mds.interop.nd4j",
    "read_sequences": "mds.interop.sequences",
    "read_vectors": "mds.interop.vectors",
    "reshard": "mds.dataset.resharding",
    "write_nd4j": "mds.interop.nd4j",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _ON_DEMAND:
            return getattr(_importlib.import_module(_ON_DEMAND[name]), name)
        if name in ("keras", "ray", "torch"):
            return _importlib.import_module(f"mds.{name}")
        raise AttributeError(f"module 'mds' has no attribute {name!r}")
