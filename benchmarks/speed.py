"""gen-dataset, estimate and synthesize on a trace and on ten times that trace. Needs 13 GB of disk."""

import argparse
import tempfile
from pathlib import Path

from measure import KVCONFORM, Cost, copy_and_hash, measure
from tabulate import tabulate

from kvconform import load_trace


def main(trace: Path, scratch: Path) -> None:
    dataset, tenfold = scratch / "dataset.jsonl", scratch / "tenfold.jsonl"

    def generate(source: Path, repeats: int = 3) -> Cost:
        return measure(
            [*KVCONFORM, "gen-dataset", "-i", source, "--tokenizer", "qwen30", "-o", dataset],
            dataset,
            repeats,
        )

    def estimate(source: Path) -> Cost:
        return measure(
            [*KVCONFORM, "estimate", "-i", source, "--vllm=0.35.0", "--block-size=16", "--num-blocks=100000"]
        )

    generate(trace, repeats=1)  # warms the caches
    generated, lower_bound, estimated = generate(trace), copy_and_hash(dataset), estimate(trace)
    requests = 10 * len(load_trace(trace))
    synthesized = measure([*KVCONFORM, "synthesize", "-i", trace, "-o", tenfold, "--num-requests", requests])
    rows = [
        ("copy and hash the dataset", lower_bound, None, ""),
        ("gen-dataset", generated, lower_bound, "copy and hash"),
        ("estimate", estimated, None, ""),
        (f"synthesize {requests:,} requests", synthesized, None, ""),
        ("gen-dataset, ten times", generate(tenfold), generated, "gen-dataset"),
        ("estimate, ten times", estimate(tenfold), estimated, "estimate"),
    ]
    table = [
        (
            name,
            cost.seconds,
            round(cost.peak_mib),
            f"{cost.seconds / base.seconds:.1f} x {label}" if base else "",
        )
        for name, cost, base, label in rows
    ]
    print(tabulate(table, ["Process", "Seconds", "Peak MiB", "Ratio"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().trace, Path(folder))
