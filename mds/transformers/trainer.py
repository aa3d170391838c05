"""Hugging Face's `Trainer`, with a feed in place of its samplers.

It works out its place in the data from the number of steps that it has taken, which holds only on
the same number of processes. Here the feed's state says where it is.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from mds.base.errors import ArgumentError, SchemaError, concerning
from mds.core.rows import ceil_divide
from mds.dataset.feed import Feed, engine_for, feed_of
from mds.dataset.sets import DataSet
from mds.loader.engine import Engine
from mds.ops.token_fields import LABELS, TOKENS
from mds.sampling.plans.plan import Position
from mds.sampling.plans.pools import PooledPlan
from mds.torch.data_loader import Loader, loader
from mds.transformers.evaluation import Evaluation
from mds.transformers.inputs import IGNORED, ModelInputs, is_packed
from mds.transformers.packing import require_keeps_apart

_WORKER_OPTIONS = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
)
# A run that starts with so many batches that have no target has a wrong loss mask.
_MOST_BATCHES_WITHOUT_TARGET = 50


class FeedState(transformers.TrainerCallback, ExportableState):
    """Puts the feed's state into each checkpoint's trainer_state.json, so that neither is alone."""

    loader: Loader[Any] | None = None

    def state(self) -> dict[str, Any]:
        feed = None if self.loader is None else self.loader.state_dict()
        return {"args": {}, "attributes": {}, "feed": feed}


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose `train_dataset` and `eval_dataset` are feeds or sets.

    A `data_collator` gets each whole batch. The default gives the model the fields that it names,
    with padding masked, and for a causal model it is `causal_lm`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        if getattr(data_collator, "__module__", "").partition(".")[0] in ("transformers", "trl"):
            raise ArgumentError(
                "this data_collator takes a list of examples, but a feed gives whole batches",
                "leave it out, since the feed pads; do anything else in the feed's transform",
            )
        can_generate = isinstance(self, transformers.Seq2SeqTrainer)
        if getattr(args, "predict_with_generate", False) and not can_generate:
            raise ArgumentError(
                "predict_with_generate needs a Seq2SeqTrainer",
                "use `class Both(mds.transformers.Trainer, transformers.Seq2SeqTrainer)`",
            )
        super().__init__(model, args, data_collator, *more, **options)
        self.data_collator = data_collator or self._default_collator()
        self._feed_state, self._saved = FeedState(), dict[str, Any]()
        self._evaluation: Evaluation | None = None
        self._keeps_documents_apart = False
        self._batches_without_target: int | None = 0
        """Those at the start of training. None once a batch has had a target."""
        self.add_callback(self._feed_state)

    def _default_collator(self) -> ModelInputs:
        self._set_signature_columns_if_needed()
        model = getattr(self.model, "get_base_model", lambda: self.model)()  # Under PEFT.
        generates = isinstance(model, transformers.PreTrainedModel) and model.can_generate()
        return ModelInputs(
            {*self._signature_columns} - {"label", "label_ids"} | {*self.label_names},
            getattr(model, "main_input_name", TOKENS),
            is_causal=generates and not model.config.is_encoder_decoder,
            targets=self.label_names,
        )

    # Loaders.

    @property
    def _group_size(self) -> int:
        """The adjacent processes that take the same batches."""
        return int(self.get_tp_size() * self.get_cp_size())

    def _engine(self, data: Any, name: str, batch_size: int, **options: Any) -> Engine:
        if not isinstance(data, Feed | DataSet):
            raise ArgumentError(
                f"{name} must be a Feed or a set, found a {type(data).__name__}",
                "make a set with mds.from_table, or use transformers.Trainer",
            )
        own = engine_for(
            *((data, None, {}) if isinstance(data, Feed) else (data, batch_size, options))
        )
        group = (
            self.args.process_index // self._group_size,
            self.args.world_size // self._group_size,
        )
        return Engine(own.tracker, own.reader, own.ranking or group)

    def _loader(self, feed: Feed) -> Loader[Any]:
        options = {name: getattr(self.args, f"dataloader_{name}") for name in _WORKER_OPTIONS}
        pins = self.args.dataloader_pin_memory and self.args.device.type != "cpu"
        return loader(feed, collate_fn=self.data_collator, pin_memory=pins, **options)

    def get_train_dataloader(self) -> Loader[Any]:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        options = {"shuffle": args.train_sampling_strategy != "sequential", "seed": seed}
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise ArgumentError(
                f"a feed has no train_sampling_strategy={args.train_sampling_strategy!r}",
                "leave it out, and give a Feed with bucket_by or max_tokens",
            )
        options["last"] = "drop" if args.dataloader_drop_last else "repeat"
        engine = self._engine(
            self.train_dataset, "train_dataset", self._train_batch_size, **options
        )
        if engine.tracker.plan.last == "keep" and engine.checked_ranking()[1] > 1:
            raise ArgumentError(
                'last="keep" may give a process one batch fewer, for which the others would wait',
                "leave it out of the feed that trains",
            )
        if not engine.tracker.rounds(engine.checked_ranking()[1]):
            raise SchemaError(
                f"train_dataset has {engine.reader.source.length} rows, which make no batch",
                "give it more rows or smaller batches, or do not drop the last batch",
            )
        self._training = engine
        return self._loader(feed_of(engine))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Evaluation:
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset] if eval_dataset else self.eval_dataset
        return self._to_evaluate(
            self._engine(eval_dataset, "eval_dataset", self.args.eval_batch_size)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Evaluation:
        engine = self._engine(test_dataset, "test_dataset", self.args.eval_batch_size)
        plan, mixture = engine.tracker.plan, engine.tracker.mixture
        is_sorted = isinstance(plan, PooledPlan) and not plan.keeps_order
        is_mixed = mixture.is_mix or not mixture.draws_each_row_once
        if engine.tracker.description.settings["shuffle"] or is_sorted or is_mixed:
            raise ArgumentError(
                "this feed has its own order, so its predictions would not line up with the rows",
                "give the set, or a feed of one set with shuffle=False and no bucket_by",
            )
        return self._to_evaluate(engine)

    def _to_evaluate(self, engine: Engine) -> Evaluation:
        if not engine.tracker.mixture.draws_each_row_once:
            raise ArgumentError(
                "a feed with weights or balance repeats some rows and misses others",
                "to evaluate, give the set, or a dict of sets",
            )
        is_first = self.args.process_index % self._group_size == 0
        return Evaluation(engine, self._loader, self.accelerator, counts_rows=is_first)

    def _prepare_for_training(self, *arguments: Any, **options: Any) -> Any:
        """After an evaluation Accelerate takes the model for prepared, and would leave out DDP."""
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        is_bare = self.args.world_size > 1 and not is_sharded and self.model_wrapped is self.model
        if is_bare and getattr(self.model, "_is_accelerate_prepared", False):
            self.model._is_accelerate_prepared = False
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        return super()._prepare_for_training(*arguments, **options)

    # Resuming.

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:  # A kill may have cut the last one short.
            folders = sorted(Path(self.args.output_dir).glob("checkpoint-*"), key=_step_of)
            checkpoint = next((str(each) for each in folders[::-1] if _saved_in(each)), True)
        self._saved = _saved_in(Path(checkpoint)) if checkpoint not in (None, False, True) else {}
        return super().train(checkpoint, *more, **options)

    def set_initial_training_values(self, args: Any, dataloader: Loader[Any]) -> Any:
        epochs, per_epoch, *others, steps = super().set_initial_training_values(args, dataloader)
        self._feed_state.loader, tracker = dataloader, self._training.tracker
        steps_done = self._saved.get("global_step", 0)
        if self._saved and not args.ignore_data_skip:
            self._load_feed_state(dataloader)
        elif self._saved or not tracker.loaded:
            tracker.move_to(Position(steps_done // per_epoch))
            self._start = tracker.position.epoch, 0
            return epochs, per_epoch, *others, steps
        # The steps that these processes would have taken to come as far.
        epoch, accumulated = tracker.next_start.epoch, args.gradient_accumulation_steps
        in_epoch = per_epoch - ceil_divide(self._batches_left(), accumulated)
        self._start = epoch, max(0, in_epoch) * accumulated
        if args.max_steps > 0:
            epochs = epoch + 1 + ceil_divide(steps, per_epoch) if steps_done < steps else epoch
        else:
            steps = steps_done + max(0, steps - epoch * per_epoch - in_epoch)
        return epochs, per_epoch, *others, steps

    def _load_feed_state(self, dataloader: Loader[Any]) -> None:
        own = (self._saved.get("stateful_callbacks") or {}).get(FeedState.__name__, {})
        with concerning(str(self._saved["path"])):
            if not own.get("feed"):
                raise SchemaError(
                    "another Trainer saved it, so it has no state of a feed",
                    "to go on from the start of its epoch, set ignore_data_skip=True",
                )
            dataloader.load_state_dict(own["feed"])

    def _batches_left(self) -> int:
        tracker = self._training.tracker
        return tracker.rounds_left(self._training.checked_ranking()[1], tracker.next_start)

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        super()._init_training_state(*arguments, **options)
        self.state.stateful_callbacks.setdefault(FeedState.__name__, {})
        self.remove_callback(FeedState)  # Restoring the callbacks' states has put a new one in.
        self.add_callback(self._feed_state)
        return self._start

    def get_resumed_dataloader(self, dataloader: Loader[Any], num_batches: int) -> Loader[Any]:
        return dataloader

    def _run_epoch(self, **call: Any) -> None:
        tracker, epoch = self._training.tracker, call["epoch"]
        if tracker.loaded and tracker.next_start.epoch > epoch:  # `skip` has passed this epoch.
            return
        if tracker.next_start.epoch == epoch and tracker.next_start.is_mid_epoch:
            is_resumed = self._saved and epoch == self._start[0]
            call["steps_in_epoch"] = self._batches_left() + (self._start[1] if is_resumed else 0)
            accumulated = self.args.gradient_accumulation_steps
            call["num_update_steps_per_epoch"] = ceil_divide(call["steps_in_epoch"], accumulated)
        super()._run_epoch(**call)
        if self._batches_without_target and not self._saved and self.args.world_size == 1:
            raise _no_target("the first epoch")

    # Losses.

    def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        if self._batches_without_target is not None:
            labels = inputs.get(LABELS)
            if torch.is_tensor(labels) and (labels == IGNORED).all():
                self._batches_without_target += 1
            else:
                self._batches_without_target = None
        if self._batches_without_target == _MOST_BATCHES_WITHOUT_TARGET:
            raise _no_target(f"the first {_MOST_BATCHES_WITHOUT_TARGET} batches")
        return super().training_step(model, inputs, *more, **options)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if is_packed(inputs) and not self._keeps_documents_apart:
            require_keeps_apart(model, self._prepare_inputs)
            self._keeps_documents_apart = True
        # An evaluation weighs the batches itself.
        items = None if self._evaluation is not None else num_items_in_batch
        return super().compute_loss(model, inputs, return_outputs, items)

    def prediction_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        loss, *others = super().prediction_step(model, inputs, *more, **options)
        if self._evaluation is not None and loss is not None:
            self._evaluation.add_loss(loss, inputs, self._loss_shifts_labels)
        return loss, *others

    def evaluation_loop(self, dataloader: Evaluation, *more: Any, **options: Any) -> Any:
        if self.args.batch_eval_metrics:
            raise ArgumentError("a feed does not serve batch_eval_metrics", "leave it out")
        self._evaluation, self.gather_function = dataloader, dataloader.gather
        try:
            output = super().evaluation_loop(dataloader, *more, **options)
        finally:
            self._evaluation = None
        if (name := f"{options.get('metric_key_prefix', 'eval')}_loss") in output.metrics:
            output.metrics[name] = dataloader.mean_loss()
        return output


def _no_target(where: str) -> SchemaError:
    return SchemaError(
        f"there is nothing to learn in {where}, as every token is masked",
        "check the loss mask: a chat template with no {% generation %} block gives only zeros",
    )


def _step_of(checkpoint: Path) -> int:
    digits = checkpoint.name.removeprefix("checkpoint-")
    return int(digits) if digits.isdecimal() else -1


def _saved_in(checkpoint: Path) -> dict[str, Any]:
    """The Trainer's state, which it writes last, with its path. Empty if it is not whole."""
    path = checkpoint / TRAINER_STATE_NAME
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return {**json.loads(path.read_text("utf-8")), "path": path}
    return {}
