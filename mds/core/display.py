"""Sets, sizes and rows as text to show."""

import html
import re

from mds.core.dtypes import to_python
from mds.core.schema import FieldSchema, Schema

_FIELDS_SHOWN = 40


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def natural_order(name: object) -> tuple[list[int | str], str]:
    """A sort key by which 2 comes before 10."""
    pieces = re.split(r"([0-9]{1,18})", str(name))
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], str(name)


def format_bytes(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB", "TB", "PB"):  # noqa: B007 (the last unit reached is the answer)
        size /= 1000
        if size < 1000:
            break
    return f"{size:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_rows(ranges: list[range], most: int = 8) -> str:
    """Such as "rows 3, 10-19", with both ends included."""
    spans = [f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in ranges[:most]]
    more = f" and {len(ranges) - most} more ranges" if len(ranges) > most else ""
    return f"row{'' if sum(map(len, ranges)) == 1 else 's'} {', '.join(spans)}{more}"


def field_cells(field: FieldSchema) -> list[str]:
    """A field as a row of a table: role, name, type, mask, options."""
    options = []
    if field.time_axis is not None:
        options.append(f"time_axis={field.time_axis}")
    if field.pad_bytes is not None:
        options.append(f"pad_value={to_python(field.pad_value)!r}")
    if field.classes is not None:
        options.append(f"{len(field.classes):,} class{'' if len(field.classes) == 1 else 'es'}")
    mask = "no mask" if field.mask is None else f"mask {field.mask}"
    return [field.role, printable(field.name), str(field.column), mask, ", ".join(options)]


def headline(title: str, schema: Schema, length: int) -> str:
    extras = ["metadata"] if schema.has_metadata else []
    if attrs := schema.attrs:
        extras.append(counted(len(attrs), "attr"))
    return ", ".join([f"{title}: {counted(length, 'example')}", *extras])


def summary(title: str, schema: Schema, length: int) -> str:
    rows = [field_cells(field) for field in schema.fields[:_FIELDS_SHOWN]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(schema) > _FIELDS_SHOWN:
        lines.append(f"  {_more_fields(schema)}")
    return "\n".join([headline(title, schema, length), *lines])


def summary_html(title: str, schema: Schema, length: int) -> str:
    def row(tag: str, cells: list[str]) -> str:
        texts = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(texts)}</tr>"

    rows = [row("td", field_cells(field)) for field in schema.fields[:_FIELDS_SHOWN]]
    if len(schema) > _FIELDS_SHOWN:
        rows.append(row("td", ["", _more_fields(schema)]))
    # The classes stop notebooks from reading dollar signs in names as mathematics.
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f'<caption style="text-align:left">{html.escape(headline(title, schema, length))}</caption>'
        f"<thead>{row('th', ['role', 'field', 'type', 'mask', 'options'])}</thead>"
        f"<tbody>{''.join(rows)}</tbody></table>"
    )


def _more_fields(schema: Schema) -> str:
    return f"and {counted(len(schema) - _FIELDS_SHOWN, 'more field')}"
