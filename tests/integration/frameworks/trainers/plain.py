"""Plain DDP, with workers and augmentation. In the run called "killed", it dies at step 8."""

import json
import os
import signal
import sys

import torch

import mds
from tests.integration.frameworks.trainers import common

run, rank = sys.argv[2], common.ranking()["rank"]
feed = common.feed(None, max_tokens={"x": 24}, crop={"x": 6}, transform=common.noisy)
loader = mds.torch.loader(feed, num_workers=2, persistent_workers=run == "resumed")
common.join_group()
model = torch.nn.parallel.DistributedDataParallel(common.Model())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
checkpoint, losses, rows = common.FOLDER / "checkpoint.pt", [], []
if run == "resumed":
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["feed"])
    torch.set_rng_state(saved["ranks"][rank]["random"])
    losses, rows = saved["ranks"][rank]["losses"], saved["ranks"][rank]["rows"]
for epoch in range(loader.epochs_completed, 3):
    rows += [[]] * (epoch == len(rows))
    for batch in loader:
        loss = model(**batch.to_dict())["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        rows[epoch] = rows[epoch] + batch.labels["id"].tolist()
        if run == "killed" and len(losses) == 8:
            ranks = common.of_all_ranks(
                {"random": torch.get_rng_state(), "losses": losses, "rows": rows}
            )
            if not rank:
                torch.save(
                    {"model": model.state_dict(), "feed": loader.state_dict(), "ranks": ranks},
                    checkpoint,
                )
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    common.require_each_row_once(rows[epoch])
assert rows[0] != rows[1] != rows[2]
assert len(losses) == 3 * len(loader)
(common.FOLDER / f"{run}-{rank}.json").write_text(json.dumps(losses))
common.finish()
