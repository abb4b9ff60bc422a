"""Reading a chat log, beside a plain loop of template and tokenizer, and at ten times the size."""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

from measure import KVCONFORM, measure
from tabulate import tabulate

from kvconform.models.templates import template_file
from kvconform.models.tokenizer import load_tokenizer

REQUESTS = 2_000
PLAIN_LOOP = """
import json, sys
from transformers import AutoTokenizer
tokenizer, template = AutoTokenizer.from_pretrained(sys.argv[2]), open(sys.argv[3]).read()
for line in open(sys.argv[1]):
    body = json.loads(line)
    messages, tools = body["messages"], body["tools"]
    tokenizer.apply_chat_template(messages, tools, chat_template=template, add_generation_prompt=True)
"""


def write_log(conversations: Path, log: Path, requests: int) -> None:
    """The conversations over and over, as request bodies. In each round all but the system prompt is new."""
    rows = [json.loads(line) for line in conversations.read_text().splitlines()]

    def bodies(number: int) -> list[str]:
        lines = []
        for row in rows:
            system, *turns = row["messages"]
            messages = [system, *(turn | {"content": f"{number} {turn['content'] or ''}"} for turn in turns)]
            ends = (end for end, message in enumerate(messages) if message["role"] == "assistant")
            lines += [
                json.dumps({"model": "m", "messages": messages[:end], "tools": row["tools"]}) for end in ends
            ]
        return lines

    with log.open("w") as file:
        for line in itertools.islice(itertools.chain.from_iterable(map(bodies, itertools.count())), requests):
            print(line, file=file)


def main(conversations: Path, log: Path) -> None:
    tokenizer = load_tokenizer("qwen30")
    estimate = [*KVCONFORM, "estimate", "-i", log, "--tokenizer=qwen30"]
    write_log(conversations, log, REQUESTS)
    plain = measure(
        [sys.executable, "-c", PLAIN_LOOP, log, tokenizer.folder, template_file(tokenizer)], repeats=1
    )
    ours = measure(estimate, repeats=1)
    write_log(conversations, log, 10 * REQUESTS)
    tenfold = measure(estimate, repeats=1)
    rows = [
        ("A plain loop", plain.seconds, round(plain.peak_mib), None),
        ("estimate", ours.seconds, round(ours.peak_mib), ours.seconds / plain.seconds),
        ("estimate, ten times", tenfold.seconds, round(tenfold.peak_mib), tenfold.seconds / ours.seconds),
    ]
    print(tabulate(rows, ["Process", "Seconds", "Peak MiB", "x the row above"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversations", type=Path, help="JSONL of messages and tools")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().conversations, Path(folder, "log.jsonl"))
