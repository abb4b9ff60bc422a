"""Rendering a report as one self-contained HTML file, with no scripts and no external resources."""

import base64
import io
import textwrap
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from kvconform.reports.model import FOLD_TITLE, Chart, Report, Series
from kvconform.reports.text import replace_unprintable

_MARKER_STYLES: dict[str, dict[str, object]] = {
    "o": {"markersize": 6, "markerfacecolor": "none", "color": "#8fa8c4"},
    ".": {"markersize": 4, "color": "#12355b"},
    "x": {"markersize": 7, "color": "#c62828"},
}
_MAX_VECTOR_POINTS = 1000
_WIDTH_INCHES, _SMALL_WIDTH_INCHES = 6.2, 3.9
_LINE_INCHES = 0.19
_CHARACTERS_PER_INCH = 13
# A legend's entry takes this many characters' width for its line and its spacing.
_HANDLE_CHARACTERS = 8
# matplotlib has ten colours, so each further ten curves get another marker.
_COLOURS, _CURVE_MARKERS = 10, "os^Dv"


def _draw(axes: Axes, series: Series, number: int) -> Line2D:
    style: dict[str, Any]
    if series.marker:
        style = {"marker": series.marker, "linestyle": "none", **_MARKER_STYLES[series.marker]}
    else:
        style = {
            "drawstyle": "steps-post" if series.steps else "default",
            "linestyle": "--" if series.dashed else "-",
            "marker": _CURVE_MARKERS[number // _COLOURS % len(_CURVE_MARKERS)]
            if series.shows_points
            else None,
        }
        is_drawn = np.isfinite([np.nan, *series.y, np.nan])
        # A value between two gaps has no line segment, so it needs a marker to be visible.
        if not series.shows_points and (alone := is_drawn[1:-1] & ~is_drawn[:-2] & ~is_drawn[2:]).any():
            style |= {"marker": ".", "markevery": alone.tolist()}
    x = series.x or range(len(series.y))
    return axes.plot(x, series.y, rasterized=len(x) > _MAX_VECTOR_POINTS, **style)[0]


def _draw_bars(axes: Axes, chart: Chart, names: list[str]) -> list[Any]:
    height = 0.8 / len(chart.series)
    axes.set_yticks(
        np.arange(len(names)) + 0.4 - height / 2, [replace_unprintable(name)[-40:] for name in names]
    )
    axes.invert_yaxis()
    return [
        axes.barh(
            np.arange(len(names)) + index * height, series.y, height, series.x, color=series.colours or None
        )
        for index, series in enumerate(chart.series)
    ]


def _draw_all(axes: Axes, chart: Chart) -> list[Any]:
    """Draw a chart's series, and return what stands for each in the legend."""
    if chart.bars:
        return _draw_bars(axes, chart, chart.bars)
    if not chart.is_stacked:
        return [_draw(axes, series, number) for number, series in enumerate(chart.series)]
    axes.margins(x=0)
    colours = [series.colours[0] for series in chart.series]
    return axes.stackplot(
        chart.series[0].x or [], [one.y for one in chart.series], colors=colours, step="post"
    )


def _wrapped(text: str, characters: int) -> str:
    return textwrap.fill(replace_unprintable(text), characters, break_on_hyphens=False)


def _legend_layout(chart: Chart, width: float) -> tuple[list[str], int]:
    """Return the legend's whole labels, wrapped to the chart's width, and its number of columns."""
    characters = int(width * _CHARACTERS_PER_INCH)
    labels = [_wrapped(series.label, characters - _HANDLE_CHARACTERS) for series in chart.series]
    return labels, max(characters // (max(map(len, labels), default=0) + _HANDLE_CHARACTERS), 1)


def _label_x_ticks(axes: Axes, ticks: dict[float, str], width: float) -> None:
    """Label the given x positions, leaving out a number that would overlap the one before it."""
    characters = int(0.8 * width * _CHARACTERS_PER_INCH)
    low, high = min(ticks), max(ticks)
    axes.set_xlim(low - 0.08 * (high - low), high + 0.08 * (high - low))
    if sorted(ticks) == list(range(len(ticks))):
        room = characters // len(ticks)
        if room < max(map(len, ticks.values())) and room < _HANDLE_CHARACTERS:
            axes.set_xticks(list(ticks), [_wrapped(label, 16) for label in ticks.values()], rotation=90)
        else:
            axes.set_xticks(list(ticks), [_wrapped(label, room) for label in ticks.values()])
        return
    shown = [low]
    for position in sorted(ticks)[1:]:
        if (position - shown[-1]) / (high - low) * characters > len(ticks[position]) + 1:
            shown.append(position)
    axes.set_xticks(shown, [ticks[position] for position in shown])


def _image(chart: Chart, width: float) -> str:
    """Draw a chart that is `width` inches wide, and return it as an SVG data URL."""
    labels, columns = _legend_layout(chart, width)
    legend_lines = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    height = max(2.9, 0.3 * len(chart.bars or ()) + 1) + _LINE_INCHES * (legend_lines - 1)
    # Labels can hold users' file names, which must not be read as TeX.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9, "svg.hashsalt": "kvconform"}):
        figure = Figure(figsize=(width, height), layout="constrained")
        axes = figure.subplots()
        lines = _draw_all(axes, chart)
        if chart.log_x and any(x > 0 for series in chart.series for x in series.x or ()):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
            low, high = axes.get_xlim()
            axes.xaxis.set_minor_formatter(lambda value, _: f"{value:,.6g}" if high < 8 * low else "")
        if chart.x_ticks:
            _label_x_ticks(axes, chart.x_ticks, width)
        if chart.y_range:
            low, top = chart.y_range
            axes.set_ylim(low, 1.04 * (top or axes.get_ylim()[1]))
        if chart.warmup_x:
            axes.axvspan(0, chart.warmup_x, color="#eef2f6", zorder=0)
            axes.text(0, 0.97, " warm-up", transform=axes.get_xaxis_transform(), va="top", color="#4a5666")
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if any(labels):
            figure.legend(lines, labels, loc="outside upper left", ncols=columns, frameon=False)
        svg = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # The page's headings show the full names.
            figure.savefig(svg, format="svg", dpi=160, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def html(report: Report) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    image = partial(_image, width=_SMALL_WIDTH_INCHES if report.has_small_charts else _WIDTH_INCHES)
    return environment.get_template("page.html").render(report=report, image=image, fold_title=FOLD_TITLE)
