"""From a folder of pictures to a classifier, in a run that goes on after a kill.

    python examples/vision.py PICTURES WORK

PICTURES has a folder for each class, or is a zip or a tar of such folders. It needs torchvision.
WORK gets the set and a checkpoint. Run the same command again to resume.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torchvision.transforms import v2

import mds

SIDE, EPOCHS = 32, 3
JITTER = v2.RandomResizedCrop(SIDE, scale=(0.8, 1))


def augment(batch, rng):
    """The feed seeds `rng` for each batch, so a resumed run gets the same crops."""
    pictures = torch.from_numpy(batch.features["image"]).permute(0, 3, 1, 2)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(rng.integers(2**63))
        pictures = torch.stack([JITTER(each) for each in pictures])
    return batch.replace(features={"image": pictures.permute(0, 2, 3, 1).numpy()})


def scores(model, batch):
    return model(batch.features["image"].permute(0, 3, 1, 2) / 255)


def fit(model, data, path):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = mds.torch.loader(mds.Feed(data, 32, transform=augment), num_workers=1)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    for name, state in torch.load(path).items() if path.exists() else ():
        parts[name].load_state_dict(state)
    for epoch in range(loader.epochs_completed, EPOCHS):
        for batch in loader:
            loss = nn.functional.cross_entropy(scores(model, batch), batch.labels["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.new")
            Path(f"{path}.new").replace(path)  # So that a kill leaves a whole checkpoint.
            print(f"epoch {epoch}: loss {loss.item():.4f}", flush=True)


def main(pictures, work):
    if not (work / "pictures.mds").exists():  # A set appears whole or not at all.
        mds.read_folder(pictures, labels="folder", out=work / "pictures.mds")
    data = mds.open(work / "pictures.mds").decode_images("image", size=(SIDE, SIDE))
    train, test = data.split([0.8, 0.2], stratify="label")

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 5, stride=2, padding=2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5, stride=2, padding=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (SIDE // 4) ** 2, len(data.schema["label"].classes))),
    )
    fit(model, train, work / "checkpoint.pt")

    with torch.no_grad():
        batches = mds.torch.loader(test, 256)
        right = sum((scores(model, b).argmax(1) == b.labels["label"]).sum() for b in batches)
    print(f"held-out accuracy: {right / len(test):.4f}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
