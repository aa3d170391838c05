# The public names. Type checkers read this file, and `__init__.py` imports each at its first use.

from . import keras as keras
from . import ray as ray
from . import torch as torch
from .base.errors import CorruptFileError as CorruptFileError
from .base.errors import FormatError as FormatError
from .base.errors import LimitError as LimitError
from .base.errors import MdsError as MdsError
from .base.errors import MdsWarning as MdsWarning
from .base.errors import SchemaError as SchemaError
from .base.errors import SourceChangedError as SourceChangedError
from .base.errors import UnsupportedVersionError as UnsupportedVersionError
from .core.field import Field as Field
from .core.ragged import Ragged as Ragged
from .dataset.api import diff as diff
from .dataset.api import load as load
from .dataset.api import merge as merge
from .dataset.api import open as open
from .dataset.api import recover as recover
from .dataset.api import verify as verify
from .dataset.feed import Feed as Feed
from .dataset.normalizer import Normalizer as Normalizer
from .dataset.packing import pack as pack
from .dataset.resharding import reshard as reshard
from .dataset.sets import LazyDataSet as LazyDataSet
from .dataset.sets import MultiDataSet as MultiDataSet
from .dataset.unpickling import _restore as _restore
from .dataset.writer import Writer as Writer
from .exporters.nd4j import write_nd4j as write_nd4j
from .exporters.parquet import write_parquet as write_parquet
from .importers.arrays import read_arrays as read_arrays
from .importers.idx import read_idx as read_idx
from .importers.idx import read_mnist as read_mnist
from .importers.kaldi import read_kaldi as read_kaldi
from .importers.media import read_folder as read_folder
from .importers.media import read_webdataset as read_webdataset
from .importers.nd4j.reading import read_nd4j as read_nd4j
from .importers.sequences import read_sequences as read_sequences
from .importers.tables import from_table as from_table
from .importers.tables import read_table as read_table
from .importers.tokens import read_tokens as read_tokens
from .importers.vectors import read_vectors as read_vectors
from .storage.layout.limits import Limits as Limits

__version__: str
