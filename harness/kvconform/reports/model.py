"""The contents of a report, independent of the output format. Every string in a report is plain text."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Table:
    """A titled table of text cells. A table with no rows is not shown."""

    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    in_terminal: bool = True
    key_columns: int = 0
    """The number of columns that name a row. If there are any, a narrow page shows each row as a card."""
    highlighted: Sequence[int] = ()
    """The indices of the rows that a page shows as the answer."""


@dataclass(frozen=True)
class Series:
    """One line, set of markers or set of bars in a chart."""

    label: str
    y: list[float]
    """The values. A line is broken where a value is NaN."""
    x: list[float] | None = None
    """The positions of the values, or None for 0, 1, 2, ... For bars, where each one starts."""
    marker: str | None = None
    """The matplotlib marker for each value, or None to draw a line."""
    steps: bool = False
    dashed: bool = False
    """True for a line that may lie on top of another, so that both stay visible."""
    shows_points: bool = False
    colours: Sequence[str] = ()
    """The colour of each bar, or the one colour of a stacked area. By default, each series has its own."""


@dataclass(frozen=True)
class Chart:
    """A titled chart of one or more series."""

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    log_x: bool = False
    bars: list[str] | None = None
    """The categories of a bar chart, in which the series are drawn side by side. None draws no bars."""
    x_ticks: dict[float, str] | None = None
    """The x positions that get a label, with their labels."""
    y_range: tuple[float, float | None] | None = None
    warmup_x: float = 0
    """The x position at which the warm-up ends. The area before it is shaded."""
    is_stacked: bool = False
    """True to draw the series as areas on top of each other. Each value holds until the next position."""


@dataclass(frozen=True)
class Confirmation:
    """The command with which the user can confirm a fix."""

    command: list[str]

    def __str__(self) -> str:
        return f"To confirm it: {shlex.join(self.command)}"


@dataclass(frozen=True)
class Report:
    """A report, ready to be rendered for a terminal, as Markdown or as HTML.

    Its parts appear in this order: `verdict`, `summary`, `lead`, `findings`, `scope`, `lead_charts`,
    `tables`, `folded`, `notes` and `charts`.
    """

    verdict: str
    good: bool | None
    """True if the verdict is a pass, False if it is not, and None if the report has no verdict."""
    tables: list[Table]
    notes: list[str] = field(default_factory=list)
    charts: dict[str, list[Chart]] = field(default_factory=dict)
    """The charts under each heading."""
    summary: Sequence[str] = ()
    lead: Sequence[Table] = ()
    """The most important tables."""
    findings: Sequence[str | Confirmation] = ()
    scope: Sequence[str] = ()
    """Lines that say what was tested and what was not."""
    lead_charts: dict[str, list[Chart]] = field(default_factory=dict)
    folded: Sequence[Table] = ()
    """Tables that a page collapses. If there are any, it collapses `notes` and `charts` with them."""
    has_small_charts: bool = False
    """True for charts that fit a phone's width at full size, and stand three abreast on a wide page."""


FOLD_TITLE = "The other cases, and all other changes"
_MAX_POINTS = 400


def distribution(label: str, samples: ArrayLike, dashed: bool = False) -> Series:
    """Return the cumulative distribution of the samples, as the percentage at or under each value."""
    ordered = np.sort(samples)
    values = np.unique(ordered[:: -(len(ordered) // _MAX_POINTS + 1)])
    shares = 100 * ordered.searchsorted(values, "right") / max(len(ordered), 1)
    return Series(label, shares.tolist(), values.tolist(), steps=True, dashed=dashed)
