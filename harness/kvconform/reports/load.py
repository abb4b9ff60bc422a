"""The tables, charts and JSON for cases under load, as `simulate` and the run report show them."""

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
# A tier helps if it supplies more than this share of the reusable tokens that the GPU's cache misses.
_HELPFUL_SHARE = 0.1
# A tier is not needed if the GPU's cache misses at most this share of the prompt tokens.
_NEGLIGIBLE_SHARE = 0.01
# A tier is too small if it holds at most this multiple of the GPU's capacity.
_MIN_TIER_RATIO = 1.25
# A timeline is sampled only while an engine works. Its line is broken at a pause that is longer than both
# this share of the run and this many median sampling intervals.
_GAP_SHARE, _GAP_STEPS = 0.025, 4


@dataclass(frozen=True)
class SweepPoint:
    """A case under load, or one variation of it in a sweep, that ran to its end."""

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
    def first_run(self) -> LoadMetrics:
        return self.load.runs[0]

    @property
    def hit_percent(self) -> float:
        return 100 * self.first_run.hit_tokens / self.first_run.prompt_tokens

    @property
    def tier_tokens(self) -> int | None:
        """Return the capacity of the tier behind the GPU's cache, or None if there is no such tier."""
        tiers = self.record.layout.tiers if self.record.layout else ()
        return tiers[0].chunk_size * (tiers[0].num_chunks or 0) if tiers else None

    @property
    def ideal_percent(self) -> float:
        return 100 * (self.record.ideal_hit_tokens or 0) / self.first_run.prompt_tokens


def points_in(cases: Mapping[str, CaseRecord]) -> list[SweepPoint]:
    return [SweepPoint(name, {}, case) for name, case in cases.items() if case.load]


def seconds_text(seconds: float) -> str:
    """Format a duration, with fewer decimals the longer it is."""
    if seconds < 0.1:
        return f"{seconds:,.3f} s"
    return f"{seconds:,.2f} s" if seconds < 10 else f"{seconds:,.1f} s"


def load_table(points: list[SweepPoint]) -> Table:
    def row(point: SweepPoint) -> tuple[str, ...]:
        run = point.first_run
        ttfts = " / ".join(map(seconds_text, (run.first_token_p50_s, run.first_token_p90_s)))
        return (
            point.name,
            f"{point.hit_percent:.1f}%",
            f"{point.ideal_percent:.1f}%",
            f"{run.prompt_tokens - run.hit_tokens if run.prefill_tokens is None else run.prefill_tokens:,}",
            f"{run.preemptions:,}",
            f"{run.requests / run.seconds:,.2f}",
            f"{run.output_tokens / run.seconds:,.0f}",
            OVERLOADED if run.is_overloaded else ttfts,
        )

    columns = (
        "Case",
        "Hit rate",
        "Ideal",
        "Prefill tokens",
        "Preemptions",
        "Req/s",
        "Out tok/s",
        "TTFT p50 / p90",
    )
    return Table("Under load (times and rates are modelled)", columns, list(map(row, points)))


def tier_table(points: list[SweepPoint]) -> Table:
    def row(point: SweepPoint) -> tuple[str, ...]:
        run, layout = point.first_run, point.record.layout
        assert layout
        gpu_hit_tokens = run.hit_tokens - run.tier_hit_tokens
        return (
            point.name,
            *(f"{tokens:,}" if tokens else "" for tokens in (layout.capacity_tokens, point.tier_tokens)),
            *(f"{tokens / run.prompt_tokens:.1%}" for tokens in (gpu_hit_tokens, run.tier_hit_tokens)),
            f"{run.disk_tokens:,}",
        )

    columns = ("Case", "GPU capacity", "Tier capacity", "GPU hits", "Tier hits", "Tokens from disk")
    return Table("Hits by tier", columns, [row(point) for point in points if point.tier_tokens])


def pool_table(points: list[SweepPoint]) -> Table:
    """Return the hits of the prefill and the decode replicas, for the points with P/D disaggregation."""
    rows = [
        (
            point.name,
            *(
                f"{tokens / point.first_run.prompt_tokens:.1%}"
                for tokens in (
                    point.first_run.hit_tokens,
                    pool.hit_tokens,
                    pool.pulled_tokens,
                    pool.cached_tokens,
                )
            ),
        )
        for point in points
        if (pool := point.first_run.decode_pool)
    ]
    columns = ("Case", "Prefill hits", "Decode local hits", "Pulled from prefill", "Decode cached_tokens")
    return Table("Hits with prefill/decode (P/D) disaggregation", columns, rows)


def load_tables(points: list[SweepPoint]) -> list[Table]:
    return [table for make in (load_table, tier_table, pool_table) if (table := make(points)).rows]


def _why_tier_is_idle(point: SweepPoint) -> str | None:
    """Return why a point's tier supplies few hits, to follow "the tier". Return None if the tier helps."""
    layout, run = point.record.layout, point.first_run
    missed = (point.record.ideal_hit_tokens or 0) - (run.hit_tokens - run.tier_hit_tokens)
    if not (layout and point.tier_tokens) or run.tier_hit_tokens > _HELPFUL_SHARE * max(missed, 0):
        return None
    if missed <= _NEGLIGIBLE_SHARE * run.prompt_tokens:
        return "is not needed, because the GPU's cache holds nearly all that can be reused."
    if point.tier_tokens > _MIN_TIER_RATIO * (layout.capacity_tokens or 0):
        return "hardly helps. Try other sizes, with --vary=--kv-offloading-size=GIB,GIB."
    return (
        f"is too small to help. It holds {point.tier_tokens:,} tokens, most of which are copies of the "
        f"{layout.capacity_tokens:,} in the GPU's cache."
    )


