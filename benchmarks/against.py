"""Times whole commands against another checkout of kvconform, as the best of three alternating rounds."""

import argparse
import os
import tempfile
from pathlib import Path

from load import ROUNDS, VLLM, write_case
from measure import KVCONFORM, Cost, run_once
from tabulate import tabulate

THIS_CHECKOUT = Path(__file__).absolute().parents[1]
MODELS = {
    "qwen30": ["--hf-overrides", {"max_position_embeddings": 131_072}],  # As with YaRN, so that all fit.
    "qwen3next": [],
    "gptoss": [],
}
SERVED = "served"


def arguments_for(work: str, trace: Path, checkout: Path, scratch: Path) -> list[object]:
    if work == SERVED:
        options = [
            "--trace-dir",
            trace.parent,
            "-m",
            "not clocked and not boundaries",
            "-p",
            "no:cacheprovider",
        ]
        return ["test", checkout / "cases/qwen30", f"--vllm={VLLM}", *options]
    engine = {"args": ["-tp=8", "--kv-cache-memory-bytes=60G", "--max-model-len=128K", *MODELS[work]]}
    write_case(scratch / work, "trace", model=work, source={"file": str(trace)}, engine=engine, load={})
    return ["simulate", f"--vllm={VLLM}", scratch / work]


def compare(work: str, trace: Path, other: Path, scratch: Path) -> list[object]:
    """Return a row with the least time and the highest memory of both checkouts."""
    costs: dict[Path, list[Cost]] = {other: [], THIS_CHECKOUT: []}
    for _ in range(ROUNDS):
        for checkout, found in costs.items():
            os.environ["PYTHONPATH"] = str(checkout / "harness")
            arguments = arguments_for(work, trace, checkout, scratch)
            found.append(run_once([*KVCONFORM, *map(str, arguments)], has_forks=True))
            print(work, checkout, found[-1], flush=True)
    before, after = (min(cost.seconds for cost in found) for found in costs.values())
    return [
        work,
        before,
        after,
        after / before,
        *(max(cost.peak_mib for cost in found) for found in costs.values()),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("other", type=Path, help="The root of the other checkout.")
    parser.add_argument("--only", action="append", choices=[*MODELS, SERVED])
    args = parser.parse_args()
    trace, other = args.trace.absolute(), args.other.absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        rows = [compare(work, trace, other, Path(folder)) for work in args.only or [*MODELS, SERVED]]
    columns = ["Work", "Other, s", "This, s", "Ratio", "Other, MiB", "This, MiB"]
    print(tabulate(rows, columns, "github", floatfmt=".2f"))
