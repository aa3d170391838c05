"""From a folder of recordings to a speech model, in a run that goes on after a kill.

    python examples/speech.py RECORDINGS WORK

RECORDINGS has a folder for each of five or more speakers, with audio files of any kind.
The model learns to predict the spectrum 50 ms ahead, and is scored on speakers it has not heard.
WORK gets the sets and a checkpoint. Run the same command again to resume.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import mds

RATE, BANDS, AHEAD, EPOCHS = 8000, 32, 5, 2


def is_usable(batch):
    seconds = batch.features["audio"].lengths / RATE
    return (seconds > 0.3) & (seconds < 15) & (batch.stats("audio", axis=1).std > 0.003)


def log_spectrum(audio):
    """`[T, BANDS]`: 25 ms of sound every 10 ms."""
    frames = np.lib.stride_tricks.sliding_window_view(audio, RATE // 40)[:: RATE // 100]
    power = np.abs(np.fft.rfft(frames * np.hanning(frames.shape[1]), 64 * BANDS)[:, 1:]) ** 2
    return np.log(1e-9 + power.reshape(len(frames), BANDS, -1).mean(axis=2), dtype=np.float32)


def compute_frames(batch):
    return {"frames": mds.Ragged.from_rows(map(log_spectrum, batch.features["audio"]))}


def prepare(recordings, work):
    files = mds.read_folder(recordings, labels="folder", out=work / "audio.mds")
    clean = files.unique("audio").decode_audio("audio", rate=RATE).filter(is_usable)
    print(f"kept {len(clean):,} of {len(files):,} utterances")
    frames = clean.map(compute_frames, batch_size=100, workers=2, out=work / "frames.mds")
    ready = mds.open(clean, fields=["path", "label"]).rename({"label": "speaker"}).join(frames)
    ready.save(work / "ready.mds")


def errors(model, batch):
    """The squared error of each guess, without those at padding."""
    frames, valid = batch.features["frames"], batch.features_masks["frames"]
    guesses = model(frames.mT)[..., : frames.shape[1] - AHEAD].mT
    return (guesses - frames[:, AHEAD:]).square().mean(dim=2)[valid[:, AHEAD:]]


def fit(model, data, path):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = mds.torch.loader(mds.Feed(data, max_tokens={"frames": 8000}), num_workers=1)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    for name, state in torch.load(path).items() if path.exists() else ():
        parts[name].load_state_dict(state)
    for epoch in range(loader.epochs_completed, EPOCHS):
        for batch in loader:
            loss = errors(model, batch).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.new")
            Path(f"{path}.new").replace(path)  # So that a kill leaves a whole checkpoint.
            print(f"epoch {epoch}: loss {loss.item():.4f}", flush=True)


def main(recordings, work):
    if not (work / "ready.mds").exists():  # A set appears whole or not at all.
        prepare(recordings, work)
    train, test = mds.open(work / "ready.mds").split([0.8, 0.2], group="speaker", seed=0)
    normalize = mds.Normalizer.fit(train, "frames")

    torch.manual_seed(0)
    # Each output sees its own frame and the 8 before it, once `errors` has cut off the end.
    model = nn.Sequential(nn.Conv1d(BANDS, 128, 9, padding=8), nn.ReLU(), nn.Conv1d(128, BANDS, 1))
    fit(model, normalize(train), work / "checkpoint.pt")

    with torch.no_grad():
        feed = mds.Feed(normalize(test), max_tokens={"frames": 8000}, shuffle=False)
        error = torch.cat([errors(model, batch) for batch in mds.torch.loader(feed)]).mean()
    print(f"held-out error, on {', '.join(np.unique(test.column('speaker')))}: {error:.4f}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
