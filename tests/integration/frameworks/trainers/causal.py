"""A tiny causal model, and what its loss should be: that of each document run alone."""

import numpy as np
import torch
import transformers

import mds

RANDOM = np.random.RandomState(0)
DOCUMENTS = [RANDOM.randint(50, size=n).astype(np.uint16) for n in RANDOM.randint(1, 14, 23)]
ANSWERS = [np.arange(len(tokens)) >= len(tokens) // 2 for tokens in DOCUMENTS]
LABELS = [np.where(a, t.astype(np.int32), -100) for t, a in zip(DOCUMENTS, ANSWERS, strict=True)]
KINDS = ["tokens", "mask", "labels", "assistant_masks"]


def model(kind=transformers.LlamaConfig, attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"intermediate_size": 32} if kind is transformers.LlamaConfig else {}
    config = kind(vocab_size=50, initializer_range=0.5, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def documents(kind, is_packed=False):
    answers = mds.Ragged.from_rows(ANSWERS)
    tokens = mds.Field(mds.Ragged.from_rows(DOCUMENTS), mask=answers if kind == "mask" else None)
    more = {"labels": mds.Ragged.from_rows(LABELS), "assistant_masks": answers}
    data = mds.MultiDataSet({"input_ids": tokens} | ({kind: more[kind]} if kind in more else {}))
    return data.packed(list(data.schema), 16) if is_packed else data


def loss_alone(model, kind):
    total, count = 0, 0
    for tokens, answers in zip(DOCUMENTS, ANSWERS, strict=True):
        ids, counts = torch.tensor(tokens.astype(int)), (answers | (kind == "tokens"))[1:]
        logits = model(ids[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[counts].sum()
        count += counts.sum()
    return total / count


def arguments(folder, **options):
    quiet = {"disable_tqdm": True, "save_strategy": "no"}
    return transformers.TrainingArguments(folder, use_cpu=True, **quiet | options)


def check_one_step(folder, kind, is_packed, world_size=1):
    """An epoch in one step of plain gradient descent, and an evaluation before it."""
    data, ours, theirs = documents(kind, is_packed), model(), model()
    (expected := loss_alone(theirs, kind)).backward()
    options = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 2}
    options |= {"gradient_accumulation_steps": 8, "num_train_epochs": 1, "max_grad_norm": 0}
    options |= {"optim": "sgd", "learning_rate": 1, "logging_steps": 1}
    trainer = mds.transformers.Trainer(ours, arguments(folder, **options), None, data, data)
    assert trainer.args.world_size == world_size
    torch.testing.assert_close(trainer.evaluate()["eval_loss"], expected.item(), atol=1e-4, rtol=0)
    torch.testing.assert_close(trainer.train().training_loss, expected.item(), atol=1e-4, rtol=0)
    for stepped, old in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(stepped, old - old.grad, atol=1e-4, rtol=0)


def check_predictions(folder, data, rows=23):
    trainer = mds.transformers.Trainer(model(), arguments(folder, per_device_eval_batch_size=1))
    found = trainer.predict(data(documents("tokens")[:rows]))
    assert len(found.predictions) == len(found.label_ids) == rows
    for tokens, logits in zip(DOCUMENTS, found.predictions, strict=False):
        alone = trainer.model(torch.tensor(tokens.astype(int))[None]).logits[0].detach()
        np.testing.assert_allclose(logits[: len(tokens)], alone, atol=1e-4)
