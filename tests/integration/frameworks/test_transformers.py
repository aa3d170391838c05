"""`map` with a real tokenizer, and packed rows in a real causal model."""

import numpy as np
import pytest
import torch
import transformers

import mds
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


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_each_token_has_the_same_loss_packed_as_alone(attention):
    def losses(input_ids, labels, **options):
        logits = model(input_ids, use_cache=False, **options).logits
        return torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="none")

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, initializer_range=0.5, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    random = np.random.RandomState(0)
    rows = [random.randint(50, size=n) for n in random.randint(1, 14, 20)]
    packed = mds.MultiDataSet({"input_ids": mds.Ragged.from_rows(rows)}).packed("input_ids", 16)
    compared = 0
    for batch in mds.torch.loader(packed, 1):
        ids, positions, segments = batch.features.values()
        together = losses(ids, ids.masked_fill(positions == 0, -100), position_ids=positions)
        assert not together[positions[0, 1:] == 0].any()
        for segment in range(1, segments.max() + 1):
            own = ids[segments == segment][None]
            is_predicted = (segments[0, 1:] == segment) & (positions[0, 1:] > 0)
            torch.testing.assert_close(together[is_predicted], losses(own, own), atol=1e-4, rtol=0)
            compared += own.numel()
    assert compared == sum(map(len, rows))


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
