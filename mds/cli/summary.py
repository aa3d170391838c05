"""What `mds info` prints, for people and as JSON."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from mds.cli import terminal
from mds.cli.report import words
from mds.cli.report.survey import FieldFigures, Survey
from mds.cli.report.tallies import Balance, Numbers
from mds.cli.terminal import Piece
from mds.core.display import counted, field_cells, format_bytes
from mds.core.dtypes import dtype_name, to_python
from mds.core.schema import Column

_CLASSES_SHOWN = 10
_ATTRS_SHOWN = 20
_ROLE_STYLES = {"feature": "bold cyan", "label": "bold green"}


def show(found: Survey, title: str) -> None:
    storage, attrs = found.storage, found.schema.attrs
    files = f" in {storage.files:,} files" if storage.files > 1 else ""
    sizes = (
        f"{format_bytes(found.memory_bytes)} in memory, {format_bytes(storage.disk_bytes)} on disk"
    )
    number = f", number {found.number:,}" if found.number else ""
    terminal.show((title, "bold"))
    terminal.show_table(
        [
            [
                ("examples", "dim"),
                f"{found.length:,}{', with metadata' * found.schema.has_metadata}",
            ],
            [("size", "dim"), sizes + files],
            [("format", "dim"), str(storage)],
            [("version", "dim"), f"{found.version}{number}"],
        ]
    )
    if found.fields:
        terminal.show()
        terminal.show_table(
            list(map(_row, found.fields)), ["field", "role", "type", "mask", "memory"]
        )
    if details := [row for figures in found.fields for row in _detail_rows(figures)]:
        terminal.show()
        terminal.show_table(details)
    if attrs:
        rows: list[list[Piece]] = [
            [("" if number else "attrs", "dim"), words.clipped(name, 30), words.plain_value(value)]
            for number, (name, value) in enumerate(islice(attrs.items(), _ATTRS_SHOWN))
        ]
        if len(attrs) > len(rows):
            rows.append(["", "…", counted(len(attrs) - len(rows), "more attr")])
        terminal.show()
        terminal.show_table(rows)


def _name(figures: FieldFigures) -> Piece:
    return words.clipped(figures.field.name), _ROLE_STYLES[figures.field.role]


def _row(figures: FieldFigures) -> list[Piece]:
    field = figures.field
    mask = ("none", "dim") if field.mask is None else str(field.mask)
    return [_name(figures), field.role, str(field.column), mask, format_bytes(figures.memory_bytes)]


def _detail_rows(figures: FieldFigures) -> Iterator[list[Piece]]:
    field, balance = figures.field, figures.balance
    details = {
        "options": field_cells(replace(field, classes=None))[-1],
        "lengths": words.lengths(figures),
        "padding": words.padding(figures),
        "classes": words.classes(balance) if balance else "",
        "commonest": _commonest(balance) if balance else "",
    }
    known = [(topic, text) for topic, text in details.items() if text]
    for number, (topic, text) in enumerate(known):
        yield ["" if number else _name(figures), (topic, "dim"), text]


def _commonest(balance: Balance) -> str:
    codes = [code for code in balance.commonest_first()[:_CLASSES_SHOWN] if balance.counts[code]]
    names, counts, total = balance.names, balance.counts, balance.total
    shares = [f"{words.class_name(names[c])} ({words.percent(counts[c] / total)})" for c in codes]
    return ", ".join(shares + ["…"] * (len(balance.names) - balance.unused > len(codes)))


def document(found: Survey) -> dict[str, Any]:
    storage = found.storage
    return {
        "examples": found.length,
        "version": found.version,
        "version_number": found.number,
        "memory_bytes": found.memory_bytes,
        "disk_bytes": storage.disk_bytes,
        "files": storage.files,
        "formats": [{"name": name, "version": version} for name, version in storage.formats],
        "compressions": storage.compressions,
        "has_metadata": found.schema.has_metadata,
        "attrs": found.schema.attrs,
        "fields": list(map(_field_document, found.fields)),
    }


def _field_document(figures: FieldFigures) -> dict[str, Any]:
    def typed(column: Column) -> dict[str, Any]:
        return {"dtype": dtype_name(column.dtype), "shape": [*[None] * column.depth, *column.shape]}

    def spread(lengths: Numbers) -> dict[str, Any]:
        return {"min": lengths.low, "mean": lengths.mean, "max": lengths.high}

    field, balance = figures.field, figures.balance
    return {
        "name": field.name,
        "role": field.role,
        **typed(field.column),
        "mask": field.mask and typed(field.mask),
        "time_axis": field.time_axis,
        "pad_value": to_python(field.pad_value),
        "memory_bytes": figures.memory_bytes,
        "lengths": [spread(level) for level in figures.lengths if level.count],
        "padding": figures.padding,
        "classes": balance
        and {"names": balance.names, "counts": balance.counts.tolist(), "none": balance.unnamed},
    }
