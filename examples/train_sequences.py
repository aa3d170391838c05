"""Train a masked Keras sequence model with two inputs from a merged file.

    KERAS_BACKEND=torch python examples/train_sequences.py FOLDER

FOLDER holds MNIST's two `t10k` files. Each digit is read from left to right, as a sequence of its
inked columns, so a 1 is shorter than a 0. The second input is the ink in each row. The model names
the digit at every step, and the masks keep padding out of its state, its loss and its score.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import mds


def write_shards(mnist: str, folder: Path) -> None:
    """Stands in for four preprocessing workers, each of which pads to its own longest sequence."""
    for rank, part in enumerate(mds.read_mnist(mnist, "test").split([0.25] * 4, shuffle=False)):
        images = part.features["image"].astype(np.float32) / 255
        columns = mds.Ragged.from_rows([image.T[image.any(axis=0)] for image in images])
        digits = np.repeat(part.labels["label"].astype(np.int32), columns.lengths)
        shard = mds.MultiDataSet(
            features={"columns": columns, "profile": images.sum(axis=2) / 10},
            labels={"digit": mds.Ragged(digits, columns.offsets)},
        )
        shard.padded().save(folder / f"{rank}.mds")


def build_model() -> keras.Model:
    inputs = {
        "columns": keras.Input((None, 28), name="columns"),
        "columns_mask": keras.Input((None,), dtype="bool", name="columns_mask"),
        "profile": keras.Input((28,), name="profile"),
    }
    start = keras.layers.Dense(64, activation="tanh")(inputs["profile"])
    states = keras.layers.SimpleRNN(64, return_sequences=True)(
        inputs["columns"], initial_state=start, mask=inputs["columns_mask"]
    )
    model = keras.Model(inputs, {"digit": keras.layers.Dense(10, name="digit")(states)})
    model.compile(
        optimizer=keras.optimizers.Adam(5e-3),
        loss={"digit": keras.losses.SparseCategoricalCrossentropy(from_logits=True)},
        weighted_metrics={"digit": ["accuracy"]},
    )
    return model


def main(mnist: str) -> None:
    keras.utils.set_random_seed(0)
    model, inputs = build_model(), ["columns", "columns_mask", "profile"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_shards(mnist, folder)
        with mds.merge(folder, out=folder / "merged/all.mds") as data:
            seen, held_out = data.split([0.8, 0.2], seed=0)
            batches = mds.keras.dataset(seen, 128, inputs=inputs, shuffle=True, seed=0)
            model.fit(batches, epochs=4, shuffle=False, verbose=2)
            batches = mds.keras.dataset(held_out, 512, inputs=inputs)
            scores = model.evaluate(batches, return_dict=True, verbose=0)
    print(f"held-out accuracy: {scores['accuracy']:.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
