"""What input at and past the stated limits costs, in CPU-seconds and peak memory. Needs 3 GB of disk."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path

from measure import KVCONFORM
from tabulate import tabulate

from kvconform.support import limits

CSV_HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
TRACE_CASE = "model: qwen30\nkind: trace\n"
Trial = tuple[str, list[object]]


def write(name: str, parts: Iterable[str]) -> str:
    with Path(name).open("w") as file:
        file.writelines(parts)
    return name


def row(tokens: int, block_size: int = 512, **more: object) -> str:
    ids = list(range(-(-tokens // block_size)))
    fields = {"timestamp": 0, "input_length": tokens, "output_length": 1, "hash_ids": ids}
    return json.dumps(fields | {"block_size": block_size} | more) + "\n"


def case(text: str) -> list[object]:
    return ["materialize", "case", write("case.yaml", [text]), "--output-root", "out"]


def trace(parts: Iterable[str]) -> list[object]:
    return ["estimate", "-i", write("trace", parts)]


def past_a_limit() -> Iterator[Trial]:
    yield (
        "YAML merge keys",
        case((Path(__file__).parents[1] / "harness/tests/data/tricky/merge-keys.yaml").read_text()),
    )
    yield "YAML, 1 MiB of values", case("a: [" + "1," * 520_000 + "]")
    yield "YAML, size", case("#" * 2**21)
    yield "YAML, nesting", case("a: " + "[" * 500_000)
    yield "Matrix", case(f"{TRACE_CASE}source: {{generator: chat}}\nmatrix: {{seed: {list(range(20_000))}}}")
    yield "Generated requests", case(f"{TRACE_CASE}source: {{generator: chat, sessions: 9999999, turns: 9}}")
    yield "CSV columns", trace([CSV_HEADER, *(f",c{n}" for n in range(5_000_000))])
    yield "A line", trace(["x" * (limits.LINE_CHARACTERS + 1)])
    yield "Thirty longest lines, no header", trace(repeat("x" * (limits.LINE_CHARACTERS - 1) + "\n", 30))
    yield "A JSON document", trace(chain(["[\n"], repeat(row(9).strip() + ",\n", 800_000)))
    yield "JSON nesting", trace(['{"a":' * 1_000_000])
    yield "A prompt", trace([row(limits.PROMPT_TOKENS + 1)])
    yield "A block size", trace([row(9, limits.BLOCK_TOKENS + 1)])
    yield "Blocks", trace([CSV_HEADER, *repeat("\n2024-05-10 00:00:00,10000000,1", 100_000)])
    source = write("trace", [row(1_000_000)])
    yield "Synthesized blocks", ["synthesize", "-i", source, "-o", "out", "--num-requests", limits.REQUESTS]
    yield (
        "LMCache's capacity",
        ["estimate", "-i", source, "--lmcache=0.5.7", "--lmcache-gib=1e308", "--profile=qwen30"],
    )


def at_a_limit() -> Iterator[Trial]:
    for size in (512, 16):
        source = write("trace", [row(limits.PROMPT_TOKENS, size)])
        yield (
            f"The longest prompt, blocks of {size}",
            ["gen-dataset", "-i", source, "--tokenizer=qwen30", "-o", "out"],
        )
    yield "Thirty lines of 60 MiB", trace(repeat(row(9, note="x" * 60 * 2**20), 30))
    rows = (f"\n2024-05-10 00:00:{n / 60_000:09.6f},{n % 4000 + 1},9" for n in range(3_000_000))
    yield "-n 100 of 3 million rows", [*trace(chain([CSV_HEADER], rows)), "-n", 100]


def cost(name: str, arguments: list[object]) -> tuple[str, int, float, int]:
    """Measure a command with GNU time, since a direct child's peak memory would include this process's."""
    command = ["time", "-f", "%U %S %M", "-o", "cost", *KVCONFORM, *map(str, arguments)]
    status = subprocess.run(command, capture_output=True).returncode
    user, system, kib = Path("cost").read_text().split()[-3:]
    return name, status, float(user) + float(system), int(kib) // 1024


if __name__ == "__main__":
    if not shutil.which("time"):
        raise SystemExit("This needs GNU time.")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        table = [cost(*trial) for trial in chain(past_a_limit(), at_a_limit())]
    print(tabulate(table, ["Input", "Status", "CPU-seconds", "Peak MiB"], "github", floatfmt=".1f"))
