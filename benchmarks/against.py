"""This checkout beside an earlier commit, on that commit's own cases: a gate, gen-dataset and estimate."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from measure import KVCONFORM, measure, run_once
from tabulate import tabulate

CHECKOUT = Path(__file__).absolute().parents[1]


def main(commit: str, trace: Path, vllm: str, scratch: Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
    dataset = scratch / "dataset.jsonl"
    gate = ["test", "--cases", scratch / "cases/qwen30", "--vllm", vllm, "-p", "no:cacheprovider"]
    commands = {
        "gate": ([*gate, "--trace-dir", trace.parent], 1),
        "gate, without Mooncake": ([*gate, "-k", "not mooncake"], 1),
        "gen-dataset": (["gen-dataset", "-i", trace, "--tokenizer", "qwen30", "-o", dataset], 5),
        "estimate": (["estimate", "-i", trace, "--vllm", vllm, "--block-size=16", "--num-blocks=100000"], 5),
    }
    sides = [["env", f"PYTHONPATH={root / 'harness'}", *KVCONFORM] for root in (scratch, CHECKOUT)]
    for side in sides:  # installs the engine, and fills the caches
        run_once([str(word) for word in (*side, *gate, "-k", "salts_isolate")])
    rows = []
    for name, (arguments, repeats) in commands.items():
        then, now = (measure([*side, *arguments], dataset, repeats).seconds for side in sides)
        rows.append((name, then, now, now / then))
    print(
        tabulate(rows, ["Process", f"{commit}, seconds", "Now, seconds", "Ratio"], "github", floatfmt=".2f")
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--vllm", default="0.35.0")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(args.commit, args.trace.absolute(), args.vllm, Path(folder))
