"""Lightning on other devices than it saved on, with tensor parallelism, and through Fabric."""

import os
import sys
from itertools import islice

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

import mds
from tests.integration.frameworks.trainers import common

PLANS = {"plain": {"batch_size": 2}, "budget": {"batch_size": None, "max_tokens": {"x": 22}}}


class Module(lightning.LightningModule):
    def __init__(self, asks_for_steps=False):
        super().__init__()
        self.model, self.rows, self._asks_for_steps = common.Model(), [], asks_for_steps

    def configure_model(self):
        """Tensor parallelism asks for it."""

    def training_step(self, batch):
        self.rows.append(batch.labels["id"].tolist())
        return self.model(**batch.to_dict())["loss"]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["rows"] = of_all(self.rows)

    def configure_optimizers(self):
        if self._asks_for_steps:  # As a learning-rate schedule does.
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.01)


def of_all(batches):
    ranks = common.of_all_ranks(batches) if DEVICES > 1 else [batches]
    return [row for own in ranks for batch in own for row in batch]


def fit(module, plan, checkpoint=None, **options):
    options = {"enable_checkpointing": "callbacks" in options, "logger": False} | options
    options = {"max_epochs": 2} | options
    trainer = lightning.Trainer(accelerator="cpu", devices=DEVICES, **options)
    trainer.fit(module, mds.torch.loader(common.feed(**PLANS[plan])), ckpt_path=checkpoint)
    return module.rows


def save_at_every_step():
    for plan in PLANS:
        folder = common.FOLDER / f"{plan}-on-{DEVICES}"
        saving = ModelCheckpoint(folder, "{step:03}", save_top_k=-1, every_n_train_steps=1)
        fit(Module(), plan, callbacks=[saving])


def resume_from_the_other_devices():
    for plan in PLANS:
        paths = sorted((common.FOLDER / f"{plan}-on-{3 - DEVICES}").iterdir())
        half = len(paths) // 2
        for number, path in enumerate(paths[n] for n in (1, half - 2, half - 1, half + 3)):
            rows = torch.load(path)["rows"] + of_all(fit(Module(number % 2), plan, path))
            repeats = len(rows) - 2 * common.ROWS  # To give each rank a last batch.
            assert 0 <= repeats < DEVICES, (path, rows)
            assert all(rows.count(row) >= 2 for row in range(common.ROWS)), (path, rows)


def resume_after_a_stop_in_mid_epoch():
    folder = common.FOLDER / "stopped"
    rows = fit(Module(), "plain", max_steps=5, callbacks=[ModelCheckpoint(folder, save_last=True)])
    rows += fit(Module(), "plain", folder / "last.ckpt", max_steps=2 * 23, max_epochs=9)
    assert sorted(of_all(rows[:23])) == sorted(of_all(rows[23:])) == list(range(common.ROWS)), rows


def share_batches_under_tensor_parallelism():
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    first, second = common.of_all_ranks(fit(Module(), "plain", strategy=strategy))
    assert first == second
    assert sorted(row for batch in first for row in batch) == sorted([*range(common.ROWS)] * 2)


def resume_through_fabric():
    fabric = lightning.Fabric(accelerator="cpu", devices=DEVICES)
    fabric.launch()
    whole, resumed = common.feed(), common.feed()
    whole.set_epoch(3)
    batches = iter(fabric.setup_dataloaders(mds.torch.loader(whole)))
    rows = [batch.labels["id"].tolist() for batch in islice(batches, 2)]
    resumed.load_state_dict(whole.state_dict())
    rest = fabric.setup_dataloaders(mds.torch.loader(resumed))
    rows += [batch.labels["id"].tolist() for batch in rest]
    assert (sorted(of_all(rows)), resumed.epochs_completed) == (list(range(common.ROWS)), 4)


DEVICES, PHASE = int(os.environ["WORLD_SIZE"]), sys.argv[2]
if DEVICES > 1:
    common.join_group()
if PHASE != "last":
    save_at_every_step()
if PHASE != "first":
    resume_from_the_other_devices()
if PHASE == "last":
    resume_after_a_stop_in_mid_epoch()
if DEVICES > 1:
    share_batches_under_tensor_parallelism()
    resume_through_fabric()
    common.finish()