def load_notes(points: list[SweepPoint]) -> Iterator[str]:
    """Yield notes on tiers that do not help and on overloaded points, giving each piece of advice once."""
    names_by_reason = defaultdict(list)
    for point in points:
        if why := _why_tier_is_idle(point):
            names_by_reason[why].append(point.name)
    for why, names in names_by_reason.items():
        yield f"{'; '.join(names)}: the offload tier {why}"
    overloaded = [point for point in points if point.first_run.is_overloaded]
    for point in overloaded:
        yield (
            f"{point.name} is overloaded: its queue grew to {max(point.load.timeline.waiting):,} "
            "requests and had not drained."
        )
    if overloaded:
        yield "An overloaded case has no steady TTFT. Add replicas, or lower load.speedup."


def as_json(point: SweepPoint) -> Document:
    """Return a point's entry in the output of `kvconform simulate --json`."""
    run, layout = point.first_run, point.record.layout
    assert point.record.hits
    assert layout
    ttfts = {"p50": run.first_token_p50_s, "p90": run.first_token_p90_s}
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
        "ttft_s": dict.fromkeys(ttfts) if run.is_overloaded else ttfts,
        "duration_s": run.seconds,
        "gpu_s": run.gpu_work_seconds,
        "gpu_busy_s": run.gpu_seconds,
        "requests_per_s": run.requests / run.seconds,
    }


def _over_time(label: str, timeline: Timeline, values: Sequence[float | None], dashed: bool) -> Series:
    """Return a line that is broken where it has no value, and where the engines were idle for long."""
    steps = np.diff(timeline.seconds)
    gap_s = (
        max(_GAP_SHARE * timeline.seconds[-1], _GAP_STEPS * float(np.median(steps)))
        if len(steps)
        else math.inf
    )
    x, y = [], []
    for index, (time, value) in enumerate(zip(timeline.seconds, values, strict=True)):
        if index and steps[index - 1] > gap_s:
            x.append(time)
            y.append(math.nan)
        x.append(time)
        y.append(math.nan if value is None else value)
    return Series(label, y, x, dashed=dashed)


def timeline_charts(name: str, sides: Mapping[str, LoadRecord]) -> list[Chart]:
    """Return the charts of hit rate, cache use and queue length over time.

    `sides` has one run under the label "", or several runs under their labels. `name` begins with "on".
    """
    hits, cache, queue = [], [], []
    for index, (label, load) in enumerate(sides.items()):
        timeline = load.timeline
        dashed = index > 0  # The sides' lines may lie on top of each other.
        hits.append(_over_time(label or "hit rate", timeline, timeline.hit_percent, dashed))
        cache.append(_over_time(label or "in use", timeline, timeline.cache_percent, dashed))
        queue.append(_over_time(label or "waiting", timeline, timeline.waiting, dashed))
        if not label:
            queue.append(_over_time("running", timeline, timeline.running, dashed=True))
    warmup_s = min(load.sent.seconds, default=0) if load.settings.warmup else 0
    return [
        Chart(f"Hit rate {name}", _TIME, "% of the prompt tokens", hits, y_range=(0, 100), warmup_x=warmup_s),
        Chart(f"Cache use {name}", _TIME, "% of the blocks that requests hold", cache, y_range=(0, 100)),
        Chart(f"The queue {name}", _TIME, "requests" if "" in sides else "waiting requests", queue),
    ]


def charts_over_time(points: list[SweepPoint]) -> list[Chart]:
    return [chart for point in points for chart in timeline_charts(f"on {point.name}", {"": point.load})]


_Metric = Callable[[SweepPoint], float | None]
_CURVES: dict[str, tuple[str, _Metric]] = {
    "hit rate": ("% of the prompt tokens", lambda point: point.hit_percent),
    "TTFT p90": (
        _TIME,
        lambda point: None if point.first_run.is_overloaded else point.first_run.first_token_p90_s,
    ),
    "throughput": (
        "requests per modelled second",
        lambda point: point.first_run.requests / point.first_run.seconds,
    ),
}


def sweep_charts(points: list[SweepPoint]) -> Iterator[Chart]:
    """Yield the charts of hit rate, TTFT and throughput for each case of a sweep.

    The first setting that varies is the x axis, and each combination of the other settings is a curve.
    """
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
    positions = {value: float(index if ticks else value) for index, value in enumerate(values)}

    def curve(label: str, group: list[SweepPoint], metric: _Metric, dashed: bool = False) -> Series:
        pairs = sorted(
            (positions[point.variation[axis]], y) for point in group if (y := metric(point)) is not None
        )
        return Series(label, [y for _, y in pairs], [x for x, _ in pairs], dashed=dashed, shows_points=True)

    ideal = curve("ideal", first_group, lambda point: point.ideal_percent, dashed=True)
    for title, (unit, metric) in _CURVES.items():
        series = [curve(label or title, group, metric) for label, group in by_label.items()]
        if title == "hit rate":
            series.append(ideal)
        if series := [line for line in series if line.y]:
            yield Chart(f"{case}: {title}", axis, unit, series, x_ticks=ticks, y_range=(0, None))
