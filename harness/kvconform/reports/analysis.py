"""The report that describes a trace, or compares a source trace with a trace synthesized from it."""

import re

from kvconform.reports.explanation import excerpt_lines, parts_table
from kvconform.reports.model import Chart, Report, Series, Table, distribution
from kvconform.support.documents import Document
from kvconform.support.wording import agreeing, count_text
from kvconform.tokenization.volatile.search import ClientCauses
from kvconform.traces.analysis import BlockReuse, distributions
from kvconform.traces.trace import Trace

_OVERVIEW = ("requests", "sessions", "prompt_tokens", "block_size", "duration_s", "requests_per_s")
_STATISTICS = ("mean", "min", "p50", "p90", "p99", "max")


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def _label(key: str) -> str:
    """Turn a summary's key into a label, such as "duration (s)" for `duration_s`."""
    return re.sub(r"_s$", " (s)", re.sub(r"_per_s$", " per second", key)).replace("_", " ")


def analysis_report(
    title: str,
    measured: dict[str, tuple[Trace, BlockReuse]],
    summaries: dict[str, Document],
    ks: Document | None,
    client: ClientCauses,
) -> Report:
    """Build the report on one or more traces. `measured` and `summaries` are keyed by trace label.

    `ks` has the Kolmogorov-Smirnov distances between a source and its synthesis. `client` has what keeps the
    first trace's prompts from matching.
    """
    curves = {label: summary["hit_rate_by_cache_size"] for label, summary in summaries.items()}
    notes = [f"KS distance of {_label(name)}: {distance:.3f}" for name, distance in (ks or {}).items()]
    curve_charts = [_curve_chart(curves, "tokens", "tokens")]
    if all(points[0]["gib"] for points in curves.values()):
        curve_charts.append(_curve_chart(curves, "gib", "GiB"))
    else:
        notes.append("--profile NAME gives cache sizes in GiB.")
    tables = [_overview_table(summaries), _spread_table(summaries), _curve_table(curves)]
    charts = {
        "Hit rate against cache size": curve_charts,
        "Cumulative distributions": _distribution_charts(measured),
    }
    findings = [f"Fix: {part.fix}." for part in client.parts or ()] + list(excerpt_lines(client.parts or ()))
    if client.parts == []:
        findings.append("No volatile part, such as a timestamp, keeps the prompts from matching.")
    if isolated := int(client.isolated.sum()):
        findings.append(
            f"{count_text(isolated, 'new token')} {agreeing(isolated, 'were sent')} before, "
            "under another salt, model or adapter."
        )
    return Report(
        title,
        None,
        tables,
        notes,
        charts,
        lead=[parts_table(client.parts or ())],
        findings=list(dict.fromkeys(findings)),
    )


def _overview_table(summaries: dict[str, Document]) -> Table:
    rows = [(_label(key), *(_number(summary[key]) for summary in summaries.values())) for key in _OVERVIEW]
    rows.append(("ideal hit rate", *(f"{summary['ideal_hit_rate']:.1%}" for summary in summaries.values())))
    return Table("Overview", ("", *summaries), rows)


def _spread_table(summaries: dict[str, Document]) -> Table:
    rows = []
    for name in next(iter(summaries.values()))["distributions"]:
        for label, summary in summaries.items():
            heading = f"{_label(name)}, {label}" if len(summaries) > 1 else _label(name)
            spread = summary["distributions"][name] or {}
            rows.append((heading, *(_number(spread.get(key)) for key in _STATISTICS)))
    return Table("Distributions", ("", *_STATISTICS), rows)


def _curve_table(curves: dict[str, list[Document]]) -> Table:
    rows = []
    for points in zip(*curves.values(), strict=True):
        sizes = [_number(points[0][key]) for key in ("blocks", "tokens", "gib")]
        rows.append((*sizes, *(f"{point['hit_rate']:.1%}" for point in points)))
    return Table("Hit rate in an LRU cache", ("Blocks", "Tokens", "GiB", *curves), rows)


def _curve_chart(curves: dict[str, list[Document]], key: str, unit: str) -> Chart:
    series = []
    for index, (label, points) in enumerate(curves.items()):
        rates, sizes = [100 * point["hit_rate"] for point in points], [point[key] for point in points]
        series.append(Series(label, rates, sizes, dashed=index > 0))
    return Chart(f"Cache size in {unit}", unit, "hit rate, %", series, log_x=True)


def _distribution_charts(measured: dict[str, tuple[Trace, BlockReuse]]) -> list[Chart]:
    series: dict[str, list[Series]] = {}
    for index, (label, pair) in enumerate(measured.items()):
        for name, samples in distributions(*pair).items():
            if len(samples):
                series.setdefault(_label(name), []).append(distribution(label, samples, dashed=index > 0))
    return [Chart(name, name, "% at or under", lines, log_x=True) for name, lines in series.items()]
