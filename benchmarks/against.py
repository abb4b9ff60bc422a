"""This checkout beside an earlier commit, on that commit's own cases: a gate, gen-dataset and estimate."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import KVCONFORM, measure, run_once
from tabulate import tabulate

CHECKOUT = Path(__file__).absolute().parents[1]
ROUNDS = 5


def in_turns(name: str, then: list[object], now: list[object], output: Path) -> tuple[object, ...]:
    """A shared machine's speed drifts, so each ratio is of two runs that follow each other."""
    pairs = []
    for _ in range(ROUNDS):
        old, new = (measure(command, output, repeats=1).seconds for command in (then, now))
        print(f"{name}: {old:.2f} s, and now {new:.2f} s", file=sys.stderr)
        pairs.append((old, new, new / old))
    olds, news, ratios = zip(*pairs, strict=True)
    return name, *map(statistics.median, (olds, news, ratios)), min(ratios), max(ratios)


def main(commit: str, trace: Path, vllm: str, scratch: Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
    dataset = scratch / "dataset.jsonl"
    gate = ["test", "--cases", scratch / "cases/qwen30", "--vllm", vllm, "-p", "no:cacheprovider"]
    commands: dict[str, list[object]] = {
        "gate": [*gate, "--trace-dir", trace.parent],
        "gate, without Mooncake": [*gate, "-k", "not mooncake"],
        "gen-dataset": ["gen-dataset", "-i", trace, "--tokenizer", "qwen30", "-o", dataset],
        "estimate": ["estimate", "-i", trace, "--vllm", vllm, "--block-size=16", "--num-blocks=100000"],
    }
    then, now = (["env", f"PYTHONPATH={root / 'harness'}", *KVCONFORM] for root in (scratch, CHECKOUT))
    for side in (then, now):  # installs the engine, and fills the caches
        run_once([str(word) for word in (*side, *gate, "-k", "salts_isolate")])
    rows = [in_turns(name, [*then, *words], [*now, *words], dataset) for name, words in commands.items()]
    header = ["Process", f"{commit}, seconds", "Now, seconds", "Median ratio", "Lowest", "Highest"]
    print(tabulate(rows, header, "github", floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--vllm", default="0.35.0")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(args.commit, args.trace.absolute(), args.vllm, Path(folder))
