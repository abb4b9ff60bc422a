"""The `gen-dataset` and `audit` commands, which write and check datasets for benchmark tools."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command, count
from kvconform.datasets.audit import audit
from kvconform.datasets.formats import DATASET_FORMATS, BenchmarkRun
from kvconform.datasets.writing import sample_request_indices, write_dataset
from kvconform.errors import warn
from kvconform.models.profiles import profile_for
from kvconform.models.tokenizer import load_tokenizer
from kvconform.reports.audit import audit_report
from kvconform.reports.text import terminal_lines
from kvconform.support.documents import json_text
from kvconform.support.files import is_gzip
from kvconform.support.outputs import message_stream, refuse_clashes
from kvconform.support.wording import agreeing, count_text
from kvconform.traces.readers.options import ReadOptions


def add_commands(commands: Commands) -> None:
    parser = command(commands, "gen-dataset", _gen_dataset)
    arguments.add_trace_input(parser, tokenizer="required")
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=arguments.path,
        default=Path("bench_dataset.jsonl"),
        metavar="FILE",
        help="The file to write. Default: %(default)s.",
    )
    add(
        "--output-len",
        type=count,
        metavar="N",
        help="The length of each output. Default: the trace's, else 128.",
    )
    add(
        "--format",
        choices=DATASET_FORMATS,
        default="vllm",
        help="The benchmark tool that will read the dataset. Default: %(default)s.",
    )
    add(
        "--verify",
        choices=("sample", "full"),
        default="sample",
        help="How many of the written prompts to tokenize again. Default: %(default)s.",
    )
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="The seed that chooses the prompts' words. Default: %(default)s.",
    )
    add(
        "--server-adds-bos",
        action="store_true",
        help="Make each prompt one token shorter, because the server adds a BOS token.",
    )
    add(
        "--url",
        default="http://127.0.0.1:8000",
        help="The server's address in the printed benchmark command. Default: %(default)s.",
    )
    add("--served-model", metavar="NAME", help="The model's name in the printed benchmark command.")

    parser = command(commands, "audit", _audit)
    arguments.add_trace_input(parser, tokenizer="required")
    add = parser.add_argument
    add(
        "--against",
        type=arguments.path,
        nargs="+",
        metavar="TRACE",
        help="The trace that the dataset was made from. The trace options then apply to it.",
    )
    add("--server-adds-bos", action="store_true", help="Count the BOS token that a server would add.")
    add("--json", action="store_true", help="Print every inexact row, as JSON.")


def _audit(args: argparse.Namespace) -> int:
    """Find the rows of any tool's dataset whose length or sharing is wrong. Exits 1 if there are some."""
    dataset = arguments.trace_source(args, args.server_adds_bos)
    trace = None
    if args.against:
        trace = replace(dataset, paths=args.against).trace(args.max_samples)
        dataset = replace(dataset, options=ReadOptions(skip_bad_rows=args.skip_bad_rows))
    result = audit(dataset, trace, args.max_samples)
    if args.json:
        print(json_text(asdict(result) | {"inexact_rows": result.inexact_rows}), end="")
    else:
        print(*terminal_lines(audit_report(result)), sep="\n")
    return int(result.has_faults)


def _gen_dataset(args: argparse.Namespace) -> None:
    """Write prompts with exactly a trace's lengths and shared prefixes, for a benchmark tool."""
    trace = arguments.read_trace(args, args.output).without_token_paths()
    trace = trace.with_output_length(args.output_len) if args.output_len else trace
    tokenizer = load_tokenizer(args.tokenizer, args.trust_remote_code)
    profile = profile_for(args.tokenizer)
    refuse_clashes([args.output], [*tokenizer.files, *([profile.path] if profile and profile.path else [])])
    if profile and (too_long := (~trace.fits(profile.max_model_len)).sum()):
        warn(
            f"{count_text(too_long, 'request')} {agreeing(too_long, 'are over')} {profile.name}'s length "
            f"of {profile.max_model_len:,} tokens. "
            "Such a request is written, but a server with that --max-model-len will reject it."
        )
    format = DATASET_FORMATS[args.format]
    verified = list(range(len(trace))) if args.verify == "full" else sample_request_indices(trace)
    write_dataset(args.output, trace, tokenizer, format, verified, args.seed, args.server_adds_bos)

    checked = f"{len(verified):,} requests: each is exact in length and sharing."
    lines = [
        f"Wrote {args.output}: {count_text(len(trace), 'request')}, "
        f"{trace.input_lengths.sum():,} prompt tokens.",
        f"Tokenizer {tokenizer.name}: {tokenizer.origin}.",
        f"Re-encoded all {checked}"
        if len(verified) == len(trace)
        else f"Re-encoded a sample of {checked} --verify full checks every one.",
    ]
    would_grow = tokenizer.added_before + tokenizer.added_after > 0 and not args.server_adds_bos
    body = {"add_special_tokens": False} if would_grow else {}
    model = args.served_model or args.trace_model or (profile.tokenizer if profile else args.tokenizer)
    unpacked = args.output.with_suffix("") if is_gzip(args.output) else args.output
    benchmark = BenchmarkRun(str(unpacked), len(trace), model, str(tokenizer.folder), args.url, body)
    if line := format.command_line(benchmark):
        lines += ["Unpack it, and run it with:" if is_gzip(args.output) else "Run it with:", line]
    elif would_grow:
        lines.append(
            "Send these prompts with add_special_tokens false, or write them with --server-adds-bos."
        )
    print(*lines, sep="\n", file=message_stream(args.output))
