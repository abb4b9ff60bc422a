"""Measures how close a synthesized trace stays to its source, with every multiplier at 1."""

import sys

import numpy as np
from tabulate import tabulate

from kvconform import Trace, load_trace, synthesize
from kvconform.traces.analysis import hit_rate, ks_distance, measure_reuse


def metrics(trace: Trace, source: Trace) -> list[float]:
    reuse = measure_reuse(trace)
    return [
        100 * hit_rate(trace, reuse),
        100 * hit_rate(trace, reuse, 10_000),
        ks_distance(source.input_lengths, trace.input_lengths),
        ks_distance(source.output_lengths, trace.output_lengths),
        len(trace) / np.ptp(trace.arrivals),
        float(np.median(reuse.gaps_s)),
    ]


if __name__ == "__main__":
    source = load_trace(sys.argv[1])
    rows = [["source", *metrics(source, source)]]
    for count, seed in [(len(source), 1), (len(source), 2), (len(source), 3), (120_000, 4)]:
        rows.append([f"{count:,}, seed {seed}", *metrics(synthesize(source, count, seed=seed), source)])
    columns = [
        "Requests",
        "Hit %, unbounded",
        "Hit %, LRU of 10,000",
        "KS in",
        "KS out",
        "Requests/s",
        "Reuse gap, s",
    ]
    print(tabulate(rows, columns, "github", floatfmt=("", ".1f", ".1f", ".4f", ".4f", ".2f", ".1f")))
