"""The `synthesize`, `convert` and `analyze` commands, which resample, convert and describe traces."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command, count, number
from kvconform.models.profiles import load_profile
from kvconform.reports.analysis import analysis_report
from kvconform.reports.outputs import write_reports
from kvconform.reports.text import terminal_lines
from kvconform.support.documents import json_text
from kvconform.support.outputs import message_stream, refuse_clashes
from kvconform.support.wording import count_text
from kvconform.tokenization.volatile.search import find_client_causes
from kvconform.traces import analysis
from kvconform.traces.readers.folders import trace_files
from kvconform.traces.readers.options import ReadOptions
from kvconform.traces.synthesis import synthesize
from kvconform.traces.trace import Trace
from kvconform.traces.writer import write_mooncake

_SYNTHESIS_OPTIONS = {
    "speedup_ratio": (number, "X", "Divide the gaps between arrivals by this."),
    "prefix_root_multiplier": (count, "N", "Spread the sessions over this many copies of the prefix tree."),
    "prefix_len_multiplier": (number, "X", "Scale the shared part of each prompt."),
    "prompt_len_multiplier": (number, "X", "Scale the unshared part of each prompt."),
    "output_len_multiplier": (number, "X", "Scale each output."),
    "input_len_filter": (count, "N", "Write no prompt that is longer than this."),
}


def add_commands(commands: Commands) -> None:
    parser = command(commands, "synthesize", _synthesize)
    arguments.add_trace_input(parser)
    parser.add_argument(
        "-o", "--output", type=arguments.path, required=True, metavar="FILE", help="The file to write."
    )
    parser.add_argument(
        "--num-requests", type=count, required=True, metavar="N", help="The number of requests to write."
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="The seed of the resampling. Default: %(default)s."
    )
    for name, (kind, metavar, help) in _SYNTHESIS_OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=help)

    parser = command(commands, "convert", _convert)
    arguments.add_trace_input(parser)
    parser.add_argument(
        "-o", "--output", type=arguments.path, required=True, metavar="FILE", help="The file to write."
    )

    parser = command(commands, "analyze", _analyze)
    arguments.add_trace_input(parser)
    parser.add_argument(
        "--synthesis",
        type=arguments.path,
        nargs="+",
        metavar="PATH",
        help="Show this second trace beside the first.",
    )
    parser.add_argument("--profile", metavar="NAME", help="Give cache sizes in GiB for this model.")
    parser.add_argument(
        "--layout",
        type=arguments.path,
        metavar="FILE",
        help="Give cache sizes in GiB for this output of `kvconform layout --json`.",
    )
    arguments.add_tensor_parallel_size(parser)
    parser.add_argument(
        "--show-text",
        action="store_true",
        help="Quote the prompts where they diverge.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON in place of tables.")
    parser.add_argument(
        "--html", type=arguments.path, metavar="FILE", help="Also write one HTML page with plots."
    )


def _synthesize(args: argparse.Namespace) -> None:
    """Resample a trace to any size or shape, as a Mooncake trace."""
    knobs = {name: value for name in _SYNTHESIS_OPTIONS if (value := getattr(args, name))}
    trace = synthesize(arguments.read_trace(args, args.output), args.num_requests, seed=args.seed, **knobs)
    write_mooncake(args.output, trace)
    _print_written(args.output, trace)


def _convert(args: argparse.Namespace) -> None:
    """Write a log as a Mooncake trace, which has its lengths and shared prefixes but no text."""
    trace = arguments.read_trace(args, args.output)
    write_mooncake(args.output, trace, with_sessions=True)
    _print_written(args.output, trace)


def _print_written(output: Path, trace: Trace) -> None:
    print(
        f"Wrote {output}: {count_text(len(trace), 'request')}, {trace.input_lengths.sum():,} prompt tokens "
        f"over {trace.arrivals[-1]:,.1f} s, in blocks of {trace.block_size}.",
        file=message_stream(output),
    )


def _analyze(args: argparse.Namespace) -> None:
    """Describe a trace: lengths, sessions, arrivals, reuse, and hit rate against cache size."""
    source = arguments.read_trace(args, args.html)
    traces = {"trace": source}
    ks_distances = None
    if args.synthesis:
        refuse_clashes([args.html], trace_files(args.synthesis))
        # A trace from `synthesize` states its block size, but another tool's may not.
        synthesis = replace(
            arguments.trace_source(args),
            paths=args.synthesis,
            options=ReadOptions(block_size=source.block_size),
        ).trace()
        traces = {"source": source, "synthesis": synthesis}
        ks_distances = {
            "input_tokens": analysis.ks_distance(source.input_lengths, synthesis.input_lengths),
            "output_tokens": analysis.ks_distance(source.output_lengths, synthesis.output_lengths),
        }
    profile_path = load_profile(args.profile).path if args.profile else None
    refuse_clashes([args.html], filter(None, [args.layout, profile_path]))
    kv_bytes = arguments.kv_bytes_per_token(args, source)
    measured = {label: (trace, analysis.measure_reuse(trace)) for label, trace in traces.items()}
    sizes = analysis.cache_sizes([reuse for _, reuse in measured.values()])
    summaries = {label: analysis.summarize(*pair, sizes, kv_bytes) for label, pair in measured.items()}

    title = " beside ".join(
        ", ".join(path.name for path in paths) for paths in (args.input, args.synthesis) if paths
    )
    client = find_client_causes(arguments.trace_source(args), source, range(len(source)), args.show_text)
    if client.parts is not None:
        next(iter(summaries.values()))["misses"] = list(map(asdict, client.parts))
    report = analysis_report(title, measured, summaries, ks_distances, client)
    write_reports(report, args.html, None)
    stream = message_stream(args.html)
    if args.json:
        print(
            json_text(summaries | {"ks_distance": ks_distances} if ks_distances else summaries["trace"]),
            end="",
            file=stream,
        )
    else:
        print(*terminal_lines(report), sep="\n", file=stream)
