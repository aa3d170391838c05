"""Feeding PyTorch: resumable loaders, and a dataset for the stock `DataLoader`."""

from mds.base.errors import import_extra as _import_extra

_import_extra("torch", "torch")  # First, so that a missing torch says how to install it.

from mds.torch.batches import Batch, RaggedTensor
from mds.torch.batches import _Tensors as _Tensors  # Release 1.0's pickles of batches name it.
from mds.torch.data_loader import Loader, loader
from mds.torch.examples import Dataset

__all__ = ["Batch", "Dataset", "Loader", "RaggedTensor", "loader"]
