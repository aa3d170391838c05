"""Keras on JAX, as one of two processes: each row once an epoch, whoever shards it."""

import sys
from functools import partial

import jax
import keras
import numpy as np
from jax._src.lib import _jax

import mds

ADDRESS, RANK, ROWS = sys.argv[1], int(sys.argv[2]), 48
DATA = mds.MultiDataSet({"x": np.arange(ROWS, dtype="i4")}, {"y": np.zeros(ROWS, "f4")})


class Counter(keras.Model):
    def __init__(self):
        super().__init__()
        self.scale = self.add_weight((), initializer="ones")
        self.seen = self.add_weight((ROWS,), initializer="zeros", trainable=False)

    def call(self, inputs, training=False):
        if training:
            self.seen.assign_add(keras.ops.sum(keras.ops.one_hot(inputs["x"], ROWS), 0))
        return {"y": keras.ops.cast(inputs["x"], "float32") * self.scale}


# JAX has no setting that keeps Gloo on loopback.
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize(
    ADDRESS, 2, RANK, coordinator_bind_address=ADDRESS, cluster_detection_method="deactivate"
)
for is_automatic in (True, False):
    distribution = keras.distribution.DataParallel(auto_shard_dataset=is_automatic)
    keras.distribution.set_distribution(distribution)
    for ranking in ({}, {"rank": RANK, "world_size": 2}):
        for options in ({}, {"steps_per_epoch": 2, "epochs": 3}):
            model, feed = Counter(), mds.Feed(DATA, 4, **ranking)
            model.compile(loss={"y": "mse"})
            model.fit(mds.keras.dataset(feed), verbose=0, **options)
            assert model.seen.value.addressable_data(0).tolist() == [1] * ROWS
            assert feed.epochs_completed == 1
