"""Rendering a report as one self-contained HTML file, with no scripts and no external resources."""

import base64
import io
import warnings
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


def _draw(axes: Axes, series: Series) -> Line2D:
    style: dict[str, Any]
    if series.marker:
        style = {"marker": series.marker, "linestyle": "none", **_MARKER_STYLES[series.marker]}
    else:
        style = {
            "drawstyle": "steps-post" if series.steps else "default",
            "linestyle": "--" if series.dashed else "-",
            "marker": "o" if series.shows_points else None,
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
        axes.barh(np.arange(len(names)) + index * height, series.y, height)
        for index, series in enumerate(chart.series)
    ]


def _image(chart: Chart) -> str:
    """Draw a chart, and return it as an SVG data URL."""
    # Labels can hold users' file names, which must not be read as TeX.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9, "svg.hashsalt": "kvconform"}):
        figure = Figure(figsize=(6.2, max(2.9, 0.3 * len(chart.bars or ()) + 1)), layout="constrained")
        axes = figure.subplots()
        lines = (
            _draw_bars(axes, chart, chart.bars)
            if chart.bars
            else [_draw(axes, series) for series in chart.series]
        )
        if chart.log_x and any(x > 0 for series in chart.series for x in series.x or ()):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
            low, high = axes.get_xlim()
            axes.xaxis.set_minor_formatter(lambda value, _: f"{value:,.6g}" if high < 8 * low else "")
        if chart.x_ticks:
            axes.set_xticks(
                range(len(chart.x_ticks)), [replace_unprintable(name)[-24:] for name in chart.x_ticks]
            )
        if chart.y_range:
            low, top = chart.y_range
            axes.set_ylim(low, 1.04 * (top or axes.get_ylim()[1]))
        if chart.warmup_x:
            axes.axvspan(0, chart.warmup_x, color="#eef2f6", zorder=0)
            axes.text(0, 0.97, " warm-up", transform=axes.get_xaxis_transform(), va="top", color="#4a5666")
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        labels = [replace_unprintable(series.label)[-40:] for series in chart.series]
        figure.legend(
            lines, labels, loc="outside upper left", ncols=3 if len(labels) > 4 else 4, frameon=False
        )
        svg = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # The page's headings show the full names.
            figure.savefig(svg, format="svg", dpi=160, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def html(report: Report) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    return environment.get_template("page.html").render(report=report, image=_image, fold_title=FOLD_TITLE)
