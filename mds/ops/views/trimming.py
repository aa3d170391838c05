"""`ds.trim_classes`: a set without the classes that no row has."""

from typing import NamedTuple

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core import ragged
from mds.core.changes import Recode
from mds.core.masks import names_a_class, valid_items
from mds.core.schema import FieldSchema
from mds.sources.base import Source
from mds.sources.merging import Converted
from mds.sources.rewritten import Rewritten
from mds.sources.streaming import portions


class _Used(NamedTuple):
    valid: set[str | int]
    masked: set[str | int]


def trimmed(source: Source, names: list[str] | None, progress: Progress | None) -> Source:
    """A field is recoded as in a merge, which a version or a view can refer to.

    That cannot clear a code under a mask. So if a class is only there, the field is computed.
    """
    with concerning("fields"):
        fields = source.schema.only(names).fields if names is not None else source.schema.fields
        for field in fields if names else ():
            if field.classes is None:
                raise SchemaError(f"field {field.name!r} has no classes", "leave it out")
    fields = tuple(field for field in fields if field.classes is not None)
    with Meter(progress, source.length * len(fields)) as meter:
        used = {field: _used_classes(source, field, meter) for field in fields}
    kept = {field: field.with_only_classes(each.valid) for field, each in used.items()}
    changes = {
        old.values_key: Recode(old.classes_with_unnamed_pad(used[old].valid), new)
        for old, new in kept.items()
        if not used[old].masked.issubset(new.classes or ())
    }
    if changes:
        cleared = [new for new in kept.values() if new.values_key in changes]
        source = Rewritten(source, source.schema.with_fields(cleared), changes)
    schema = source.schema.with_fields(kept.values())
    return source if schema == source.schema else Converted(source, schema)


def _used_classes(source: Source, field: FieldSchema, meter: Meter) -> _Used:
    classes = field.classes or ()
    keys = [field.values_key, field.mask_key] if field.mask else [field.values_key]
    is_used = np.zeros((2, len(classes)), np.bool_)
    for rows in meter.counting(portions(source, keys)):
        table = source.take(rows, keys)
        valid = valid_items(field, table[field.values_key], table.get(field.mask_key))
        codes = ragged.unnest(table[field.values_key])[1]
        is_named = names_a_class(codes, classes)
        is_valid = np.broadcast_to(True if valid is None else valid, codes.shape)
        is_used[0, codes[is_named & is_valid]] = is_used[1, codes[is_named & ~is_valid]] = True
    return _Used(*({classes[code] for code in np.flatnonzero(each)} for each in is_used))
