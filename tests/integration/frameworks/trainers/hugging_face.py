"""Accelerate, and our Trainer."""

import accelerate
import pytest
import transformers

import mds
from tests.integration.frameworks.trainers import causal, common

common.join_group()
accelerator = accelerate.Accelerator(cpu=True)
assert accelerator.num_processes == 2


def rows_of(loader):
    return [row for batch in loader for row in batch.labels["id"].tolist()]


for options in ({}, {"bucket_by": "x"}):
    alone, ours = (mds.torch.loader(common.feed(**options), num_workers=1) for _ in range(2))
    prepared, epochs = accelerator.prepare(ours), [rows_of(alone), rows_of(alone)]
    assert len(prepared) == len(alone)
    assert [rows_of(prepared), rows_of(prepared)] == epochs
    prepared.set_epoch(0)
    assert rows_of(prepared) == epochs[0] != epochs[1]
    common.require_each_row_once(epochs[0])
    with pytest.raises(RuntimeError, match="leave the loader out of prepare"):
        ours.state_dict()
    with pytest.raises(RuntimeError, match='last="keep" forbids'):
        rows_of(accelerator.prepare(mds.torch.loader(common.feed(last="keep"))))
    gathered = [accelerator.gather_for_metrics(batch.labels["id"].tolist()) for batch in prepared]
    assert sorted(row for rows in gathered for row in rows) == list(range(common.ROWS))


class Noting(common.Model):
    def forward(self, x, x_mask, id):
        result = super().forward(x, x_mask, id)
        seen.append((id.tolist(), result["loss"].item()))
        return result


def arguments(name, **options):
    return transformers.TrainingArguments(
        common.FOLDER / name,
        use_cpu=True,
        num_train_epochs=3,
        save_steps=1,
        learning_rate=0.01,
        **options,
    )


def with_set(name):
    data, options = mds.open(common.FOLDER / "set.mds"), {"per_device_train_batch_size": 4}
    return mds.transformers.Trainer(Noting(), arguments(name, **options), train_dataset=data)


def with_feed(name):
    feed = common.feed(None, max_tokens={"x": 32}, transform=common.noisy)
    options = {"restore_callback_states_from_checkpoint": True}
    return mds.transformers.Trainer(Noting(), arguments(name, **options), train_dataset=feed)


for make in (with_set, with_feed):
    seen = []
    make(make.__name__).train()
    whole, length = seen, len(seen) // 3
    epochs = [[row for rows, _ in whole[n * length :][:length] for row in rows] for n in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    for rows in epochs:
        common.require_each_row_once(rows)
    for step in (2, length, length + 2):
        seen = []
        trainer = make("resumed")
        trainer.train(str(common.FOLDER / make.__name__ / f"checkpoint-{step}"))
        assert seen == whole[step:], (make, step)
        assert trainer.state.epoch == 3

for kind in causal.KINDS:
    for is_packed in (False, True):
        causal.check_one_step(common.FOLDER, kind, is_packed, world_size=2)
for rows in (1, 23):
    causal.check_predictions(common.FOLDER, lambda data: data, rows)
common.finish()
