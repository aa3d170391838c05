"""Train a PyTorch classifier from a merged file.

    python examples/train_mnist.py FOLDER

FOLDER holds MNIST's two `t10k` files. The model trains on four fifths of them and is scored on the
rest.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import mds


def write_shards(mnist: str, folder: Path) -> None:
    """Stands in for four preprocessing workers."""
    for rank, shard in enumerate(mds.read_mnist(mnist, "test").split([0.25] * 4, shuffle=False)):
        shard.save(folder / f"{rank}.mds", compression="zstd")


def train(data: mds.LazyDataSet) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = mds.torch.loader(data, 128, shuffle=True, seed=0, num_workers=1)
    for _ in range(5):
        for batch in loader:
            scores = model(batch.features["image"] / 255)
            loss = nn.functional.cross_entropy(scores, batch.labels["label"].long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {loader.epochs_completed}: loss {loss.item():.3f}")
    return model


@torch.no_grad()
def accuracy(model: nn.Module, data: mds.LazyDataSet) -> float:
    right = 0
    for batch in mds.torch.loader(data, 512):
        guesses = model(batch.features["image"] / 255).argmax(dim=1)
        right += int((guesses == batch.labels["label"]).sum())
    return right / len(data)


def main(mnist: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_shards(mnist, folder)
        with mds.merge(folder, out=folder / "merged/all.mds") as data:
            seen, held_out = data.split([0.8, 0.2], stratify="label", seed=0)
            print(f"held-out accuracy: {accuracy(train(seen), held_out):.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
