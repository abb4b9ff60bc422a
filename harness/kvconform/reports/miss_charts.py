"""The charts of an explanation: from the prompt tokens down to the hits, and the causes over time."""

from collections.abc import Iterator

import numpy as np

from kvconform.records.explanation import Explanation
from kvconform.reports.model import Chart, Series

_COLOURS = {
    "prompt tokens": "#12355b",
    "new": "#b8c2cc",
    "prompt_change": "#d55e00",
    "isolation": "#8c6d46",
    "not_yet_computed": "#d9c84a",
    "routing": "#0072b2",
    "block_rounding": "#56b4e9",
    "state_not_kept": "#cc79a7",
    "evicted": "#e69f00",
    "hit": "#009e73",
}
_SHARE = "% of the prompt tokens"
_MAX_STEPS, _MIN_REQUESTS_PER_STEP = 40, 4


def waterfall(explanation: Explanation) -> Chart:
    """Return a chart in which each cause takes its tokens off the prompt tokens, until the hits are left."""
    prompts = explanation.outcome.prompt_tokens
    lost = {cause: 100 * tokens / prompts for cause, tokens in explanation.missed_tokens.items() if tokens}
    names = ["prompt tokens", *lost, "hit"]
    shares = [100, *lost.values(), 100 * explanation.outcome.hit_rate]
    starts = [0, *(100 - np.cumsum(list(lost.values()))).tolist(), 0]
    bars = Series("", shares, starts, colours=[_COLOURS[name] for name in names])
    labels = [f"{name}  {share:.1f}%" for name, share in zip(names, shares, strict=True)]
    return Chart("What each cause takes", _SHARE, "", [bars], bars=labels)


def causes_over_time(explanation: Explanation) -> Iterator[Chart]:
    """Yield a stacked chart of the hits and the causes, in steps that have equally many requests."""
    requests = explanation.requests
    count = len(requests.prompts)
    has_times = requests.seconds is not None and np.ptp(requests.seconds) > 0
    times = requests.seconds if requests.seconds is not None and has_times else np.arange(1.0, count + 1)
    step_count = min(
        _MAX_STEPS, count if count < 2 * _MIN_REQUESTS_PER_STEP else count // _MIN_REQUESTS_PER_STEP
    )
    steps = np.array_split(np.argsort(times, kind="stable"), step_count)
    edges = [*(float(times[step[0]]) for step in steps), float(times.max()) + (0 if has_times else 1)]
    series = []
    for name, tokens in reversed([*requests.missed.items(), ("hit", requests.hits)]):
        if tokens.any():
            shares = [100 * tokens[step].sum() / requests.prompts[step].sum() for step in steps]
            series.append(Series(name, [*shares, shares[-1]], edges, colours=[_COLOURS[name]]))
    yield Chart(
        "The causes over time",
        "seconds" if has_times else "request",
        _SHARE,
        series,
        y_range=(0, 100),
        is_stacked=True,
    )
