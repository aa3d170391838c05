"""As sets.py, where torch is installed."""

from typing import assert_type

from torch import Tensor
from torch.utils.data import DataLoader

import mds


def loaders(data: mds.LazyDataSet) -> None:
    loader = mds.torch.loader(mds.Feed(data, 2), num_workers=2)
    either: list[mds.torch.Loader] = [loader, mds.torch.loader(data, 2)]
    assert_type(next(iter(either[0])), mds.torch.Batch)
    stock: DataLoader[mds.torch.Batch] = loader
    assert_type(stock.num_workers, int)
    assert_type(loader.epochs_completed, int)
    for batch in loader:
        assert_type(batch.to("cpu").features["x"], Tensor)
        assert_type(batch.labels_masks[0], Tensor | None)
        assert_type(batch.to_dict(), dict[str, Tensor])
    loader.statedict()  # type: ignore[attr-defined]

    assert_type(next(iter(mds.torch.loader(data, 2, shuffle=True))), mds.torch.Batch)
    for ragged in mds.torch.loader(data, 2, pad=False):
        assert_type(ragged.features["x"], Tensor | mds.torch.RaggedTensor)
    for ragged in mds.torch.loader(mds.Feed(data, 2, pad=False)):
        assert_type(ragged.features["x"], Tensor | mds.torch.RaggedTensor)

    flat = mds.Feed(data, 2, transform=lambda batch, rng: batch.to_dict())
    assert_type(next(iter(mds.torch.loader(flat))), dict[str, Tensor])
    assert_type(next(iter(mds.torch.loader(mds.Feed(data, 2), collate_fn=len))), int)
