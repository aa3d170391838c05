"""The report: one page that needs nothing else, and runs nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from mds.base.progress import Progress
from mds.cli.report import charts, words
from mds.cli.report.examples import Entry, entries, metadata_text
from mds.cli.report.markup import Content, Markup, tag
from mds.cli.report.media import Media
from mds.cli.report.pictures import Form, form_of, picture
from mds.cli.report.survey import FieldFigures, Survey, survey
from mds.cli.report.tallies import Numbers
from mds.core.display import counted, field_cells, format_bytes
from mds.core.dtypes import BYTES, INT64, Ints, kind
from mds.core.rows import as_array
from mds.core.schema import Column
from mds.ops.selecting import sorted_rows
from mds.sources.base import Source

_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_FIELDS_CHARTED = 50
_FIELDS_IN_EXAMPLES = 12
_FINDINGS_SHOWN = 20
_ATTRS_SHOWN = 100
_IMAGE_EXAMPLES, _OTHER_EXAMPLES = 12, 6
_MEASURED = {
    "c": "Magnitudes",
    "U": "Text lengths",
    "S": "Text lengths",
    "T": "Text lengths",
    "O": "Sizes in bytes",
}


@dataclass(frozen=True)
class Choice:
    """Which examples to show: by default, a few that are evenly spaced."""

    count: int | None = None
    sort: str | None = None
    ascending: bool = False


def render(
    source: Source, title: str, progress: Progress | None = None, choice: Choice | None = None
) -> str:
    """Read all of `source` once, and describe it."""
    choice, order = choice or Choice(), None
    if choice.sort is not None:
        order = as_array(sorted_rows(source, choice.sort, not choice.ascending, None))
    found = survey(source, with_values=True, progress=progress)
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),  # Or a browser asks for an icon.
        tag("title", title),
        tag("style", Markup(files(__package__).joinpath("page.css").read_text("utf-8"))),
    ]
    body = [
        _header(found, title),
        _section("Worth a look", "", _findings(found)),
        _section("Schema", "", _schema(found)),
        _examples(source, found, choice, order),
        _section(
            "Fields",
            f"Masked values are left out.{_cut_note(len(found.fields), _FIELDS_CHARTED)}",
            [_field(*each) for each in enumerate(found.fields[:_FIELDS_CHARTED]) if found.length],
        ),
        _attrs(found),
    ]
    page = tag("html", tag("head", head), tag("body", tag("main", body)), lang="en")
    return f"<!doctype html>\n{page}\n"


def _section(title: str, note: str, content: Sequence[Markup]) -> Markup | None:
    heading = tag("header", tag("h2", title), tag("p", note))
    return tag("section", heading, content, id=title.split()[-1].lower()) if content else None


def _cut_note(count: int, most: int, noun: str = "field") -> str:
    return f" The first {most} of {counted(count, noun)}." if count > most else ""


def _facts(facts: dict[str, Content], css_class: str) -> Markup:
    pairs = (tag("div", tag("dt", name), tag("dd", fact)) for name, fact in facts.items() if fact)
    return tag("dl", pairs, class_=css_class)


def _header(found: Survey, title: str) -> Markup:
    storage = found.storage
    facts: dict[str, Content] = {
        "Examples": f"{found.length:,}",
        "Fields": f"{len(found.fields):,}",
        "In memory": format_bytes(found.memory_bytes),
        "On disk": format_bytes(storage.disk_bytes),
    }
    held = f"{counted(storage.files, 'file')}: " if storage.files > 1 else ""
    heading = tag("h1", title), tag("p", f"{held}{storage}")
    return tag("header", heading, _facts(facts, "tiles"), class_="top")


def _findings(found: Survey) -> list[Markup]:
    findings = [
        tag("li", tag("b", words.clipped(figures.field.name)), f" {finding}")
        for figures in found.fields
        for finding in _oddities(figures)
    ]
    if len(findings) > _FINDINGS_SHOWN:
        findings[_FINDINGS_SHOWN:] = [tag("li", f"and {len(findings) - _FINDINGS_SHOWN:,} more")]
    return [tag("ul", findings, class_="findings")] if findings else []


def _oddities(figures: FieldFigures) -> Iterator[str]:
    values, balance = figures.values, figures.balance
    if values and values.nans:
        yield f"holds {values.nans:,} {_nan_name(values)}."
    if values and values.infinities:
        yield f"holds {counted(values.infinities, 'infinite value')}."
    if values and values.count > 1 and values.low == values.high and kind(values.dtype) in "biuf":
        where = " where it is finite" if values.nans or values.infinities else ""
        yield f"is always {words.span(values)}{where}."
    if balance and balance.total and balance.unused:
        yield f"never uses {balance.unused:,} of its {len(balance.names):,} classes."
    if figures.lengths and figures.lengths[0].low == 0:
        yield "has examples of length 0."
    if (figures.masked_out or 0) > 0.5:
        yield f"is {words.percent(figures.masked_out or 0)} masked out."


def _nan_name(values: Numbers) -> str:
    return "NaT" if kind(values.dtype) in "mM" else "NaN"


def _schema(found: Survey) -> list[Markup]:
    def row(number: int, figures: FieldFigures) -> Markup:
        role, name, column, mask, options = field_cells(figures.field)
        values, name = figures.values, words.clipped(name)
        is_charted = found.length and number < _FIELDS_CHARTED
        is_number = values and kind(values.dtype) not in _MEASURED
        cells = [
            tag("th", tag("a", name, href=f"#field-{number}") if is_charted else name),
            tag("td", tag("span", role, class_=f"role {role}")),
            tag("td", tag("code", column)),
            tag("td", tag("code", mask.removeprefix("mask ")) if figures.field.mask else ""),
            tag("td", words.clipped(options, 100)),
            tag("td", words.span(values) if values and is_number else ""),
            tag(
                "td",
                f"{values.nans:,}" if values and kind(values.dtype) in "fcmM" else "",
                class_="number",
            ),
            tag("td", format_bytes(figures.memory_bytes), class_="number"),
        ]
        return tag("tr", cells)

    titles = [tag("th", title) for title in ("Field", "Role", "Type", "Mask", "Options", "Range")]
    titles += [tag("th", title, class_="number") for title in ("NaN", "In memory")]
    rows = [row(number, figures) for number, figures in enumerate(found.fields)]
    table = tag("table", tag("thead", tag("tr", titles)), tag("tbody", rows), class_="listing")
    return [tag("div", table, class_="card scrolls")] if rows else []


def _field(number: int, figures: FieldFigures) -> Markup:
    field, values, balance = figures.field, figures.values, figures.balance
    facts: dict[str, Content] = {
        "Lengths": words.lengths(figures),
        "Padding": words.padding(figures),
        "Classes": words.classes(balance) if balance else "",
    }
    drawn = charts.class_balance(balance) if balance and balance.total else []
    if values and not balance:
        measured = _MEASURED.get(kind(field.dtype), "Values")
        facts |= _value_facts(values, measured)
        if values.count and values.low < values.high:
            drawn.append(charts.histogram(measured, values))
    for level, lengths in enumerate(figures.lengths):
        if lengths.count and lengths.low < lengths.high:
            title = f"Lengths at level {level + 1}" if field.depth > 1 else "Lengths"
            drawn.append(charts.histogram(title, lengths))
    heading = [
        tag("h3", words.clipped(field.name, 200)),
        tag("span", field.role, class_="role"),
        tag("code", str(field.column)),
    ]
    return tag(
        "article",
        tag("header", heading),
        _facts(facts, "facts"),
        tag("div", drawn, class_="charts"),
        class_=f"card field {field.role}",
        id=f"field-{number}",
    )


def _value_facts(values: Numbers, measured: str) -> dict[str, Content]:
    facts: dict[str, Content] = {measured: words.span(values) or "none"}
    family = kind(values.dtype)
    if values.count and family not in "mM":
        facts["Mean"] = words.measure(values, values.mean)
        facts["Std. dev."] = words.measure(values, values.deviation)
    if family in "fcmM":
        facts[_nan_name(values)] = f"{values.nans:,}"
    if family in "fc":
        facts["Infinite"] = f"{values.infinities:,}"
    return facts


def _examples(source: Source, found: Survey, choice: Choice, order: Ints | None) -> Markup | None:
    shown = sorted(found.fields, key=lambda each: each.field.name != choice.sort)
    shown = shown[:_FIELDS_IN_EXAMPLES]
    longest = {each.field.name: each.lengths[0].high or 0 for each in shown if each.field.depth}
    forms = {
        each.field.name: form_of(each.field, longest.get(each.field.name, 0)) for each in shown
    }
    has_images = Form.IMAGE in forms.values() or any(each.field.dtype == BYTES for each in shown)
    is_gallery = has_images and {*forms.values()} <= {Form.IMAGE, Form.TEXT}
    count = min(found.length, choice.count or (_IMAGE_EXAMPLES if is_gallery else _OTHER_EXAMPLES))
    if order is None:
        rows = np.linspace(0, found.length - 1, count).round().astype(np.int64)
        note = "Evenly spaced rows."
    else:
        rows, end = order[:count], "lowest" if choice.ascending else "highest"
        note = f"The rows with the {end} {words.clipped(str(choice.sort))}."
    for name in longest:
        longest[name] = int(source.lengths(rows, found.schema[name].values_key)[0].max(initial=0))

    media = Media()

    def described(entry: Entry, row: int) -> Markup:
        name = entry.field.name
        played = media.of(entry, _rate(source, name, row))
        if forms[name] is Form.TEXT or not entry.values.size:
            line = _line(name, str(entry))
            return tag("div", played, line) if played else line
        drawing = picture(entry, forms[name], longest.get(name, 0))
        return tag("div", drawing, played, _line(name, entry.shape))

    def card(row: int) -> Markup:
        fields = tuple(each.field for each in shown)
        lines = [described(entry, row) for entry in entries(source, row, fields)]
        if found.schema.has_metadata:
            lines.append(_line("metadata", metadata_text(source, row)))
        return tag("article", tag("h3", f"Row {row:,}"), lines, class_="card example")

    if any(form is not Form.TEXT for form in forms.values()):
        note += " Each picture has its own scale. Masked values are hatched; NaN and ±∞ are cyan."
    cards = tag("div", map(card, rows.tolist()), class_="gallery" if is_gallery else "examples")
    note = " ".join([note, *media.notes]) + _cut_note(len(found.fields), _FIELDS_IN_EXAMPLES)
    return _section("Examples", note, [cards] if count else [])


def _rate(source: Source, name: str, row: int) -> int | None:
    """The sample rate of a field of decoded audio, which its size field has."""
    field = source.schema.by_role[None].get(f"{name}.rate")
    if not field or field.column != Column(INT64, ()):
        return None
    rate = int(source.take_decoded(range(row, row + 1), field.values_key)[0])
    return rate if 0 < rate < 1 << 30 else None


def _line(name: str, text: str) -> Markup:
    return tag("p", tag("span", words.clipped(name)), tag("code", text))


def _attrs(found: Survey) -> Markup | None:
    attrs = found.schema.attrs
    rows = [
        tag("tr", tag("th", words.clipped(name)), tag("td", tag("code", words.plain_value(value))))
        for name, value in list(attrs.items())[:_ATTRS_SHOWN]
    ]
    table = tag("div", tag("table", rows, class_="listing attrs"), class_="card scrolls")
    return _section("Attrs", _cut_note(len(attrs), _ATTRS_SHOWN, "attr"), [table] if rows else [])
