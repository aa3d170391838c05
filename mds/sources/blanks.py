"""Rows that stand for nothing."""

from dataclasses import replace

import numpy as np

from mds.core import ragged
from mds.core.dtypes import BOOL
from mds.core.schema import Column, Schema
from mds.sources.base import Source, Table
from mds.sources.concat import Concat
from mds.sources.memory import blank_rows, holding, no_rows


def with_blank_row(source: Source) -> Source:
    """The source with a mask on every field, and then one row in which each is zero."""
    fields = tuple(replace(f, mask=f.mask or Column(BOOL, ())) for f in source.schema.fields)
    arrays = Table()
    for field in fields:
        assert field.mask is not None
        dtype, shape, depth = field.mask
        arrays[field.values_key] = blank_rows(field, 1)
        no_steps = ragged.wrap(np.zeros(0, dtype), np.zeros(2, np.int64))
        arrays[field.mask_key] = no_steps if depth else np.zeros((1, *shape), dtype)
    schema, blank = replace(source.schema, fields=fields), holding(Schema(fields), 1, arrays)
    return Concat([source if source.length else no_rows(schema), blank], schema)
