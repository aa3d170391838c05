"""A table of readings made into series, beside pandas."""

import numpy as np
import pandas as pd

import mds
from benchmarks.measure import compare

ROWS, SENSORS, CHANNELS = 10_000_000, 1000, ["a", "b", "c"]


def series(folder, size):
    random = np.random.default_rng(0)
    log = {
        "sensor": np.arange(ROWS) % SENSORS,
        "time": (np.arange(ROWS) // SENSORS).astype("M8[s]"),
    }
    log |= {name: random.random(ROWS, np.float32) for name in CHANNELS}
    for name, order in [("in order of time", slice(None)), ("shuffled", random.permutation(ROWS))]:
        table = {column: values[order] for column, values in log.items()}
        ours, frame = mds.MultiDataSet(table), pd.DataFrame(table)

        def with_pandas(frame=frame):
            in_order = frame.sort_values(["sensor", "time"])
            return in_order, in_order.groupby("sensor").size()

        assert (
            ours.series("sensor", time="time").features["a"].values.tolist()
            == with_pandas()[0]["a"].tolist()
        )
        yield compare(
            f"series of ten million rows, {name}",
            "pandas",
            lambda ours=ours: ours.series("sensor", time="time"),
            with_pandas,
            rounds=3,
        )
