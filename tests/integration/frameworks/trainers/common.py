import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as distributed

import mds

FOLDER = Path(sys.argv[1])
ROWS = 46


def join_group():
    """By a file, so that nothing listens beyond loopback. Trainers use a group that they find."""
    distributed.init_process_group(
        "gloo", init_method=(FOLDER / f"group-{sys.argv[2]}").as_uri(), **ranking()
    )


def finish():
    """End this rank without shutting the interpreter down, which Gloo's threads can abort."""
    if distributed.is_initialized():
        distributed.barrier()
    os._exit(0)


def ranking():
    return {"rank": int(sys.argv[3]), "world_size": 2}


def feed(batch_size=4, **options):
    return mds.Feed(mds.open(FOLDER / "set.mds"), batch_size, **options)


def noisy(batch, rng):
    x = batch.features["x"]
    return batch.replace(features={"x": x + rng.normal(size=x.shape).astype(np.float32)})


def of_all_ranks(own):
    distributed.all_gather_object(both := [None, None], own)
    return both


def require_each_row_once(rows):
    found = sorted(row for own in of_all_ranks(rows) for row in own)
    assert found == list(range(ROWS)), found


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(3, 1))

    def forward(self, x, x_mask, id):
        return {"loss": ((self.layers(x)[..., 0] * x_mask).sum(1) - id / ROWS).square().mean()}
