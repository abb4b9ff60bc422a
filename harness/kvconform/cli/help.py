"""The layout of `--help`: the groups of commands, and the example that ends each command's help."""

import argparse
import textwrap
from collections.abc import Mapping

_WIDTH = 79
GROUPS = {
    "Start here": ("init", "gate", "simulate", "explain", "test"),
    "Investigate an upgrade": ("bisect", "compare", "layout", "regressions"),
    "Study traffic without an engine": ("analyze", "estimate", "summarize-log"),
    "Make traces and datasets": ("convert", "synthesize", "gen-dataset", "audit", "materialize", "verify"),
    "Manage engines and models": ("engines", "serve", "profile"),
}
EXAMPLES = {
    "init": "--config kubernetes.yaml -i requests.jsonl",
    "gate": "0.35.0 0.36.0",
    "simulate": "--vary scale=2 --vary replicas=2,3,4 --target ttft_p90=2",
    "explain": "--vllm 0.36.0 --report-html why.html",
    "test": "--vllm 0.36.0 -k qwen30",
    "bisect": "0.27.1 0.29.0 -k gptoss-trace-endings",
    "compare": "baseline.json run.json --html verdict.html",
    "layout": "--vllm 0.36.0 --profile qwen3next --kv-gib 40",
    "regressions": "window-endings",
    "analyze": "-i requests.jsonl --tokenizer qwen30",
    "estimate": "-i trace.jsonl --vllm 0.36.0 --num-blocks 100000",
    "summarize-log": "vllm.log",
    "convert": "-i requests.jsonl --tokenizer qwen30 -o trace.jsonl",
    "synthesize": "-i trace.jsonl -o larger.jsonl --num-requests 100000",
    "gen-dataset": "-i trace.jsonl --tokenizer qwen30 --format aiperf",
    "audit": "-i dataset.jsonl --tokenizer qwen30 --against trace.jsonl",
    "materialize": "case cases/chat.yaml --output-root out",
    "materialize case": "cases/chat.yaml --output-root out",
    "materialize fixed": (
        "--model qwen30 --input-tokens 48 --output-tokens 16 --requests 5 --per-gpu-rate 1.5 --tp 2 "
        "--output-root out"
    ),
    "materialize trace": (
        "--base-public base.csv --base-private base.jsonl --output-tokens 128 --tp 4 --output-root out"
    ),
    "verify": "out",
    "engines": "list",
    "engines list": "",
    "engines install": "--vllm 0.36.0",
    "engines remove": "vllm-0.35.0",
    "serve": "--vllm 0.36.0 --port 8000",
    "profile": "Qwen/Qwen3-8B --name qwen8",
}


def add_help_text(
    parser: argparse.ArgumentParser, description: str, note: str = ""
) -> argparse.ArgumentParser:
    """Set a command's description, and end its help with the note and an example. Returns the parser."""
    example = f"{parser.prog} {EXAMPLES[parser.prog.removeprefix('kvconform ')]}".strip()
    parser.description = textwrap.fill(description, _WIDTH)
    parser.epilog = f"{textwrap.fill(note, _WIDTH)}\n\nexample:\n  {example}".lstrip()
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    return parser


def standalone_parser(command: str, description: str, note: str) -> argparse.ArgumentParser:
    """Return the parser of a command that also takes pytest's options."""
    return add_help_text(
        argparse.ArgumentParser(f"kvconform {command}", allow_abbrev=False), description, note
    )


def summary_of(parser: argparse.ArgumentParser) -> str:
    """Return the first sentence of a command's description."""
    return " ".join((parser.description or "").split()).partition(". ")[0].rstrip(".") + "."


def overview(commands: Mapping[str, argparse.ArgumentParser]) -> str:
    """Return the commands by group, each with its summary."""
    lines = []
    for group, names in GROUPS.items():
        lines += ["", f"{group}:"]
        for name in names:
            start = f"  {name:<15}"
            lines += textwrap.wrap(
                summary_of(commands[name]), _WIDTH, initial_indent=start, subsequent_indent=" " * len(start)
            )
    return "\n".join(lines)
