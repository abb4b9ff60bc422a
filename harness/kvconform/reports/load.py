"""The tables, notes and timelines for cases under load, as `simulate` and the run report show them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from kvconform.records.load import LoadRecord, Timeline
from kvconform.reports.model import Chart, Series, Table
from kvconform.reports.sweep import SweepPoint, place_phrase, short_name, varied_settings
from kvconform.support.wording import count_text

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


def seconds_text(seconds: float) -> str:
    """Format a duration, with fewer decimals the longer it is."""
    if seconds < 0.1:
        return f"{seconds:,.3f} s"
    return f"{seconds:,.2f} s" if seconds < 10 else f"{seconds:,.1f} s"


def _table(
    title: str,
    columns: tuple[str, ...],
    points: Sequence[SweepPoint],
    cells: Callable[[SweepPoint], tuple[str, ...] | None],
) -> Table:
    """Return a table with a row for each point that has cells, after columns for what tells points apart."""
    varied = varied_settings(points)
    names_the_case = not varied or len({point.case for point in points}) > 1
    names = ("Case", *varied) if names_the_case else tuple(varied)
    rows = [
        (*([point.case] if names_the_case else []), *(str(point.variation[name]) for name in varied), *row)
        for point in points
        if (row := cells(point))
    ]
    return Table(title, (*names, *columns), rows, key_columns=len(names))


def _offered_text(point: SweepPoint) -> str:
    """Return what a load asked of the engines: a rate of requests, or a number of users."""
    if asked := point.users_asked:
        users = count_text(asked, "user")
        return f"{point.first_run.users:,} of {users}" if point.lacks_users else users
    rate = point.first_run.offered_per_s
    return f"{rate:,.2f} req/s" if rate else ""


def load_table(points: list[SweepPoint]) -> Table:
    def cells(point: SweepPoint) -> tuple[str, ...]:
        run = point.first_run
        ttfts = " / ".join(map(seconds_text, (run.first_token_p50_s, run.first_token_p90_s)))
        if run.is_queue_growing:
            ttfts += ", rising"
        return (
            f"{point.load.gpus:,}",
            _offered_text(point),
            f"{run.requests / run.seconds:,.2f}",
            f"{run.output_tokens / run.seconds:,.0f}",
            f"{point.hit_percent:.1f}%",
            f"{point.ideal_percent:.1f}%",
            f"{run.prompt_tokens - run.hit_tokens if run.prefill_tokens is None else run.prefill_tokens:,}",
            f"{run.preemptions:,}",
            OVERLOADED if run.is_overloaded else ttfts,
        )

    rates = ("GPUs", "Offered", "Req/s", "Out tok/s")
    columns = (*rates, "Hit rate", "Ideal", "Prefill tokens", "Preemptions", "TTFT p50 / p90")
    return _table("Under load (times and rates are modelled)", columns, points, cells)


def tier_table(points: list[SweepPoint]) -> Table:
    def cells(point: SweepPoint) -> tuple[str, ...] | None:
        run, layout = point.first_run, point.record.layout
        if not (layout and point.tier_tokens):
            return None
        gpu_hit_tokens = run.hit_tokens - run.tier_hit_tokens
        return (
            *(f"{tokens:,}" if tokens else "" for tokens in (layout.capacity_tokens, point.tier_tokens)),
            *(f"{tokens / run.prompt_tokens:.1%}" for tokens in (gpu_hit_tokens, run.tier_hit_tokens)),
            f"{run.disk_tokens:,}",
        )

    columns = ("GPU capacity", "Tier capacity", "GPU hits", "Tier hits", "Tokens from disk")
    return _table("Hits by tier", columns, points, cells)


def pool_table(points: list[SweepPoint]) -> Table:
    """Return the hits of the prefill and the decode replicas, for the points with P/D disaggregation."""

    def cells(point: SweepPoint) -> tuple[str, ...] | None:
        run = point.first_run
        if not (pool := run.decode_pool):
            return None
        counts = run.hit_tokens, pool.hit_tokens, pool.pulled_tokens, pool.cached_tokens
        return tuple(f"{tokens / run.prompt_tokens:.1%}" for tokens in counts)

    columns = ("Prefill hits", "Decode local hits", "Pulled from prefill", "Decode cached_tokens")
    return _table("Hits with prefill/decode (P/D) disaggregation", columns, points, cells)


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
    """Yield notes on idle tiers, missing users and growing queues, giving each piece of advice once."""

    def name(point: SweepPoint) -> str:
        return short_name(point, points) or point.case

    names_by_reason = defaultdict(list)
    for point in points:
        if why := _why_tier_is_idle(point):
            names_by_reason[why].append(name(point))
    for why, names in names_by_reason.items():
        yield f"{'; '.join(names)}: the offload tier {why}"
    lacking = [point for point in points if point.lacks_users]
    for point in lacking:
        yield f"{name(point)}: only {_offered_text(point)} ran, so its numbers are those of a lighter load."
    if lacking:
        yield (
            "Each user needs a session of the source. Use load.scale, which adds users with their sessions, "
            "or a source with more sessions. Raise any load.max_requests too."
        )
    for point in points:
        if point.first_run.is_queue_growing and not point.first_run.is_overloaded:
            yield (
                f"{name(point)}: the queue was still growing when the last requests arrived, "
                "so more of such traffic would have a higher TTFT."
            )
    overloaded = [point for point in points if point.first_run.is_overloaded]
    for point in overloaded:
        yield (
            f"{name(point)} is overloaded: its queue grew to {max(point.load.timeline.waiting):,} "
            "requests, and was still growing when the last ones arrived."
        )
    if overloaded:
        yield "An overloaded case has no steady TTFT. Add replicas, or lower load.scale or load.speedup."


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

    `sides` has one run under the label "", or several runs under their labels. `name` ends the titles.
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
    return [
        chart for point in points for chart in timeline_charts(place_phrase(point, points), {"": point.load})
    ]
