"""The names that Hugging Face's libraries give to a language model's fields."""

import re

from mds.core.schema import Schema

TOKENS, LABELS, ATTENTION = "input_ids", "labels", "attention_mask"


def is_loss_mask(name: str) -> bool:
    """Whether a field says which tokens to learn, as chat templates and TRL name such a one."""
    return bool(re.fullmatch("(loss|assistant|completion)_masks?", name))


def with_targets(schema: Schema, names: list[str]) -> list[str]:
    """These fields, and those without which a model would be trained on their prompts too."""
    ragged = (field.name for field in schema.fields if field.depth == 1 and field.name not in names)
    targets = (n for n in ragged if is_loss_mask(n) or (n == LABELS and TOKENS in names))
    return [*names, *targets] if names else []
