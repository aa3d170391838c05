"""Keras on torch: each row once an epoch, whoever shards it."""

import keras
import numpy as np
import pytest

import mds
from tests.integration.frameworks.trainers import common

DATA = mds.MultiDataSet({"x": np.arange(common.ROWS, dtype="f4")}, {"y": np.zeros(common.ROWS)})


class Recorder(keras.Model):
    def call(self, inputs):
        return {"y": inputs["x"]}

    def train_step(self, batch):
        rows = batch[0]["x"]
        seen.append((rows.to_local() if hasattr(rows, "to_local") else rows).int().tolist())
        return {}


def check(feed, **options):
    seen.clear()
    model = Recorder()
    model.scale = model.add_weight(())
    model.compile(loss={"y": "mse"})
    model.fit(mds.keras.dataset(feed), verbose=0, **options)
    assert common.of_all_ranks(len(seen)) == [6, 6]
    common.require_each_row_once([row for rows in seen for row in rows])
    assert feed.epochs_completed == 1


common.join_group()
seen = []
check(mds.Feed(DATA, 4))
for is_automatic in (True, False):
    devices = keras.distribution.list_devices("cpu")
    keras.distribution.set_distribution(
        keras.distribution.DataParallel(devices=devices, auto_shard_dataset=is_automatic)
    )
    for ranking in ({}, common.ranking()):
        check(mds.Feed(DATA, 4, **ranking))
        check(mds.Feed(DATA, 4, **ranking), steps_per_epoch=2, epochs=3)
    if is_automatic:
        with pytest.raises(RuntimeError, match="auto_shard_dataset=False"):
            check(mds.Feed(DATA, 4, rank=0, world_size=1))
common.finish()
