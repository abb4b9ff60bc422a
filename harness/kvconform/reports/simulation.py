"""The report of `kvconform simulate`, which leads with the answer and the metrics of the loads."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from msgspec import to_builtins

from kvconform.records.record import RunRecord
from kvconform.records.verdict import join_names
from kvconform.reports.answers import metrics_headline, target_answer, timing_lines
from kvconform.reports.load import charts_over_time, load_notes, load_tables
from kvconform.reports.misses import far_below_line
from kvconform.reports.model import Report, Table
from kvconform.reports.run import (
    OVER_TIME,
    deployments_table,
    gaps_table,
    outcome_counts,
    outcome_tables,
    run_notes,
    run_report,
)
from kvconform.reports.sweep import SweepPoint, place_phrase, varied_settings
from kvconform.reports.sweep_charts import sweep_charts
from kvconform.reports.targets import Candidate, TtftTarget, best_points, sizings
from kvconform.support.documents import Document


def simulation_report(record: RunRecord, points: list[SweepPoint], target: TtftTarget | None) -> Report:
    """Build the report. The terminal shows only the checks that did not pass."""
    full_report = run_report(record)
    failures, *others = outcome_tables(record)
    tables = load_tables(points)
    if target and points:
        tables[0] = _with_marks(tables[0], points, target)
    report = replace(
        full_report,
        lead=tables,
        findings=[*load_notes(points), *_far_below_line(points)],
        lead_charts={"The sweep": list(sweep_charts(points, target)), OVER_TIME: charts_over_time(points)},
        tables=[
            gaps_table(record.gaps),
            replace(failures, in_terminal=True),
            *others,
            deployments_table(record.cases),
        ],
        notes=run_notes(record, partial(_name_points, record, points)),
        charts={},
        has_small_charts=True,
    )
    # A failed check or a point that did not run could change the answer, so the verdict then stays on top.
    if record.verdict != "PASSED" or not points:
        return report
    scope = [_what_ran(record, points)]
    if not target:
        return replace(report, verdict=metrics_headline(points), good=None, scope=scope)
    found = sizings(points, target)
    headline, caveats = target_answer(found, target)
    return replace(
        report,
        verdict=headline,
        good=all(sizing.best for sizing in found),
        summary=[*caveats, *report.summary],
        scope=[*scope, *timing_lines(points)],
    )


def _far_below_line(points: Sequence[SweepPoint]) -> Iterator[str]:
    return far_below_line(
        {f"{place_phrase(point, points)} " if points[1:] else "": point.record for point in points}
    )


def _name_points(record: RunRecord, points: Sequence[SweepPoint], ids: Collection[str]) -> str:
    """Name the cases with these ids. All points of a sweep, or all with one value, are named as such."""
    named = [point for point in points if any(point.record is record.cases.get(name) for name in ids)]
    if 1 < len(ids) == len(named):
        if len(named) == len(points):
            return "Every point"
        for setting in varied_settings(points):
            value = named[0].variation[setting]
            if named == [point for point in points if point.variation[setting] == value]:
                return f"Every point with {setting} {value}"
    return join_names(ids)


def _what_ran(record: RunRecord, points: Sequence[SweepPoint]) -> str:
    """Name the release, and the case and settings that the table leaves out because all points have them."""
    first = points[0]
    varied = varied_settings(points)
    settings = first.settings_text(name for name in first.variation if name not in varied)
    cases = {point.case for point in points}
    subject = first.case if len(cases) == 1 else f"{len(cases)} cases"
    return (
        f"Simulated {subject}{f' with {settings}' if settings else ''} on {record.engine_name}. "
        f"Checks: {outcome_counts(record)}."
    )


def _with_marks(table: Table, points: Sequence[SweepPoint], target: TtftTarget) -> Table:
    """Return the table of the points with a column that says whether each meets the target."""
    best = best_points(sizings(points, target))
    marks = [Candidate(target, [point]).mark + (", fewest GPUs" if point in best else "") for point in points]
    return replace(
        table,
        columns=(*table.columns, "Target"),
        rows=[(*row, mark) for row, mark in zip(table.rows, marks, strict=True)],
        highlighted=[index for index, point in enumerate(points) if point in best],
    )


def simulation_json(points: Sequence[SweepPoint], target: TtftTarget | None) -> list[Document]:
    """Return the output of `kvconform simulate --json`."""
    if not target:
        return [_point_json(point) | {"target": None} for point in points]
    best = best_points(sizings(points, target))
    return [
        _point_json(point) | {"target": _target_json(Candidate(target, [point]), point in best)}
        for point in points
    ]


def _target_json(candidate: Candidate, is_best: bool) -> Document:
    return {"met": candidate.meets, "within_timing_error": candidate.is_close, "fewest_gpus": is_best}


def _point_json(point: SweepPoint) -> Document:
    run, layout = point.first_run, point.record.layout
    assert point.record.hits
    assert layout
    ttfts = {"p50": run.first_token_p50_s, "p90": run.first_token_p90_s}
    return {
        "case": point.case,
        "vary": dict(point.variation),
        "seed": run.seed,
        "gpus": point.load.gpus,
        "users_asked": point.users_asked,
        "users": run.users,
        "offered_requests_per_s": run.offered_per_s,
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
        "queue_growing": run.is_overloaded or run.is_queue_growing,
        "ttft_s": dict.fromkeys(ttfts) if run.is_overloaded else ttfts,
        "duration_s": run.seconds,
        "gpu_s": run.gpu_work_seconds,
        "gpu_busy_s": run.gpu_seconds,
        "requests_per_s": run.requests / run.seconds,
    }
