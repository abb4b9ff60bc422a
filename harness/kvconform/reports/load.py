"""Cases under load: their table, their charts, and what `simulate` prints."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import to_builtins

from kvconform.records.load import LoadMetrics, LoadRecord, Timeline
from kvconform.records.record import CaseRecord
from kvconform.reports.model import Chart, Series, Table
from kvconform.support.documents import Document

OVERLOADED = "overloaded"
_TIME = "modelled seconds"
_HELPFUL_SHARE = 0.1  # of what the GPU's cache loses
_NEGLIGIBLE_SHARE = 0.01  # of the prompts
_LEAST_TIER_RATIO = 1.25
# A timeline is sampled only while an engine works. A pause counts as a gap if it is over both of these.
_GAP_SHARE, _GAP_STEPS = 0.025, 4


@dataclass(frozen=True)
class SweepPoint:
    """One case, or one variation of it, that ran to its end."""

    case: str
    variation: Mapping[str, str | int | float]
    record: CaseRecord

    @property
    def name(self) -> str:
        return ", ".join([self.case, *(f"{name} {value}" for name, value in self.variation.items())])

    @property
    def load(self) -> LoadRecord:
        assert self.record.load
        return self.record.load

    @property
    def first(self) -> LoadMetrics:
        return self.load.runs[0]

    @property
    def hit_percent(self) -> float:
        return 100 * self.first.hit_tokens / self.first.prompt_tokens

    @property
    def tier_tokens(self) -> int | None:
        tiers = self.record.layout.tiers if self.record.layout else ()
        return tiers[0].chunk_size * (tiers[0].num_chunks or 0) if tiers else None

    @property
    def ideal_percent(self) -> float:
        return 100 * (self.record.ideal_hit_tokens or 0) / self.first.prompt_tokens


def points_in(cases: Mapping[str, CaseRecord]) -> list[SweepPoint]:
    return [SweepPoint(name, {}, case) for name, case in cases.items() if case.load]


def seconds_text(seconds: float) -> str:
    return f"{seconds:,.{3 if seconds < 0.1 else 2 if seconds < 10 else 1}f} s"


def load_table(points: list[SweepPoint]) -> Table:
    def row(point: SweepPoint) -> tuple[str, ...]:
        run = point.first
        waits = " / ".join(map(seconds_text, (run.first_token_p50_s, run.first_token_p90_s)))
        return (
            point.name,
            f"{point.hit_percent:.1f}%",
            f"{point.ideal_percent:.1f}%",
            f"{run.prompt_tokens - run.hit_tokens if run.prefill_tokens is None else run.prefill_tokens:,}",
            f"{run.preemptions:,}",
            f"{run.requests / run.seconds:,.2f}",
            f"{run.output_tokens / run.seconds:,.0f}",
            OVERLOADED if run.is_overloaded else waits,
        )

    columns = (
        "Case",
        "Hit rate",
        "Ideal",
        "Prefill",
        "Preemptions",
        "Req/s",
        "Out tok/s",
        "First token, p50 / p90",
    )
    return Table("Under load (times and rates are modelled)", columns, list(map(row, points)))


def tier_table(points: list[SweepPoint]) -> Table:
    def row(point: SweepPoint) -> tuple[str, ...]:
        run, layout = point.first, point.record.layout
        assert layout
        own = run.hit_tokens - run.tier_hit_tokens
        return (
            point.name,
            *(f"{tokens:,}" if tokens else "" for tokens in (layout.capacity_tokens, point.tier_tokens)),
            *(f"{tokens / run.prompt_tokens:.1%}" for tokens in (own, run.tier_hit_tokens)),
            f"{run.disk_tokens:,}",
        )

    columns = ("Case", "GPU's tokens", "Tier's tokens", "GPU's hits", "Tier's hits", "Tokens from disk")
    return Table("Hits by tier", columns, [row(point) for point in points if point.tier_tokens])


def pool_table(points: list[SweepPoint]) -> Table:
    rows = [
        (
            point.name,
            *(
                f"{tokens / point.first.prompt_tokens:.1%}"
                for tokens in (
                    point.first.hit_tokens,
                    pool.hit_tokens,
                    pool.pulled_tokens,
                    pool.cached_tokens,
                )
            ),
        )
        for point in points
        if (pool := point.first.decode_pool)
    ]
    columns = ("Case", "Prefill's hits", "Decode's own hits", "Pulled from prefill", "Decode's cached_tokens")
    return Table("The two pools", columns, rows)


def load_tables(points: list[SweepPoint]) -> list[Table]:
    return [table for make in (load_table, tier_table, pool_table) if (table := make(points)).rows]


def _why_its_tier_is_idle(point: SweepPoint) -> str | None:
    layout, run = point.record.layout, point.first
    lost = (point.record.ideal_hit_tokens or 0) - (run.hit_tokens - run.tier_hit_tokens)
    if not (layout and point.tier_tokens) or run.tier_hit_tokens > _HELPFUL_SHARE * max(lost, 0):
        return None
    if lost <= _NEGLIGIBLE_SHARE * run.prompt_tokens:
        return "is not needed: the GPU's cache has nearly all that can be reused."
    if point.tier_tokens > _LEAST_TIER_RATIO * (layout.capacity_tokens or 0):
        return "hardly helps. Try other sizes, with --vary=--kv-offloading-size=GIB,GIB."
    return (
        f"is too small to help. It holds {point.tier_tokens:,} tokens beside the GPU's "
        f"{layout.capacity_tokens:,}, and most of them are copies of those."
    )


def load_notes(points: list[SweepPoint]) -> Iterator[str]:
    for point in points:
        if why := _why_its_tier_is_idle(point):
            yield f"The tier of {point.name} {why}"
        if point.first.is_overloaded:
            yield (
                f"{point.name} is overloaded: its queue grew to {max(point.load.timeline.waiting):,} "
                "requests and had not drained, so it has no steady time to the first token. "
                "Add replicas, or lower load.speedup."
            )


def as_json(point: SweepPoint) -> Document:
    run, layout = point.first, point.record.layout
    assert point.record.hits
    assert layout
    waits = {"p50": run.first_token_p50_s, "p90": run.first_token_p90_s}
    return {
        "case": point.case,
        "vary": dict(point.variation),
        "seed": run.seed,
        "requests": run.requests,
        "prompt_tokens": run.prompt_tokens,
        "hit_tokens": run.hit_tokens,
        "ideal_hit_tokens": point.record.ideal_hit_tokens,
        "per_request": point.record.hits.observed,
        "output_tokens": run.output_tokens,
        "prefill_tokens": run.prefill_tokens,
        "recomputed_tokens": run.recomputed_tokens,
        "preemptions": run.preemptions,
        "cache_tokens": layout.capacity_tokens,
        "tier_tokens": point.tier_tokens,
        "tier_hit_tokens": run.tier_hit_tokens,
        "disk_tokens": run.disk_tokens,
        "decode_pool": to_builtins(run.decode_pool),
        "times": "modelled",
        "overloaded": run.is_overloaded,
        "ttft_s": dict.fromkeys(waits) if run.is_overloaded else waits,
        "duration_s": run.seconds,
        "gpu_s": run.gpu_work_seconds,
        "gpu_busy_s": run.gpu_seconds,
        "requests_per_s": run.requests / run.seconds,
    }


def _over_time(label: str, line: Timeline, values: Sequence[float | None], dashed: bool) -> Series:
    """Return a line that is broken where it has no value, and where the engines were idle for long."""
    steps = np.diff(line.seconds)
    gap_s = (
        max(_GAP_SHARE * line.seconds[-1], _GAP_STEPS * float(np.median(steps))) if len(steps) else math.inf
    )
    x, y = [], []
    for place, (time, value) in enumerate(zip(line.seconds, values, strict=True)):
        if place and steps[place - 1] > gap_s:
            x.append(time)
            y.append(math.nan)
        x.append(time)
        y.append(math.nan if value is None else value)
    return Series(label, y, x, dashed=dashed)


def timeline_charts(name: str, sides: Mapping[str, LoadRecord]) -> list[Chart]:
    """`sides` has one run under no label, or several under theirs. `name` begins with "on"."""
    hits, cache, queue = [], [], []
    for place, (label, load) in enumerate(sides.items()):
        line, dashed = load.timeline, place > 0  # the sides may lie on top of each other
        hits.append(_over_time(label or "hit rate", line, line.hit_percent, dashed))
        cache.append(_over_time(label or "in use", line, line.cache_percent, dashed))
        queue.append(_over_time(label or "waiting", line, line.waiting, dashed))
        if not label:
            queue.append(_over_time("running", line, line.running, dashed=True))
    warmup_s = min(load.sent.seconds, default=0) if load.settings.warmup else 0
    return [
        Chart(f"Hit rate {name}", _TIME, "% of the prompt tokens", hits, y_range=(0, 100), warmup_x=warmup_s),
        Chart(f"Cache use {name}", _TIME, "% of the blocks that requests hold", cache, y_range=(0, 100)),
        Chart(f"The queue {name}", _TIME, "requests" if "" in sides else "waiting requests", queue),
    ]


def charts_over_time(points: list[SweepPoint]) -> list[Chart]:
    return [chart for point in points for chart in timeline_charts(f"on {point.name}", {"": point.load})]


_Figure = Callable[[SweepPoint], float | None]
_CURVES: dict[str, tuple[str, _Figure]] = {
    "hit rate": ("% of the prompt tokens", lambda point: point.hit_percent),
    "first token, p90": (
        _TIME,
        lambda point: None if point.first.is_overloaded else point.first.first_token_p90_s,
    ),
    "throughput": ("requests a modelled second", lambda point: point.first.requests / point.first.seconds),
}


def sweep_charts(points: list[SweepPoint]) -> Iterator[Chart]:
    """The first name that varies goes along the axis, and each combination of the others is a curve."""
    curves: dict[str, dict[str, list[SweepPoint]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        if point.variation:
            others = ", ".join(f"{name} {value}" for name, value in list(point.variation.items())[1:])
            curves[point.case][others].append(point)
    for case, by_label in curves.items():
        yield from _curves(case, by_label)


def _curves(case: str, by_label: dict[str, list[SweepPoint]]) -> Iterator[Chart]:
    first_group = next(iter(by_label.values()))
    axis = next(iter(first_group[0].variation))
    values = list(dict.fromkeys(point.variation[axis] for group in by_label.values() for point in group))
    ticks = None if all(isinstance(value, int | float) for value in values) else list(map(str, values))
    places = {value: float(place if ticks else value) for place, value in enumerate(values)}

    def curve(label: str, group: list[SweepPoint], figure: _Figure, dashed: bool = False) -> Series:
        found = sorted((places[one.variation[axis]], y) for one in group if (y := figure(one)) is not None)
        return Series(label, [y for _, y in found], [x for x, _ in found], dashed=dashed, shows_points=True)

    ideal = curve("ideal", first_group, lambda point: point.ideal_percent, dashed=True)
    for title, (unit, figure) in _CURVES.items():
        series = [curve(label or title, group, figure) for label, group in by_label.items()]
        if series := [one for one in (*series, *[ideal] * (title == "hit rate")) if one.y]:
            yield Chart(f"{case}: {title}", axis, unit, series, x_ticks=ticks, y_range=(0, None))
