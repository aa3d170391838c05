"""Lightning on its defaults: fit, validate, predict, and resuming from every kind of checkpoint."""

from collections import defaultdict

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import mds
from tests.integration.frameworks.trainers import common


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.steps, self.validated = common.Model().eval(), [], defaultdict(list)

    def training_step(self, batch):
        loss = self.model(**batch.to_dict())["loss"]
        self.steps.append((self.current_epoch, batch.labels["id"].tolist(), loss.item()))
        return loss

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated[self.current_epoch] += batch.labels["id"].tolist()

    def predict_step(self, batch):
        return batch.labels["id"].tolist()

    def predict_dataloader(self):
        return evaluation()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def trainer(**options):
    return lightning.Trainer(
        accelerator="cpu", devices=2, default_root_dir=common.FOLDER, **options
    )


def evaluation():
    return mds.torch.loader(common.feed(shuffle=False))


def fit(validates, checkpoint=None, **options):
    feed = common.feed(None, max_tokens={"x": 32}, transform=common.noisy)
    loaders = mds.torch.loader(feed, num_workers=1), evaluation() if validates else None
    trainer(max_epochs=3, **options).fit(module := Module(), *loaders, ckpt_path=checkpoint)
    return module


common.join_group()
for validates in (True, False):
    folder = common.FOLDER / str(validates)
    keeping = {"dirpath": folder, "save_top_k": -1}
    callbacks = [
        ModelCheckpoint(filename="after-{step}", every_n_train_steps=1, **keeping),
        ModelCheckpoint(filename="end-{step}", **keeping),
    ]
    whole = fit(validates, callbacks=callbacks)
    epochs = [
        [row for each, rows, _ in whole.steps if each == epoch for row in rows]
        for epoch in range(3)
    ]
    assert epochs[0] != epochs[1] != epochs[2]
    assert len(whole.validated) == 3 * validates
    for rows in [*epochs, *whole.validated.values()]:
        common.require_each_row_once(rows)
    length = len(whole.steps) // 3
    for kind, step in [
        ("after", 2),
        ("after", length + 2),
        *((k, n * length) for k in ("after", "end") for n in (1, 2)),
    ]:
        resumed = fit(validates, folder / f"{kind}-step={step}.ckpt", enable_checkpointing=False)
        assert resumed.steps == whole.steps[step:], (
            validates,
            kind,
            step,
            resumed.steps,
            whole.steps[step:],
        )

trainer().validate(module := Module(), evaluation())
common.require_each_row_once(module.validated[0])
for loader in (evaluation(), None):
    common.require_each_row_once(
        [row for rows in trainer().predict(Module(), loader) for row in rows]
    )
common.finish()
