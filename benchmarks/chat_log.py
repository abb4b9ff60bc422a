"""Times reading a chat log: against a plain loop, in Langfuse's envelopes, and at ten times the size."""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from measure import KVCONFORM, Cost, measure
from tabulate import tabulate

from kvconform.models.templates import template_file
from kvconform.models.tokenizer import load_tokenizer
from kvconform.support.documents import Document

Wrap = Callable[[int, Document, Document], Document]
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


def bare(number: int, body: Document, reply: Document) -> Document:
    return body


def enveloped(number: int, body: Document, reply: Document) -> Document:
    """Return a call as Langfuse exports it, with the request and the reply as JSON strings."""
    row = {
        "id": str(number),
        "trace_id": str(number),
        "type": "GENERATION",
        "start_time": 1_790_000_000 + number,
    }
    return row | {"input": json.dumps(body), "output": json.dumps(reply), "usage_details": {}}


def calls(conversations: Path, with_tools: bool) -> Iterator[tuple[Document, Document]]:
    """Yield the conversations' requests and replies forever. Each round changes all but the system prompt."""
    rows = [json.loads(line) for line in conversations.read_text().splitlines()]
    for number, row in ((number, row) for number in itertools.count() for row in rows):
        system, *turns = row["messages"]
        messages = [system, *(turn | {"content": f"{number} {turn['content'] or ''}"} for turn in turns)]
        messages, tools = (messages, row["tools"]) if with_tools else (messages[1:5], None)
        for end, message in enumerate(messages):
            if message["role"] == "assistant":
                yield {"model": "m", "messages": messages[:end], "tools": tools}, message


def main(conversations: Path, log: Path) -> None:
    tokenizer = load_tokenizer("qwen30")

    def read(requests: int, wrap: Wrap, with_tools: bool = True) -> Cost:
        with log.open("w") as file:
            for number, call in enumerate(itertools.islice(calls(conversations, with_tools), requests)):
                print(json.dumps(wrap(number, *call)), file=file)
        return measure([*KVCONFORM, "estimate", "-i", log, "--tokenizer=qwen30"], repeats=1)

    baseline = read(REQUESTS, bare)
    plain = measure(
        [sys.executable, "-c", PLAIN_LOOP, log, tokenizer.folder, template_file(tokenizer)], repeats=1
    )
    tenfold, short = read(10 * REQUESTS, bare), read(10 * REQUESTS, bare, False)
    compared = [
        ("Bare requests", REQUESTS, baseline, plain, "the plain loop"),
        ("Bare requests", 10 * REQUESTS, tenfold, baseline, "a tenth of them"),
        (
            "In envelopes, with replies",
            10 * REQUESTS,
            read(10 * REQUESTS, enveloped),
            tenfold,
            "the bare ones",
        ),
        ("First turns alone", 100 * REQUESTS, read(100 * REQUESTS, bare, False), short, "a tenth of them"),
    ]
    rows = [
        (
            name,
            f"{count:,}",
            cost.seconds,
            round(cost.peak_mib),
            f"{cost.seconds / base.seconds:.2f} x {other}",
        )
        for name, count, cost, base, other in compared
    ]
    print(tabulate(rows, ["Log", "Requests", "Seconds", "Peak MiB", "Time"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversations", type=Path, help="JSONL of messages and tools")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().conversations, Path(folder, "log.jsonl"))
