"""From a batch to the keyword arguments of a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mds.base.errors import ArgumentError, SchemaError
from mds.core.ragged import Ragged
from mds.dataset.sets import MultiDataSet
from mds.ops.token_fields import ATTENTION, LABELS, TOKENS, is_loss_mask
from mds.storage.layout.narrowing import POSITIONS, SEGMENTS
from mds.torch.batches import Batch, RaggedTensor, as_tensor

AnyBatch: TypeAlias = Batch[Any] | MultiDataSet[Any] | Mapping[str, Any]

IGNORED = -100
"""The label that no loss counts."""


class _Columns:
    """A batch's values by name, each with its mask under `<name>_mask`."""

    def __init__(self, batch: AnyBatch) -> None:
        if not isinstance(batch, Batch | MultiDataSet | Mapping):
            raise ArgumentError(
                f"batch must be a batch of a feed or a dict, found a {type(batch).__name__}",
                "to use it as a data_collator, give it to mds.transformers.Trainer",
            )
        self.values = dict(batch if isinstance(batch, Mapping) else batch.to_dict())

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __getitem__(self, name: str) -> Any:
        """Integers are int64, which is all that embeddings and losses take."""
        if isinstance(value := self.values[name], Ragged | RaggedTensor):
            raise SchemaError(f"{name!r} is not padded", "leave pad out of the Feed")
        value = as_tensor(value)
        is_masked = name.endswith("_mask") or f"{name}_mask" in self
        if is_masked and torch.is_tensor(value) and value.shape[1:2] == (0,):
            value = value.new_zeros(len(value), 1, *value.shape[2:])  # Few models take no steps.
        is_integer = torch.is_tensor(value) and not (
            value.is_floating_point() or value.is_complex()
        )
        if not is_integer or value.dtype == torch.bool:
            return value
        is_image = value.dtype == torch.uint8 and value.ndim > 2 and not name.endswith("_ids")
        return value if is_image else value.long()

    def valid(self, name: str, axes: int) -> Tensor:
        """Where a column counts, along its first axes."""
        shape = self[name].shape[:axes]
        if (mask := f"{name}_mask") not in self:
            return torch.ones(shape, dtype=torch.bool)
        found: Tensor = self[mask] != 0
        while found.ndim > len(shape):
            found = found.any(-1)
        return found.reshape(*found.shape, *[1] * (len(shape) - found.ndim)).expand(shape)

    def flags(self, name: str) -> Tensor:
        found: Tensor = (self[name] != 0) & self.valid(name, self[name].ndim)
        return found

    @property
    def is_packed(self) -> bool:
        return POSITIONS in self and SEGMENTS in self


def causal_lm(batch: AnyBatch) -> dict[str, Any]:
    """What a causal model takes, from a batch with `input_ids`: `model(**causal_lm(batch))`.

    Its `labels` are the batch's, or else the tokens. They are -100 in padding, under any mask and
    at each document's start. Packed documents are kept from attending to each other.
    """
    columns = _Columns(batch)
    if TOKENS not in columns or columns[TOKENS].ndim != 2:
        raise SchemaError(
            f"a causal model needs {TOKENS!r} of [N, T], but the batch has {list(columns.values)}",
            "rename the field of tokens",
        )
    tokens, counts = columns[TOKENS].long(), columns.valid(TOKENS, 2)
    flags = [name for name in columns.values if name == ATTENTION or is_loss_mask(name)]
    for name in [*flags, *[LABELS] * (LABELS in columns)]:
        if (shape := columns[name].shape) != tokens.shape:
            raise SchemaError(
                f"{name!r} is {list(shape)}, but {TOKENS!r} is {list(tokens.shape)}",
                "give it a value for each token, unshifted, and the same crop and pad",
            )
        counts = counts & (columns.valid(name, 2) if name == LABELS else columns.flags(name))
    labels = (columns[LABELS].long() if LABELS in columns else tokens).masked_fill(~counts, IGNORED)
    labels[:, :1] = IGNORED
    # A field with classes pads with -1. Padding comes last, where no token attends to it.
    inputs = {TOKENS: tokens.masked_fill(~counts & (tokens < 0), 0), LABELS: labels}
    if columns.is_packed:
        if ATTENTION in columns and ((columns[SEGMENTS] > 0) & ~columns.flags(ATTENTION)).any():
            raise SchemaError(
                f"{ATTENTION!r} shows padding inside packed documents",
                "tokenize without padding before you pack",
            )
        labels[columns[POSITIONS] == 0] = IGNORED
        return inputs | _kept_apart(columns[POSITIONS].long())
    if ATTENTION in columns:
        attends = columns.flags(ATTENTION)
        labels[attends.cumsum(1) == 1] = IGNORED  # After padding on the left.
        inputs[ATTENTION] = attends.long()
    return inputs


