"""Run once for each back end of Keras, as KERAS_BACKEND names it."""

import subprocess
import sys
from itertools import islice

import keras
import numpy as np
import pytest

import mds
from tests.support import ROOT
from tests.support.servers.s3 import free_ports

DATA = mds.MultiDataSet({"x": np.arange(12, dtype=np.float32)[:, None]}, {"y": np.zeros((12, 1))})
OPTIONS = {"shuffle": True, "seed": 0}
MEANS = [batch.features["x"].mean() for feed in [mds.Feed(DATA, 3)] * 2 for batch in feed]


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


def counts_after_each_epoch(batches, shuffle):
    """Each row moves a weight of its own by one."""
    inputs, counts = {"x": keras.Input((120,), name="x")}, []
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Model(inputs, {"y": layer(inputs["x"])})
    model.compile(keras.optimizers.SGD(4.0), "mae")
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: counts.append(set(layer.get_weights()[0].round().flat))
    )
    model.fit(batches, epochs=2, shuffle=shuffle, verbose=0, callbacks=[note])
    return counts


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("is_feed", [False, True])
@pytest.mark.parametrize(
    "workers", [{}, {"workers": 2}, {"workers": 2, "use_multiprocessing": True}], ids=str
)
def test_each_row_comes_once_an_epoch(shuffle, is_feed, workers):
    data = mds.MultiDataSet({"x": np.eye(120, dtype="f4")}, {"y": np.full((120, 1), 1e4, "f4")})
    feed = mds.Feed(data, 4, transform=lambda batch, rng: batch.to_dict() if shuffle else batch)
    batches = (
        mds.keras.dataset(feed, **workers)
        if is_feed
        else mds.keras.dataset(data, 4, **OPTIONS, **workers)
    )
    assert counts_after_each_epoch(batches, shuffle) == [{1}, {2}]
    assert feed.epochs_completed == 2 * is_feed


def frames(lengths):
    rows = mds.Ragged.from_rows([np.ones((n, 2), np.float32) for n in lengths])
    return mds.MultiDataSet({"x": rows}, {"y": np.ones((len(lengths), 1), np.float32)})


@pytest.mark.parametrize(
    "make",
    [
        lambda data, **options: mds.keras.dataset(data, 2, **options),
        lambda data, **options: mds.keras.dataset(
            mds.Feed(data, 2, shuffle=False, transform=lambda batch, rng: batch), **options
        ),
        lambda data, **options: mds.keras.dataset(
            mds.Feed(data, 2, shuffle=False, transform=lambda batch, rng: batch.to_dict()),
            **options,
        ),
        lambda data, **options: mds.keras.dataset(
            mds.Feed(data, 2, shuffle=False, pad_multiple=2), **options
        ),
        lambda data, **options: mds.keras.dataset(
            mds.Feed(data, max_tokens={"x": 9}, last="fill"), **options
        ),
    ],
)
@pytest.mark.parametrize("workers", [1, 2])
def test_the_first_two_batches_may_have_one_width(make, workers):
    inputs = {
        "x": keras.Input((None, 2), name="x"),
        "x_mask": keras.Input((None,), dtype="bool", name="x_mask"),
    }
    summed = keras.ops.sum(
        inputs["x"] * keras.ops.cast(inputs["x_mask"], "float32")[..., None], axis=1
    )
    model = keras.Model(inputs, {"y": keras.layers.Dense(1)(summed)})
    model.compile("sgd", "mse")
    batches = make(frames([3, 1, 2, 3, 5, 1]), inputs=["x", "x_mask"], workers=workers)
    assert np.isfinite(model.fit(batches, epochs=2, verbose=0).history["loss"]).all()


def test_a_loop_of_ones_own_goes_on_from_a_state():
    feed, alone = mds.Feed(DATA, 3), mds.Feed(DATA, 3)
    alone.set_epoch(5)
    batches = iter(alone)
    next(batches)
    feed.load_state_dict(alone.state_dict())
    expected = [batch.features["x"].tolist() for batch in batches]
    assert [inputs["x"].tolist() for inputs, _ in mds.keras.dataset(feed)] == expected


ONE_HOT = mds.MultiDataSet({"x": np.eye(20, dtype="f4")}, {"y": np.full((20, 1), 1e4, "f4")})


