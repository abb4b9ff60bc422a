"""The charts of a sweep: hit rate, TTFT and throughput against a setting that was varied."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kvconform.reports.model import Chart, Series
from kvconform.reports.sweep import SweepPoint, varied_settings
from kvconform.reports.targets import TtftTarget

_Metric = Callable[[SweepPoint], float]
# Ideal hit rates that are within this many percentage points of each other share one line.
_SAME_IDEAL_POINTS = 0.25


def sweep_charts(points: Sequence[SweepPoint], target: TtftTarget | None) -> Iterator[Chart]:
    """Yield the charts of each case in which some setting has several values."""
    points_by_case = defaultdict(list)
    for point in points:
        points_by_case[point.case].append(point)
    for case, own_points in points_by_case.items():
        if varied_settings(own_points):
            yield from _charts(f" on {case}" if len(points_by_case) > 1 else "", own_points, target)


def _ttft(percentile: str) -> _Metric:
    def seconds(point: SweepPoint) -> float:
        run = point.first_run
        if run.is_overloaded:
            return math.nan
        return run.first_token_p50_s if percentile == "p50" else run.first_token_p90_s

    return seconds


def _charts(where: str, points: Sequence[SweepPoint], target: TtftTarget | None) -> Iterator[Chart]:
    """Yield one case's charts.

    The x axis is the first setting with the most values, and each combination of the others is a curve.
    """
    varied = varied_settings(points)
    values_of = {name: list(dict.fromkeys(point.variation[name] for point in points)) for name in varied}
    axis = max(varied, key=lambda name: len(values_of[name]))
    values = values_of[axis]
    is_numeric = all(isinstance(value, int | float) for value in values)
    positions = {value: float(value if is_numeric else index) for index, value in enumerate(values)}
    ticks = {position: str(value) for value, position in positions.items()}
    groups = defaultdict(list)
    for point in sorted(points, key=lambda point: positions[point.variation[axis]]):
        groups[point.settings_text(name for name in varied if name != axis)].append(point)

    def curve(label: str, group: Sequence[SweepPoint], metric: _Metric, is_limit: bool = False) -> Series:
        x = [positions[point.variation[axis]] for point in group]
        return Series(label, list(map(metric, group)), x, dashed=is_limit, shows_points=not is_limit)

    def chart(title: str, unit: str, name: str, metric: _Metric, limits: Sequence[Series] = ()) -> Chart:
        curves = [curve(label or name, group, metric) for label, group in groups.items()]
        return Chart(title, axis, unit, [*curves, *limits], x_ticks=ticks, y_range=(0, None))

    ideals = [
        curve(f"ideal, {label}", group, lambda point: point.ideal_percent, is_limit=True)
        for label, group in groups.items()
    ]
    if all(
        line.x == ideals[0].x and np.allclose(line.y, ideals[0].y, 0, _SAME_IDEAL_POINTS) for line in ideals
    ):
        ideals = [Series("ideal", ideals[0].y, ideals[0].x, dashed=True)]
    yield chart(
        f"Hit rate{where}", "% of the prompt tokens", "hit rate", lambda point: point.hit_percent, ideals
    )

    overloaded = sum(point.first_run.is_overloaded for point in points)
    left_out = ", without the overloaded points" if overloaded else ""
    for percentile in (target.seconds if target else ["p90"]) if overloaded < len(points) else ():
        name = f"TTFT {percentile}"
        ends = [min(ticks), max(ticks)]
        limits = [Series("target", [target.seconds[percentile]] * 2, ends, dashed=True)] if target else []
        yield chart(f"{name}{where}{left_out}", "modelled seconds", name, _ttft(percentile), limits)
    yield chart(
        f"Throughput{where}",
        "requests per modelled second",
        "throughput",
        lambda point: point.first_run.requests / point.first_run.seconds,
    )
