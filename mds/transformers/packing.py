"""Finding out whether a model keeps packed documents apart, which not every architecture does."""

from collections.abc import Callable
from typing import Any

import torch

from mds.base.errors import SchemaError
from mds.ops.token_fields import LABELS, TOKENS
from mds.storage.layout.narrowing import POSITIONS, SEGMENTS
from mds.transformers.inputs import causal_lm

# Beside the effect of a document's own tokens, that of another's may be this much rounding.
_ROUNDING = 0.01


def require_keeps_apart(model: Any, to_device: Callable[[Any], Any]) -> None:
    """Each row has two documents. The second row changes the first, and the third the second."""
    tokens = torch.tensor([[1, 2, 3, 4], [5, 6, 3, 4], [1, 2, 7, 4]])
    counters = {POSITIONS: [0, 1, 0, 1], SEGMENTS: [1, 1, 2, 2]}
    inputs = causal_lm({TOKENS: tokens} | {n: torch.tensor([c] * 3) for n, c in counters.items()})
    del inputs[LABELS]
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            plain, other_changed, own_changed = model.eval()(**to_device(inputs))["logits"][:, -1]
    finally:
        for module, is_training in modes:
            module.training = is_training
    if (other_changed - plain).abs().max() > _ROUNDING * (own_changed - plain).abs().max():
        raise SchemaError(
            "this model lets packed documents attend to each other, whatever their position_ids",
            "give the set as it was before `packed`, with max_tokens to save padding",
        )