def trained_rows(feed, workers=1, steps_per_execution=1, **options):
    """For each of Keras's epochs, how often each row was trained on."""
    inputs, counts = {"x": keras.Input((20,), name="x")}, [np.zeros(20)]
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Model(inputs, {"y": layer(inputs["x"])})
    model.compile(keras.optimizers.SGD(2.0), "mae", steps_per_execution=steps_per_execution)
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: counts.append(layer.get_weights()[0].round().ravel())
    )
    batches = mds.keras.dataset(feed, workers=workers)
    validation = batches if options.pop("validates", False) else None
    model.fit(batches, verbose=0, callbacks=[note], validation_data=validation, **options)
    assert len(model.predict(batches, verbose=0)["y"]) == 20  # And the feed's place stays.
    return np.diff(counts, axis=0).tolist()


def rows_in_turn(steps, epochs):
    """The same for a plain feed whose batches are taken so many at a time."""
    feed = mds.Feed(ONE_HOT, 2)
    rows = (batch.features["x"].sum(axis=0) for _ in range(99) for batch in feed)
    return [sum(islice(rows, steps)).tolist() for _ in range(epochs)]


@pytest.mark.filterwarnings("error:Your input ran out")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validates": True},
        {"steps_per_epoch": 2},
        {"steps_per_epoch": 3, "validates": True},
        {"steps_per_epoch": 7, "workers": 2},
        {"steps_per_epoch": 13, "shuffle": False},
        pytest.param(
            {"steps_per_epoch": 4, "steps_per_execution": 2},
            marks=pytest.mark.skipif(keras.backend.backend() == "torch", reason="new on torch"),
        ),
    ],
    ids=str,
)
def test_fit_neither_repeats_nor_skips_rows(options):
    expected = rows_in_turn(options.get("steps_per_epoch", 10), 5)
    feed, resumed = mds.Feed(ONE_HOT, 2), mds.Feed(ONE_HOT, 2)
    assert trained_rows(feed, epochs=3, **options) == expected[:3]
    resumed.load_state_dict(feed.state_dict())
    for each in (feed, resumed, mds.Feed(ONE_HOT, 2)):
        assert trained_rows(each, initial_epoch=3, epochs=5, **options) == expected[3:]


def test_fit_goes_on_from_the_middle_of_an_epoch():
    feed = mds.Feed(ONE_HOT, 2)
    list(islice(feed, 5))
    feed.load_state_dict(feed.state_dict())
    halves = np.array(rows_in_turn(5, 5))
    assert trained_rows(feed, epochs=2) == (halves[1::2] + halves[2::2]).tolist()


def test_one_dataset_may_be_fitted_validated_and_fitted_again():
    feed, held_out = mds.Feed(ONE_HOT, 2), mds.Feed(ONE_HOT, 5)
    inputs = {"x": keras.Input((20,), name="x")}
    model = keras.Model(inputs, {"y": keras.layers.Dense(1)(inputs["x"])})
    model.compile("sgd", "mae")
    batches, validation = mds.keras.dataset(feed), mds.keras.dataset(held_out)
    for steps, offset in [(3, 12), (None, 12), (1, 16)]:
        model.fit(batches, epochs=2, steps_per_epoch=steps, validation_data=validation, verbose=0)
        assert feed.state_dict()["offset"] == offset
    assert (feed.epochs_completed, held_out.epochs_completed) == (2, 0)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="it needs JAX")
@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"batch_size": 16, "bucket_by": "x"}, 7),
        ({"max_tokens": {"x": 1024}}, 8),
        ({"max_tokens": {"x": 1024}, "last": "fill"}, 7),
    ],
    ids=str,
)
def test_jax_compiles_once_for_each_of_a_few_shapes(options, most):
    import jax

    @jax.jit
    def step(x, x_mask, **_):
        compiled.append(x.shape)
        return (x.sum(axis=2) * x_mask).sum()

    lengths, compiled = np.random.RandomState(0).randint(1, 220, 1600), []
    feed = mds.Feed(frames(lengths), pad_multiple=32, **options)
    assert sum(step(**batch.to_dict()) for _ in range(3) for batch in feed) == 6 * lengths.sum()
    assert len(compiled) == len(set(compiled)) <= most


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="test_trainers.py has that of torch")
def test_two_processes_of_jax_see_each_row_once():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [sys.executable, "-m", "tests.integration.frameworks.trainers.keras_jax", address]
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    try:
        assert [each.wait(600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
