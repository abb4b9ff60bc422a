"""The CPU time of reading logs, against that of another checkout of kvconform, in alternating rounds."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from chat_log import bare, calls, enveloped
from tabulate import tabulate

from kvconform.support.documents import Document

THIS_HARNESS = Path(__file__).parents[1] / "harness"
READER = """
import sys, time
from kvconform import load_trace
for path in sys.stdin:
    start = time.process_time()
    tokens = load_trace(path.strip(), tokenizer="qwen30").input_lengths.sum()
    print(time.process_time() - start, tokens, flush=True)
"""


def as_a_span(number: int, body: Document, reply: Document) -> Document:
    """Return an export request of OTLP with one span."""
    stated = {"input.messages": body["messages"], "output.messages": [reply]}
    pairs = [
        {"key": f"gen_ai.{key}", "value": {"stringValue": json.dumps(one)}} for key, one in stated.items()
    ]
    span = {"name": "chat", "traceId": str(number), "spanId": "2", "parentSpanId": "1", "attributes": pairs}
    span["startTimeUnixNano"] = str((1_790_000_000 + number) * 10**9)
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}


LOGS = (
    ("Bare requests with tools", bare, True, 100),
    ("Langfuse, with tools and replies", enveloped, True, 100),
    ("First turns, bare", bare, False, 500),
    ("First turns, Langfuse", enveloped, False, 500),
    ("First turns, OTLP", as_a_span, False, 500),
)


def reader(harness: Path) -> "subprocess.Popen[str]":
    """Start a process that reads each log that it is sent. Imports are then no part of the times."""
    variables = os.environ | {
        "PYTHONPATH": str(harness),
        "PYTHONWARNINGS": "ignore",
        "RAYON_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", "-c", READER]
    return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def read(process: "subprocess.Popen[str]", log: Path) -> tuple[float, int]:
    """Return the CPU time of one reading, and the log's prompt tokens."""
    assert process.stdin
    assert process.stdout
    print(log, file=process.stdin, flush=True)
    seconds, tokens = process.stdout.readline().split()
    return float(seconds), int(tokens)


def main(conversations: Path, other: Path, rounds: int, log: Path) -> None:
    rows = []
    with reader(other) as other_reader, reader(THIS_HARNESS) as this_reader:
        for name, wrap, with_tools, requests in LOGS:
            chosen = enumerate(itertools.islice(calls(conversations, with_tools), requests))
            log.write_text("".join(json.dumps(wrap(number, *call)) + "\n" for number, call in chosen))
            if read(other_reader, log)[1] != read(this_reader, log)[1]:
                sys.exit(f"{name}: the two checkouts read different prompts")
            times: dict[object, list[float]] = {other_reader: [], this_reader: []}
            for number in range(rounds):
                for process in (other_reader, this_reader) if number % 2 else (this_reader, other_reader):
                    times[process].append(read(process, log)[0])
            ratios = [new / old for old, new in zip(times[other_reader], times[this_reader], strict=True)]
            medians = map(statistics.median, (times[other_reader], times[this_reader], ratios))
            rows.append((name, f"{requests:,}", *medians, f"{min(ratios):.2f} to {max(ratios):.2f}"))
    headings = ["Log", "Requests", "Other, CPU s", "This, CPU s", "Median ratio", "Ratios"]
    print(tabulate(rows, headings, "github", floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversations", type=Path, help="JSONL of messages and tools")
    parser.add_argument("other", type=Path, help="the harness folder of the other checkout")
    parser.add_argument("--rounds", type=int, default=16)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(args.conversations, args.other, args.rounds, Path(folder, "log.jsonl"))
