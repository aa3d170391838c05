"""From a CSV file of sensor readings to a model that forecasts them.

    python examples/forecast.py CSV

CSV has a column `timestamp`, and channels whose names start with ankle, leg or trunk, as the
Daphnet Freezing of Gait recordings do (Roggen, Plotnik and Hausdorff, doi:10.24432/C56K78).
"""

import sys

import numpy as np
import torch

import mds

PAST, FUTURE, EPOCHS = 64, 8, 5


def series_in(csv):
    """The readings, cut wherever the sensors paused; and the names of the channels."""
    table = mds.read_table(csv)
    channels = [name for name in table.features if name.startswith(("ankle", "leg", "trunk"))]
    return mds.open(table, fields=["timestamp", *channels]).series(
        time="timestamp", max_gap=np.timedelta64(50, "ms")
    ), channels


def examples(series, channels):
    """For training and for testing: `x` of [N, PAST, C], and the label `y` that follows it."""
    train, test = series.split_steps([0.8, 0.2], gap=PAST)
    scaled = mds.Normalizer.fit(train, channels)
    for part in (train, test):
        windows = scaled(part).windows(list(part.features), PAST, stride=1, horizon=FUTURE)
        yield windows.stack(channels, "x").stack([f"{name}.next" for name in channels], "y")


def squared_errors(forecast, batch):
    errors, valid = (forecast - batch.labels["y"]) ** 2, batch.labels_masks["y"]
    return errors.flatten() if valid is None else errors[valid]


def main(csv):
    series, channels = series_in(csv)
    train, test = examples(series, channels)
    torch.manual_seed(0)
    linear = torch.nn.Linear(PAST, FUTURE, dtype=torch.float64)
    optimizer = torch.optim.Adam(linear.parameters(), lr=3e-3)

    def forecast(batch):
        return linear(batch.features["x"].mT).mT

    loader = mds.torch.loader(mds.Feed(train, 64))
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            squared_errors(forecast(batch), batch).mean().backward()
            optimizer.step()

    batches = list(mds.torch.loader(test, 512, last="keep"))
    for name, guess in [
        ("the last value", lambda b: b.features["x"][:, -1:]),
        ("the model", forecast),
    ]:
        errors = torch.cat([squared_errors(guess(batch), batch) for batch in batches])
        print(f"squared error of {name}: {errors.mean():.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
