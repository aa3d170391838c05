"""Run once for each back end of Keras, as KERAS_BACKEND names it."""

import keras
import numpy as np
import pytest

import mds

DATA = mds.MultiDataSet({"x": np.arange(12, dtype=np.float32)[:, None]}, {"y": np.zeros((12, 1))})
OPTIONS = {"shuffle": True, "seed": 0}
MEANS = [batch.features["x"].mean() for batch in DATA.batches(3, epochs=2, **OPTIONS)]


@pytest.mark.parametrize("is_built", [False, True])
def test_fit_begins_with_the_first_epoch(is_built):
    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            seen.append(logs["loss"] * (batch + 1))  # The sum of this epoch's losses so far.

    inputs, seen = {"x": keras.Input((1,), name="x")}, []
    model = keras.Model(
        inputs, {"y": keras.layers.Dense(1, kernel_initializer="ones")(inputs["x"])}
    )
    model.compile(keras.optimizers.SGD(0.0), "mae")
    if is_built:
        model.fit({"x": np.ones((3, 1))}, {"y": np.ones((3, 1))}, verbose=0)
    batches = mds.keras.dataset(DATA, 3, **OPTIONS)
    model.fit(batches, epochs=2, shuffle=False, verbose=0, callbacks=[Record()])
    assert seen == pytest.approx(np.reshape(MEANS, (2, 4)).cumsum(axis=1).ravel(), rel=1e-4)


def test_a_loop_of_ones_own_has_the_same_epochs():
    batches, seen = mds.keras.dataset(DATA, 3, **OPTIONS), []
    for _ in range(2):
        seen += [batches[number][0]["x"].mean() for number in range(len(batches))]
        batches.on_epoch_end()
    assert seen == MEANS


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="it has text")
def test_text_is_refused_by_name():
    with pytest.raises(mds.SchemaError, match=r"'text' is text.*only on TensorFlow"):
        mds.keras.dataset(mds.from_table({"text": ["a"]}), 1)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="only TensorFlow has text")
def test_text_is_an_input():
    inputs = {"text": keras.Input((), dtype="string", name="text")}
    counts = keras.layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")
    batches = mds.keras.dataset(mds.from_table({"text": ["a a", "b"]}), 2)
    assert keras.Model(inputs, counts(inputs["text"])).predict(batches).tolist() == [
        [0, 2, 0],
        [0, 0, 1],
    ]
