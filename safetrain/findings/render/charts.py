"""The charts of a page. Each is an SVG image in a data URL, where no script can run and nothing can be fetched."""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import pygal
from pygal.style import Style

Points = Sequence[tuple[float, float | None]]

COLOURS = ("#0969da", "#cf222e", "#1a7f37", "#8250df", "#bf8700", "#1b7c83", "#bf3989", "#57606a")
_MOST_POINTS = 300
_STYLE = Style(
    background="white",
    plot_background="white",
    foreground="#424a53",
    foreground_strong="#424a53",
    foreground_subtle="#d0d7de",
    guide_stroke_color="#d0d7de",
    major_guide_stroke_color="#d0d7de",
    colors=COLOURS,
    opacity="1",
    font_family="sans-serif",
    label_font_size=13,
    major_label_font_size=13,
    legend_font_size=13,
    title_font_size=13,
)
_USUAL = {"width": 500, "height": 250, "margin": 12, "js": [], "style": _STYLE, "max_scale": 6, "min_scale": 3}


def curves(series: Mapping[str, Points]) -> str | None:
    """Over steps. The names must be ours, and no user's text."""
    lines = {name: kept for name, points in series.items() if (kept := _thinned(points))}
    if not lines:
        return None
    chart = pygal.XY(
        **_USUAL, show_legend=len(lines) > 1, legend_at_bottom=True, legend_at_bottom_columns=4, margin_bottom=28
    )
    chart.value_formatter = chart.x_value_formatter = _number
    chart.x_labels = _ticks(max(x for points in lines.values() for x, _ in points))
    for name, points in lines.items():
        chart.add(name, points, show_dots=len(points) < 25, dots_size=3, stroke_style={"width": 2})
    return _as_url(chart)


def histogram(edges: Sequence[int], counts: Sequence[int], limit: int | None) -> str:
    """The limit is a red line, unless it is so far off that the bars would vanish."""
    chart = pygal.Histogram(**_USUAL, show_legend=False)
    tallest = max(counts, default=1)
    chart.value_formatter = chart.x_value_formatter = _number
    chart.add("rows", list(zip(counts, edges, edges[1:], strict=False)))
    end = edges[-1]
    if limit and limit <= 8 * end:
        end = max(end, limit)
        chart.add("limit", [(tallest, limit, limit + end / 250)])
    chart.x_labels = _ticks(end)
    return _as_url(chart)


def _ticks(end: float) -> list[int]:
    unit = 10 ** math.floor(math.log10(max(end / 5, 1)))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 7 >= end)
    return list(range(0, int(end) + 1, step))


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _thinned(points: Points) -> list[tuple[float, float]]:
    """A long run is drawn as the means of equal stretches."""
    known = [(x, y) for x, y in points if y is not None and math.isfinite(y)]
    size = math.ceil(len(known) / _MOST_POINTS) or 1
    stretches = (known[at : at + size] for at in range(0, len(known), size))
    return [(part[-1][0], sum(y for _, y in part) / len(part)) for part in stretches]


def _as_url(chart: Any) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(chart.render()).decode()
