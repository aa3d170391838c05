import os

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras
import numpy as np
import pytest

import mds
from tests.support import speech


def test_fit_learns_from_named_inputs_and_ignores_masked_labels(path):
    random = np.random.RandomState(0)
    a, b = random.randn(2, 256, 1).astype(np.float32)
    valid = random.rand(256) < 0.5
    labels = {
        "sum": mds.Field(np.where(valid[:, None], a + 2 * b, np.nan), mask=valid),
        "gap": a - b,
    }
    mds.MultiDataSet({"b": b, "a": a}, labels).save(path)
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    joined = keras.layers.Concatenate()([inputs["a"], inputs["b"]])
    model = keras.Model(inputs, {name: keras.layers.Dense(1, name=name)(joined) for name in labels})
    model.compile(keras.optimizers.SGD(0.2), dict.fromkeys(labels, "mse"))
    batches = mds.keras.dataset(mds.open(path), 32, shuffle=True, seed=0, workers=2)
    assert isinstance(batches, keras.utils.PyDataset)
    model.fit(batches, epochs=5, verbose=0)
    found = model.predict(mds.keras.dataset(mds.open(path), 100, outputs=[]), verbose=0)
    assert found["sum"] == pytest.approx(a + 2 * b, abs=0.02)
    assert found["gap"] == pytest.approx(a - b, abs=0.02)


def test_fit_sees_every_row_in_a_new_order_each_epoch():
    data, seen = mds.MultiDataSet({"x": np.arange(10.0)}, {"y": np.zeros(10)}), []

    class Recorder(keras.Model):
        def call(self, inputs):
            return {"y": inputs["x"]}

        def train_step(self, batch):
            seen.append(batch[0]["x"].tolist())
            return {}

    model = Recorder()
    model.compile(loss={"y": "mse"})
    options = {"shuffle": True, "seed": 4}
    model.fit(mds.keras.dataset(data, 5, **options), epochs=3, shuffle=False, verbose=0)
    epochs = np.reshape(seen, (3, 10)).tolist()
    assert all(set(epoch) == set(range(10)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


# As many examples as steps, where weights on the wrong axis would go unnoticed.
TARGETS = np.arange(18, dtype=np.float32).reshape(3, 3, 2)
STEPS = np.array([[1, 0.5, 0], [1, 0, 0], [1, 1, 2]])
ROWS = np.array([1, 0, 3])


@pytest.mark.parametrize(
    ("label", "targets", "weights"),
    [
        (mds.Field(TARGETS, mask=STEPS, time_axis=1), TARGETS, STEPS),
        (mds.Field(TARGETS.swapaxes(1, 2), mask=STEPS, time_axis=2), TARGETS, STEPS),
        (mds.Field(TARGETS, mask=ROWS), TARGETS, ROWS[:, None]),
        (mds.Field(TARGETS[..., 0], mask=STEPS, time_axis=1), TARGETS[..., :1], STEPS),
        (mds.Field(TARGETS[..., 0], mask=ROWS, time_axis=1), TARGETS[..., :1], ROWS[:, None]),
        (mds.Ragged.from_rows([TARGETS[0, :2], TARGETS[1, :1], TARGETS[2]]), TARGETS, STEPS > 0),
    ],
)
def test_the_loss_is_weighted_by_the_mask(label, targets, weights):
    data = mds.MultiDataSet({"x": np.zeros_like(targets)}, {"y": label})
    inputs = keras.Input(targets.shape[1:], name="x")
    model = keras.Model({"x": inputs}, {"y": keras.layers.Identity(name="y")(inputs)})
    model.compile(loss={"y": "mae"})
    expected = (targets.mean(axis=2) * weights).mean()
    assert model.evaluate(mds.keras.dataset(data, 3), verbose=0) == pytest.approx(expected)


def test_inputs_masks_and_padded_codes():
    tags = mds.Field(mds.Ragged.from_rows([[1, 1], [1]]), classes=["no", "yes"])
    nct = mds.Field(TARGETS[:2], mask=[[1, 1], [1, 0]], time_axis=2)
    data = mds.MultiDataSet({"x": nct}, {"tags": tags, "plain": [3, 4]})
    ((inputs, targets, weights),) = mds.keras.dataset(data, 2, inputs=["x", "x_mask"])
    assert np.array_equal(inputs["x"], TARGETS[:2].swapaxes(1, 2))
    assert inputs["x_mask"].tolist() == [[1, 1], [1, 0]]
    assert targets["tags"].tolist() == weights["tags"].tolist() == [[1, 1], [1, 0]]
    assert weights["plain"].tolist() == [1, 1]
    assert len(mds.keras.dataset(data, 2, outputs="plain")[0]) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["id_mask"]}, "no input 'id_mask'.*audio_mask"),
        ({"outputs": "none"}, "no field 'none'"),
        ({"outputs": "tasks"}, "varies along the last axis"),
        ({"epochs": 3}, "no option 'epochs'"),
    ],
)
def test_bad_options(options, message):
    tasks = mds.Field(np.ones((12, 2)), mask=np.ones((12, 2)))
    with pytest.raises(mds.SchemaError, match=message):
        mds.keras.dataset(
            speech().replace(labels={"tasks": tasks}), 4, **{"outputs": "id"} | options
        )


def test_ranks_with_unequal_numbers_of_batches_are_refused():
    data = mds.MultiDataSet({"x": np.ones(5)}, {"y": np.ones(5)})
    assert len(mds.keras.dataset(data, 2, last="keep")) == 3
    with pytest.raises(RuntimeError, match='use last="fill"'):
        len(mds.keras.dataset(data, 1, last="keep", rank=0, world_size=2))