def _kept_apart(positions: Tensor) -> dict[str, Any]:
    """Models find the documents by their positions, but only with no attention mask and no cache.

    Flash attention does so only in a batch of one row, so it is given their edges.
    """
    is_start = positions == 0
    is_start[:, :1] = True
    starts = is_start.flatten().nonzero()[:, 0]
    edges = torch.cat([starts, torch.tensor([positions.numel()])]).to(torch.int32)
    longest = int(edges.diff().max()) if len(starts) else 0
    return {
        POSITIONS: positions,
        "use_cache": False,
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def is_packed(inputs: Mapping[str, Any]) -> bool:
    return "cu_seq_lens_q" in inputs and POSITIONS in inputs


@dataclass(frozen=True)
class ModelInputs:
    """The Trainer's default collator, which gives a model the columns that it names.

    Attributes:
        main_input: The field whose mask is the `attention_mask`.
        targets: The fields that the model's loss takes.
    """

    names: Collection[str]
    main_input: str
    is_causal: bool
    targets: Collection[str]

    def __call__(self, batch: AnyBatch) -> dict[str, Any]:
        columns = _Columns(batch)
        if "label" in columns and LABELS not in columns and "label" not in self.names:
            renames = {"label": LABELS, "label_mask": f"{LABELS}_mask"}
            columns.values = {renames.get(name, name): v for name, v in columns.values.items()}
        inputs = {name: columns[name] for name in columns.values if name in self.names}
        if not (self.is_causal or inputs.keys() - {LABELS, *self.targets}):
            raise SchemaError(
                f"the model's forward names no input among {list(columns.values)}",
                f"rename a field to {self.main_input!r}, or give a data_collator",
            )
        if LABELS in inputs and not torch.is_tensor(inputs[LABELS]):
            raise SchemaError(
                "the labels are not numbers", "tokenize them, or give the codes of their classes"
            )
        if self.is_causal:
            inputs.pop(ATTENTION, None)
            return inputs | causal_lm(columns.values)
        if columns.is_packed and SEGMENTS not in self.names:
            raise SchemaError(
                "the rows are packed, and only a causal model can keep their documents apart",
                "give the set as it was before `packed`",
            )
        if LABELS in inputs and f"{LABELS}_mask" not in inputs:
            inputs[LABELS] = _ignoring(inputs[LABELS], columns.valid(LABELS, inputs[LABELS].ndim))
        for name in self.targets:
            is_unmasked = name != LABELS and name in inputs and f"{name}_mask" not in inputs
            if is_unmasked and not columns.valid(name, inputs[name].ndim).all():
                raise SchemaError(
                    f"{name!r} has masked values or padding, which the model's loss would count",
                    "fill them in or filter those rows out, or give a data_collator",
                )
        if (main := self.main_input) in inputs and f"{main}_mask" not in inputs:
            inputs |= self._attending(columns)
        return inputs

    def _attending(self, columns: _Columns) -> dict[str, Tensor]:
        values = columns[self.main_input]
        # Tokens may have further axes, such as the choices of a question.
        attends = columns.valid(self.main_input, values.ndim if self.main_input == TOKENS else 2)
        if ATTENTION in columns:
            attends = columns.flags(ATTENTION)
        elif attends.all():
            return {}
        if attends.ndim > 2 and (attends.any(-1).sum(1) % attends.shape[1]).any():
            raise SchemaError(
                "the rows differ in their number of choices, and the model would weigh the padding",
                "give every row equally many, or use a batch size of 1",
            )
        if ATTENTION not in self.names:
            raise SchemaError(
                f"{self.main_input!r} has padding, but the model takes no {ATTENTION}",
                "crop the field to one length, or give a data_collator",
            )
        if self.main_input == TOKENS:
            values = values.long().masked_fill(~attends, 0)
        return {self.main_input: values, ATTENTION: attends.long()}


def _ignoring(labels: Tensor, valid: Tensor) -> Tensor:
    if not labels.is_floating_point():
        return labels.long().masked_fill(~valid, IGNORED)
    if not valid.all():
        raise SchemaError(
            f"{LABELS!r} are floats with masked values, which the model's loss cannot leave out",
            "filter those rows out, or give a data_collator and a compute_loss_func",
        )
    return labels
