"""The merge of several sources, as a source."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from mds.base.errors import concerning
from mds.core.field import TimeAxis
from mds.core.merge.attrs import DropAttrs, UnitedAttrs
from mds.core.merge.itemless import resolve_leniently
from mds.core.schema import Schema
from mds.sources.base import Source
from mds.sources.concat import Concat
from mds.sources.memory import no_rows

NO_SOURCES = Schema()
"""The schema of a merge of nothing. It is told by identity from that of a set made empty."""


def merged(
    sources: Sequence[Source],
    *,
    fields: Iterable[str] | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
    drop_attrs: DropAttrs = False,
    names: Sequence[str] | None = None,
) -> Source:
    """Resolve the schema of a merge. No data moves. `names` are the inputs', for messages."""
    fields = None if fields is None else list(fields)
    filled = [(number, source) for number, source in enumerate(sources) if source.length]
    filled = filled or [(0, sources[0] if sources else no_rows(NO_SOURCES))]
    inputs: dict[Schema, str] = {}
    # By identity first: slices of one set share a schema, which is slow to hash with many classes.
    chosen: dict[int, Schema] = {}
    for number, source in filled:
        if id(source.schema) not in chosen:
            name = names[number] if names else source.name or f"input {number}"
            with concerning(name), concerning("fields"):
                schema = source.schema if fields is None else source.schema.only(fields)
            chosen[id(source.schema)] = schema
            inputs.setdefault(schema, name)

    def has_items(schema: Schema, name: str) -> bool:
        owners = (source for _, source in filled if chosen[id(source.schema)] == schema)
        return any(item_count(source, name) for source in owners)

    schema = resolve_leniently(inputs, has_items, time_axis=time_axis, promote=promote)
    attrs = UnitedAttrs(drop_attrs).united_with({s.encoded_attrs: n for s, n in inputs.items()})
    schema = replace(schema, encoded_attrs=attrs.encoded())
    if len(filled) == 1 and (only := filled[0][1]).schema == schema:
        return only
    return Concat([source for _, source in filled], schema)


def item_count(source: Source, name: str) -> int:
    """How many items a ragged field has in all."""
    field = source.schema[name]
    return source.sizes(range(source.length), field.values_key)[field.depth]
