"""Supervised fine-tuning on chats, which learns only the answers.

    python examples/finetune.py CHATS WORK [MODEL]

CHATS is a JSON Lines file with `messages`, each a `role` and a `content`. MODEL is a name on the
Hugging Face Hub or a folder, with a chat template. WORK gets the tokens and the checkpoints. Kill
it at any time and run it again, on any number of processes of torchrun, and it goes on.
"""

import sys
from pathlib import Path

import transformers

import mds

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 256


def tokens_of(chat, tokenizer):
    """The chat's tokens, and for each whether it is part of an answer."""

    def tokens(turns, **options):
        return tokenizer.apply_chat_template(chat[:turns], **options)["input_ids"]

    is_answer = [False] * len(whole := tokens(len(chat)))
    for turn, message in enumerate(chat):
        if message["role"] == "assistant" and turn:
            start, stop = len(tokens(turn, add_generation_prompt=True)), len(tokens(turn + 1))
            is_answer[start:stop] = [True] * (stop - start)
    return whole, is_answer


def prepare(chats, out, tokenizer):
    def tokenize(batch):
        pairs = zip(
            batch.features["messages.role"], batch.features["messages.content"], strict=True
        )
        chats = ([{"role": r, "content": c} for r, c in zip(*pair, strict=True)] for pair in pairs)
        ids, answers = zip(*(tokens_of(chat, tokenizer) for chat in chats), strict=True)
        rows = mds.Ragged.from_rows
        return {"input_ids": mds.Field(rows(ids, "int32"), mask=rows(answers, "bool"))}

    mds.read_table(chats, fields="messages").map(tokenize, out=out)


def main(chats, work, name=MODEL):
    tokenizer, work = transformers.AutoTokenizer.from_pretrained(name), Path(work)
    arguments = transformers.TrainingArguments(
        work,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        learning_rate=3e-4,
        logging_steps=1,
        save_steps=5,
        save_total_limit=2,
        disable_tqdm=True,
    )
    with arguments.main_process_first():
        if not (work / "tokens.mds").exists():
            prepare(chats, work / "tokens.mds", tokenizer)
    parts = mds.open(work / "tokens.mds").split([0.9, 0.1])
    train, test = (part.packed("input_ids", LENGTH, overlong="truncate") for part in parts)

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    trainer = mds.transformers.Trainer(model, arguments, train_dataset=train, eval_dataset=test)
    trainer.train(resume_from_checkpoint=any(work.glob("checkpoint-*/trainer_state.json")))
    print(f"loss on the answers of unseen chats: {trainer.evaluate()['eval_loss']:.4f}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
