"""One stage of a run of our Trainer that goes on with another number of processes each time."""

import json
import os
import sys

import transformers

import mds
from tests.integration.frameworks.trainers import common

stage, rank, world_size = sys.argv[2], int(sys.argv[3]), int(os.environ["WORLD_SIZE"])
if world_size > 1:
    common.join_group()
else:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]


class Noting(common.Model):
    def forward(self, x, x_mask, id):
        seen.append([int(trainer.state.epoch or 0), id.tolist()])
        return super().forward(x, x_mask, id)


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == {"first": 3, "second": 7}.get(stage):
            control.should_save = control.should_training_stop = True


PLANS = {"plain": {}, "blocks": {"shuffle": "blocks"}, "budget": {"max_tokens": {"x": 20}}}
for name, plan in PLANS.items():
    seen, options = [], {"num_train_epochs": 2, "gradient_accumulation_steps": 3, "use_cpu": True}
    arguments = transformers.TrainingArguments(common.FOLDER / name, **options)
    feed = common.feed(2, **plan)
    trainer = mds.transformers.Trainer(Noting(), arguments, None, feed, callbacks=[Stop])
    trainer.train(resume_from_checkpoint=stage != "first")
    if stage == "last":
        assert (trainer.state.epoch, trainer.state.global_step) == (2, trainer.state.max_steps)
        assert trainer.lr_scheduler.get_last_lr()[0] == 0
    (common.FOLDER / f"seen-{name}-{stage}-{rank}.json").write_text(json.dumps(seen))
common.finish()
