"""Times `estimate` for hybrid layouts against full attention, on a trace and on three times as much."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from measure import KVCONFORM, Cost, measure
from tabulate import tabulate

from kvconform import load_trace

VLLM = "--vllm=0.35.0"
MTP = '--vllm-arg=--speculative-config={"method":"mtp","num_speculative_tokens":2}'
LAYOUTS = {
    "Qwen3-Next": ["--profile=qwen3next"],
    "Qwen3-Next with MTP": ["--profile=qwen3next", MTP],
    "gpt-oss": ["--profile=gptoss"],
}


def main(trace: Path, scratch: Path) -> None:
    threefold, layout, requests = (
        scratch / "threefold.jsonl",
        scratch / "layout.json",
        3 * len(load_trace(trace)),
    )
    measure([*KVCONFORM, "synthesize", "-i", trace, "-o", threefold, "--num-requests", requests], repeats=1)

    def estimate(source: Path, *options: object) -> Cost:
        return measure([*KVCONFORM, "estimate", "-i", source, VLLM, *options], repeats=1)

    full = estimate(trace, "--block-size=16", "--num-blocks=100000")
    rows: list[tuple[object, ...]] = [("Full attention", full.seconds, round(full.peak_mib))]
    for name, options in LAYOUTS.items():
        with layout.open("w") as output:
            subprocess.run(
                [*KVCONFORM, "layout", VLLM, "--kv-gib=40", "--json", *options], stdout=output, check=True
            )
        once, thrice = (estimate(source, "--layout", layout) for source in (trace, threefold))
        rows.append(
            (
                name,
                once.seconds,
                round(once.peak_mib),
                once.seconds / full.seconds,
                thrice.seconds / once.seconds,
            )
        )
    columns = ["Layout", "Seconds", "Peak MiB", "x full attention", "Three times the trace, x once"]
    print(tabulate(rows, columns, "github", floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().trace, Path(folder))
