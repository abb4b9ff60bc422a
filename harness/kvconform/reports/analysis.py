"""The report of one trace, or of a source beside its synthesis."""

import re

from kvconform.reports.model import Chart, Report, Series, Table, distribution
from kvconform.support.documents import Document
from kvconform.traces.analysis import Reuse, distributions
from kvconform.traces.trace import Trace

_OVERVIEW = ("requests", "sessions", "prompt_tokens", "block_size", "duration_s", "requests_per_s")
_SPREAD = ("mean", "min", "p50", "p90", "p99", "max")


def _number(value: float | None) -> str:
    return (
        "-" if value is None else f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"
    )


def _words(key: str) -> str:
    return re.sub(r"_s$", " (s)", re.sub(r"_per_s$", " a second", key)).replace("_", " ")


def analysis_report(
    title: str, measured: dict[str, tuple[Trace, Reuse]], summaries: dict[str, Document], ks: Document | None
) -> Report:
    """Both mappings are by the traces' labels."""
    labels, first = tuple(summaries), next(iter(summaries.values()))
    overview = [(_words(key), *(_number(one[key]) for one in summaries.values())) for key in _OVERVIEW]
    overview.append(("ideal hit rate", *(f"{one['ideal_hit_rate']:.1%}" for one in summaries.values())))
    spreads = [
        (
            f"{_words(name)}, {label}" if len(labels) > 1 else _words(name),
            *(_number((one["distributions"][name] or {}).get(key)) for key in _SPREAD),
        )
        for name in first["distributions"]
        for label, one in summaries.items()
    ]
    curves = {label: one["hit_rate_by_cache_size"] for label, one in summaries.items()}
    curve = [
        (
            *(_number(points[0][key]) for key in ("blocks", "tokens", "gib")),
            *(f"{point['hit_rate']:.1%}" for point in points),
        )
        for points in zip(*curves.values(), strict=True)
    ]
    notes = [f"KS distance of {_words(name)}: {distance:.3f}" for name, distance in (ks or {}).items()]
    has_gib = first["hit_rate_by_cache_size"][0]["gib"] is not None
    notes += [] if has_gib else ["--profile NAME gives cache sizes in GiB."]

    def curve_chart(key: str, unit: str) -> Chart:
        series = [
            Series(
                label,
                [100 * p["hit_rate"] for p in points],
                [p[key] for p in points],
                dashed=label != labels[0],
            )
            for label, points in curves.items()
        ]
        return Chart(f"Cache size in {unit}", unit, "hit rate, %", series, log_x=True)

    samples = {label: distributions(*pair) for label, pair in measured.items()}
    return Report(
        title,
        None,
        [
            Table("Overview", ("", *labels), overview),
            Table("Distributions", ("", *_SPREAD), spreads),
            Table("Hit rate in an LRU cache", ("Blocks", "Tokens", "GiB", *labels), curve),
        ],
        notes,
        {
            "Hit rate against cache size": [
                curve_chart("tokens", "tokens"),
                *([curve_chart("gib", "GiB")] if has_gib else []),
            ],
            "Cumulative distributions": [
                Chart(
                    _words(name),
                    _words(name),
                    "% at or under",
                    [
                        distribution(label, one[name], dashed=label != labels[0])
                        for label, one in samples.items()
                    ],
                    log_x=True,
                )
                for name, spread in first["distributions"].items()
                if spread
            ],
        },
    )
