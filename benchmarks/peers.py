"""Compares gen-dataset with aiperf and LMCache's generator, on a whole Mooncake trace, in one run."""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from measure import KVCONFORM, copy_and_hash, measure
from tabulate import tabulate

from kvconform import Trace, load_trace
from kvconform.models.tokenizer import Tokenizer, load_tokenizer

CHECKED = 500


def write_lookup_log(trace: Trace, path: Path) -> None:
    """Write the trace in the only format that LMCache's generator reads."""
    with path.open("w") as file:
        for index, length in enumerate(trace.input_lengths.tolist()):
            hashes = [hex(key) for key in trace.block_keys(index, trace.block_size).tolist()]
            row = {"timestamp": index, "request_id": str(index), "model_name": "m", "seq_len": length}
            print(json.dumps(row | {"chunk_size": trace.block_size, "chunk_hashes": hashes}), file=file)


def as_hub_model(tokenizer: Tokenizer, hub: Path) -> str:
    """Put the tokenizer into a temporary hub cache, since aiperf's workers load it only from there."""
    repository, commit = hub / "models--local--tokenizer", "0" * 40
    shutil.copytree(tokenizer.folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    os.environ.update(HF_HUB_CACHE=str(hub), HF_HUB_OFFLINE="1")
    return "local/tokenizer"


def exactness(dataset: Path, trace: Path) -> tuple[int, int]:
    """Count the first prompts that have the right length, and those that also share the right prefixes."""
    command = [
        *KVCONFORM,
        "audit",
        "-i",
        dataset,
        "--tokenizer=qwen30",
        "--against",
        trace,
        f"-n={CHECKED}",
        "--json",
    ]
    found = json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE).stdout)
    inexact = {one["row"] for one in found["wrong_length"] + found["wrong_sharing"]}
    return found["rows"] - len(found["wrong_length"]), found["rows"] - len(inexact)


def main(args: argparse.Namespace, scratch: Path) -> None:
    tokenizer, dataset, log = (
        load_tokenizer("qwen30"),
        scratch / "dataset.jsonl",
        scratch / "lookup_hashes_0.jsonl",
    )
    write_lookup_log(load_trace(args.trace), log)
    flags = ["--tokenizer", tokenizer.folder, "-o", dataset]
    tools = {
        "kvconform": (args.trace, [*KVCONFORM, "gen-dataset", "-i", args.trace, *flags]),
        "aiperf": (
            args.trace,
            [
                args.aiperf_env / "bin/python",
                Path(__file__).with_name("peer_aiperf.py"),
                args.trace,
                as_hub_model(tokenizer, scratch / "hub"),
                dataset,
            ],
        ),
        "LMCache": (
            log,
            [args.lmcache_env / "bin/lmcache", "tool", "cache-simulator", "gen-dataset", "-i", log, *flags],
        ),
    }
    kvconform_cost = measure(tools["kvconform"][1], dataset)
    lower_bound = copy_and_hash(dataset)
    rows: list[tuple[object, ...]] = [
        (
            "copy and hash",
            lower_bound.seconds,
            lower_bound.seconds / kvconform_cost.seconds,
            round(lower_bound.peak_mib),
        )
    ]
    for name, (source, command) in tools.items():
        cost = kvconform_cost if name == "kvconform" else measure(command, dataset, repeats=1)
        counts = exactness(dataset, source)
        rows.append(
            (name, cost.seconds, cost.seconds / kvconform_cost.seconds, round(cost.peak_mib), *counts)
        )
    columns = [
        "Tool",
        "Seconds",
        "x kvconform",
        "Peak MiB",
        f"Right length, of {CHECKED}",
        "And exact sharing",
    ]
    print(tabulate(rows, columns, "github", floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--aiperf-env", type=Path, required=True, help="a virtual environment with aiperf")
    parser.add_argument("--lmcache-env", type=Path, required=True, help="a virtual environment with lmcache")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
