"""From two bodies of text to a tiny causal language model.

    python examples/language.py PROSE CODE WORK

PROSE and CODE are JSON Lines or Parquet files, folders or quoted globs, with a column `text`. WORK
gets the sets. It needs transformers, and downloads GPT-2's tokenizer.
"""

import sys
from itertools import islice
from pathlib import Path

import torch
import transformers

import mds

LENGTH, STEPS = 128, 30


def prepare(name, files, work, tokenizer):
    def tokenize(batch):
        texts = [text + tokenizer.eos_token for text in batch.features["text"]]
        return {"input_ids": tokenizer(texts, verbose=False)["input_ids"]}

    documents = mds.read_table(files, fields="text", out=work / f"{name}.mds")
    distinct = documents.filter(lambda batch: batch.column("text") != "").unique("text")
    tokens = distinct.map(tokenize, workers=2, out=work / f"{name}-tokens.mds")
    rows = tokens.packed("input_ids", LENGTH, overlong="split")
    print(f"{name}: kept {len(distinct):,} of {len(documents):,} documents, in {len(rows):,} rows")
    return rows


def train(feed, vocabulary):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step, batch in enumerate(islice(mds.torch.loader(feed), STEPS)):
        loss = model(**mds.transformers.causal_lm(batch)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.2f}")


def main(prose, code, work):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sources = {"prose": prose, "code": code}
    sets = {name: prepare(name, files, Path(work), tokenizer) for name, files in sources.items()}
    train(
        mds.Feed(sets, 4, weights={"prose": 0.8, "code": 0.2}, weigh_by="input_ids"), len(tokenizer)
    )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
