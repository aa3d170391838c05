"""Histograms and class balance, as inline SVG and HTML."""

import math
from collections.abc import Sequence

import numpy as np

from mds.cli.report import words
from mds.cli.report.markup import Content, Markup, tag
from mds.cli.report.tallies import Balance, Numbers

_CLASSES_LISTED = 20
_COMMONEST, _RAREST = 8, 4
_RANK_COLUMNS = 100
_TICK_CHARACTERS = 72


def figure(title: str, note: str, *content: Content) -> Markup:
    return tag("figure", tag("figcaption", tag("b", title), tag("span", note)), content)


def histogram(title: str, numbers: Numbers) -> Markup:
    tally = numbers.histogram
    bins = tally.bins
    is_exact = numbers.is_whole and tally.exponent == 0

    def edge(number: int) -> str:
        return words.measure(numbers, tally.edge(number))

    names = [edge(n) if is_exact else f"{edge(n)} up to {edge(n + 1)}" for n in bins]
    # Ticks fall on multiples of a power of two, as far apart as their labels need.
    most_ticks = max(2, _TICK_CHARACTERS // (4 + max(len(edge(n)) for n in bins)))
    step = 1 << max(0, math.ceil(math.log2(len(bins) / most_ticks)))
    ticks = [(n - bins.start + is_exact / 2, edge(n)) for n in bins if n % step == 0]
    return _columns(title, [tally.counts[n] for n in bins], names, ticks)


def _columns(
    title: str, counts: Sequence[int], names: Sequence[str], ticks: Sequence[tuple[float, str]]
) -> Markup:
    peak = max(counts)
    # One tall column, such as an image's background, would flatten all the others.
    is_peaked = peak > 8 * np.percentile([count for count in counts if count], 90, method="lower")
    heights = np.divide(counts, peak) ** (0.5 if is_peaked else 1)
    bars = [
        tag(
            "rect",
            tag("title", f"{name}: {count:,}"),
            x=position + 0.07,
            width=0.86,
            y=f"{100 - height:.1f}",
            height=f"{height:.1f}",
        )
        for position, (name, count, height) in enumerate(
            zip(names, counts, np.maximum(100 * heights, 1), strict=True)
        )
        if count
    ]
    labels = [tag("span", text, style=f"left:{at / len(counts):.1%}") for at, text in ticks]
    return figure(
        title,
        f"tallest {peak:,}{', square-root scale' if is_peaked else ''}",
        stretched_svg(len(counts), bars, "columns", title),
        tag("div", labels, class_="ticks"),
    )


def stretched_svg(width: int, content: Content, css_class: str, label: str) -> Markup:
    """A drawing of `width` by 100 units that fills whatever room the page gives it."""
    return tag(
        "svg",
        content,
        class_=css_class,
        viewBox=f"0 0 {width} 100",
        preserveAspectRatio="none",
        role="img",
        aria_label=label,
    )


def class_balance(balance: Balance) -> list[Markup]:
    """A bar for each class. Of many, the commonest and the rarest, and the curve of them all."""
    count, peak = len(balance.names), max(int(balance.counts.max(initial=0)), balance.unnamed)

    def bar(name: str, occurrences: int) -> Markup:
        cells = [
            tag("th", name),
            tag("td", tag("i", style=f"width:{occurrences / peak:.1%}"), class_="bar"),
            tag("td", f"{occurrences:,}"),
            tag("td", words.percent(occurrences / balance.total)),
        ]
        return tag("tr", cells)

    def bars(codes: Sequence[int]) -> list[Markup]:
        return [bar(words.class_name(balance.names[c]), int(balance.counts[c])) for c in codes]

    order = balance.commonest_first().tolist()
    if count <= _CLASSES_LISTED:
        rows, curve = bars(range(count)), []
    else:
        gap = tag(
            "tr", tag("td", f"{count - _COMMONEST - _RAREST:,} more", colspan=4), class_="gap"
        )
        rows = [*bars(order[:_COMMONEST]), gap, *bars(order[-_RAREST:])]
        curve = [_ranks(balance, order)] if balance.counts.any() else []
    if balance.unnamed:
        rows.append(bar("(none)", balance.unnamed))
    return [figure("Class balance", "", tag("table", rows, class_="balance")), *curve]


def _ranks(balance: Balance, order: list[int]) -> Markup:
    ranks = np.linspace(0, len(order) - 1, min(len(order), _RANK_COLUMNS)).round().astype(int)
    return _columns(
        "All classes, commonest first",
        [int(balance.counts[order[rank]]) for rank in ranks],
        [f"rank {rank + 1:,}, {words.class_name(balance.names[order[rank]])}" for rank in ranks],
        [(at + 0.5, f"{ranks[at] + 1:,}") for at in (0, len(ranks) // 2, len(ranks) - 1)],
    )
