"""`map` with a real tokenizer, and real models in our Trainer and in a plain loop."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

import mds
from tests.integration.frameworks.trainers import causal
from tests.support import ROOT


def test_workers_do_not_hang_once_torch_and_the_tokenizer_have_threads(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    texts = (ROOT / "docs/data.md").read_text().splitlines()
    expected, weights = tokenizer(texts), torch.ones(512, 512)
    assert (weights @ weights)[0, 0] == 512

    def tokenize(batch):
        assert (weights @ weights)[0, 0] == 512
        return tokenizer(batch.features["text"].tolist())

    docs = mds.from_table({"text": texts}, out=tmp_path / "docs.mds")
    tokens = docs.map(tokenize, batch_size=7, out=tmp_path / "tokens.mds", workers=2)
    assert tokens == mds.from_table(dict(expected))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", causal.KINDS)
def test_the_trainers_loss_and_step_are_those_of_each_document_alone(tmp_path, kind, is_packed):
    causal.check_one_step(tmp_path, kind, is_packed)


@pytest.mark.parametrize("kind", [transformers.LlamaConfig, transformers.GPT2Config])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_plain_loop_has_that_loss_too(kind, attention, is_packed):
    model, data = causal.model(kind, attention).eval(), causal.documents("mask", is_packed)
    expected = causal.loss_alone(model, "mask")
    as_dict = mds.Feed(data, 32, last="fill", transform=lambda batch, rng: batch.to_dict())
    for (batch,) in (mds.torch.loader(data, 32), mds.Feed(data, 32, pad_multiple=8), as_dict):
        loss = model(**mds.transformers.causal_lm(batch)).loss
        torch.testing.assert_close(loss, expected, atol=1e-4, rtol=0)


def test_stored_padding_is_not_learnt_and_classes_pad_to_a_token():
    table = {"input_ids": np.array([[9, 9, 5, 6], [7, 8, 9, 9]], np.uint8)}
    table["attention_mask"] = np.array([[0, 0, 1, 1], [1, 1, 0, 0]])
    inputs = mds.transformers.causal_lm(mds.MultiDataSet(table))
    assert inputs["labels"].tolist() == [[-100, -100, -100, 6], [-100, 8, -100, -100]]
    assert inputs["attention_mask"].tolist() == table["attention_mask"].tolist()
    words = mds.Field(mds.Ragged.from_rows([[1, 1], [1]]), classes=["a", "b"])
    inputs = mds.transformers.causal_lm(mds.MultiDataSet({"input_ids": words}).padded())
    assert inputs["input_ids"].tolist() == [[1, 1], [1, 0]]


def test_flash_attention_is_given_the_edges_that_it_would_find_in_one_row():
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    inputs = mds.transformers.causal_lm(causal.documents("tokens", is_packed=True))
    (edges, _), (longest, _) = prepare_fa_kwargs_from_position_ids(inputs["position_ids"])
    assert (inputs["cu_seq_lens_q"].tolist(), inputs["max_length_q"]) == (edges.tolist(), longest)


@pytest.mark.parametrize(
    "data", [lambda ds: ds, lambda ds: mds.Feed(ds, max_tokens={"input_ids": 30}, shuffle=False)]
)
def test_predictions_line_up_with_the_rows(tmp_path, data):
    causal.check_predictions(tmp_path, data)


def bert(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=50, initializer_range=0.5, num_hidden_layers=1, **sizes
    )
    return kind(config)


def test_a_classifier_sees_no_padding_and_no_masked_label(tmp_path):
    model = bert(transformers.BertForSequenceClassification).eval()
    label = mds.Field(np.arange(23, dtype=np.uint8) % 2, mask=np.arange(23) % 3 > 0)
    data = causal.documents("tokens").replace(labels={"label": label, "text": ["unused"] * 23})
    alone = [
        model(torch.tensor(causal.DOCUMENTS[row].astype(int))[None], labels=torch.tensor([row % 2]))
        for row in range(23)
        if row % 3
    ]
    trainer = mds.transformers.Trainer(model, causal.arguments(tmp_path), None, data, {"a": data})
    expected = np.mean([each.loss.item() for each in alone])
    assert trainer.evaluate()["eval_a_loss"] == pytest.approx(expected, abs=1e-4)
    assert np.isfinite(trainer.train().training_loss)
    with pytest.raises(mds.SchemaError, match="only a causal model"):
        trainer.evaluate(causal.documents("tokens", is_packed=True))


def test_a_model_that_cannot_keep_documents_apart_is_refused(tmp_path):
    model = causal.model(transformers.BloomConfig, "eager")
    trainer = mds.transformers.Trainer(model, causal.arguments(tmp_path))
    with pytest.raises(mds.SchemaError, match="lets packed documents attend to each other"):
        trainer.evaluate(causal.documents("tokens", is_packed=True))
    loss = trainer.evaluate(mds.Feed(causal.documents("tokens"), max_tokens={"input_ids": 40}))
    assert loss["eval_loss"] == pytest.approx(causal.loss_alone(model, "tokens").item(), abs=1e-4)


def test_a_callback_steps_over_batches(tmp_path):
    class Skip(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                feed.skip(5)

    def noting(batch):
        seen.append(batch.features["mds.row"].tolist())
        return mds.transformers.causal_lm(batch)

    feed, seen = mds.Feed(causal.documents("tokens"), 4, with_rows=True), []
    arguments = causal.arguments(tmp_path, num_train_epochs=2)
    mds.transformers.Trainer(causal.model(), arguments, noting, feed, callbacks=[Skip]).train()
    assert seen == [feed.rows_at(step).tolist() for step in (0, 1, *range(7, 12))]


def test_the_wrong_route_names_the_right_one(tmp_path):
    data, packed = causal.documents("tokens"), causal.documents("tokens", is_packed=True)
    arguments = causal.arguments(tmp_path, save_strategy="steps", save_steps=1, max_steps=1)
    trainer = partial(mds.transformers.Trainer, causal.model(), arguments)
    stock = mds.torch.Dataset(data, flat=True)
    transformers.Trainer(
        causal.model(), arguments, transformers.DataCollatorWithFlattening(), stock
    ).train()
    for call, problem in [
        (lambda: mds.torch.Dataset(packed, flat=True), "mds.transformers.Trainer"),
        (lambda: trainer(transformers.DataCollatorWithFlattening()), "leave it out"),
        (lambda: trainer(None, stock).train(), "train_dataset must be a Feed or a set"),
        (lambda: trainer(None, data).train(True), "trainer_state.json: .*ignore_data_skip=True"),
        (lambda: trainer().predict(mds.Feed(data, 4)), "shuffle=False"),
        (lambda: mds.transformers.causal_lm([stock[0]]), "give it to mds.transformers.Trainer"),
        (lambda: mds.transformers.causal_lm(data), "not padded"),
        (lambda: mds.transformers.causal_lm({"tokens": np.ones(2)}), "rename the field"),
    ]:
        with pytest.raises(mds.SchemaError, match=problem):
            call()
    arguments.ignore_data_skip, arguments.max_steps = True, 2
    assert trainer(None, data).train(True).global_step == 2
    arguments.train_sampling_strategy = "group_by_length"
    with pytest.raises(mds.SchemaError, match="a Feed with bucket_by"):
        trainer(None, data).train()


def test_flat_examples_suit_the_stock_collators():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    dataset = mds.torch.Dataset(mds.from_table({"input_ids": [[5, 6, 7], [8]]}), flat=True)
    padded = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)(
        [dataset[0], dataset[1]]
    )
    assert padded["labels"].tolist() == [[5, 6, 7], [8, -100, -100]]
    flattened = transformers.DataCollatorWithFlattening()([dataset[0], dataset[1]])
    assert flattened["position_ids"].tolist() == [[0, 1, 2, 0]]


def bert_trainer(folder, kind=transformers.BertForSequenceClassification):
    return mds.transformers.Trainer(bert(kind), causal.arguments(folder))


@pytest.mark.parametrize("has_mask", [False, True])
def test_the_choices_of_a_question_see_no_padding(tmp_path, has_mask):
    table = {"input_ids": [[[3, 4], [5, 6]], [[7, 8, 9, 3, 4], [5]]]}
    if has_mask:
        table["attention_mask"] = [[[1, 1], [1, 1]], [[1] * 5, [1]]]
    data, trainer = (
        mds.from_table(table),
        bert_trainer(tmp_path, transformers.BertForMultipleChoice),
    )
    alone = trainer.predict(data[:1]).predictions
    np.testing.assert_allclose(trainer.predict(data).predictions[:1], alone, atol=1e-4)
    with pytest.raises(mds.SchemaError, match="number of choices"):
        trainer.predict(mds.from_table({"input_ids": [[[3], [4]], [[5]]]}))


def test_bytes_are_tokens_too(tmp_path):
    table = dict.fromkeys(["input_ids", "token_type_ids"], np.ones((2, 3), np.uint8))
    assert bert_trainer(tmp_path).predict(mds.MultiDataSet(table)).predictions.shape == (2, 2)


def test_a_missing_answer_is_not_learnt(tmp_path):
    answers = dict.fromkeys(
        ["start_positions", "end_positions"], mds.Field(np.ones(2, int), mask=np.arange(2) < 1)
    )
    data = mds.MultiDataSet({"input_ids": np.ones((2, 3), int)}, answers)
    trainer = bert_trainer(tmp_path, transformers.BertForQuestionAnswering)
    assert np.isfinite(trainer.evaluate(data[:1])["eval_loss"])
    with pytest.raises(mds.SchemaError, match="_positions' has masked values"):
        trainer.evaluate(data)


def test_a_batch_of_empty_documents_changes_nothing(tmp_path):
    data, model = mds.from_table({"input_ids": [[], [5, 6, 7]]}), causal.model()
    trainer = mds.transformers.Trainer(model, causal.arguments(tmp_path), None, mds.Feed(data, 1))
    assert (
        trainer.evaluate(mds.Feed(data, 1))["eval_loss"] == trainer.evaluate(data[1:])["eval_loss"]
    )
    assert np.isfinite(trainer.train().training_loss)
    assert all(each.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize("rows", [2, 60])
def test_a_loss_mask_of_only_zeros_is_refused(tmp_path, rows):
    data = mds.from_table({"input_ids": [[5, 6]] * rows, "assistant_mask": [[0, 0]] * rows})
    feed = mds.Feed(data.packed("input_ids", 2), 1)
    with pytest.raises(mds.SchemaError, match="nothing to learn in the first"):
        mds.transformers.Trainer(causal.model(), causal.arguments(tmp_path), None, feed).train()


def test_fields_that_the_model_cannot_take_are_named(tmp_path):
    for table, problem in [
        ({"tokens": [[3], [4, 5]], "label": [0, 1]}, "rename a field to 'input_ids'"),
        ({"input_ids": [[3], [4, 5]], "label": ["no", "yes"]}, "labels are not numbers"),
    ]:
        with pytest.raises(mds.SchemaError, match=problem):
            bert_trainer(tmp_path).evaluate(mds.from_table(table))


@pytest.mark.parametrize("rows", [0, 3])
def test_training_on_no_batch_is_refused(tmp_path, rows):
    arguments = causal.arguments(tmp_path, max_steps=2, dataloader_drop_last=True)
    data = causal.documents("tokens")[:rows]
    with pytest.raises(mds.SchemaError, match=f"{rows} rows, which make no batch"):
        mds.transformers.Trainer(causal.model(), arguments, None, data).train()


def test_an_evaluation_takes_each_row_once(tmp_path):
    data = causal.documents("tokens")
    trainer = mds.transformers.Trainer(causal.model(), causal.arguments(tmp_path))
    parts = {"a": data[:3], "b": data[3:]}
    expected = trainer.evaluate(data)["eval_loss"]
    assert trainer.evaluate(mds.Feed(parts, 4))["eval_loss"] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(mds.SchemaError, match="repeats some rows"):
        trainer.evaluate(mds.Feed(parts, 4, weights={"a": 1, "b": 1}))


def test_generating_needs_their_other_trainer(tmp_path):
    class Both(mds.transformers.Trainer, transformers.Seq2SeqTrainer):
        pass

    sizes = {"d_model": 16, "d_ff": 8, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    arguments = transformers.Seq2SeqTrainingArguments(
        tmp_path, use_cpu=True, predict_with_generate=True, generation_max_length=5
    )
    with pytest.raises(mds.SchemaError, match="needs a Seq2SeqTrainer"):
        mds.transformers.Trainer(model, arguments)
    data = mds.from_table({"input_ids": [[3], [4, 5]], "labels": [[6, 7], [8]]})
    trainer = Both(model, arguments, train_dataset=data)
    assert trainer.train().global_step == 3
    alone = model.eval().generate(torch.tensor([[3]]), max_length=5)[0].tolist()
    assert trainer.predict(data).predictions[0, : len(alone)].tolist() == alone
