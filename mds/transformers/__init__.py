"""Feeding Hugging Face's models: their `Trainer` on a feed, and the inputs of a causal model."""

from mds.base.errors import import_extra as _import_extra

_import_extra("transformers", "transformers")  # First, so that it says how to install it.

from mds.transformers.inputs import causal_lm
from mds.transformers.trainer import Trainer

__all__ = ["Trainer", "causal_lm"]
