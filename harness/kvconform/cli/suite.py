"""init, profile, test and compare."""

import argparse
import os
import warnings
from pathlib import Path

from kvconform.cases.starter import TRACE_REQUESTS, own_trace_case, write_starter
from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command
from kvconform.errors import InputWarning
from kvconform.models.describe import describe_model
from kvconform.models.profiles import is_profile, load_profile
from kvconform.records.causes import Diagnosis
from kvconform.records.compare import compare
from kvconform.records.policy import load_policy
from kvconform.records.storage import load_record
from kvconform.reports.comparison import comparison_report
from kvconform.reports.outputs import write_reports
from kvconform.reports.text import terminal_lines
from kvconform.support.outputs import refuse_clashes, stream_beside
from kvconform.support.places import CHECKS
from kvconform.support.yaml_files import yaml_text

GATES = {
    "gate": "Run two releases on the same cases: what the upgrade costs, why, and which flag mends it.",
    "bisect": "Find the first release of vLLM or LMCache that blocks.",
}


def add_commands(commands: Commands) -> None:
    for name, description in GATES.items():
        commands.add_parser(name, help=description)

    parser = command(commands, "init", _init)
    parser.add_argument(
        "folder", type=arguments.path, nargs="?", default=Path("cases"), help="default: cases"
    )
    parser.add_argument(
        "--model", default="qwen30", help="a profile, a hub name or a model's folder; default: qwen30"
    )
    arguments.add_tokenizer_folder(parser)
    arguments.add_trace_input(parser, required=False, model_flag="--trace-model")

    parser = command(commands, "profile", _profile)
    parser.add_argument("model", help="a hub name, or a folder with config.json and the tokenizer")
    parser.add_argument("--name", help="the profile's name, which starts its test ids")
    arguments.add_remote_code(parser)

    commands.add_parser(
        "test", help="Run the checks on ./cases, or on the cases named. Takes the options of pytest."
    )

    parser = command(commands, "compare", _compare)
    parser.add_argument("old", type=arguments.path)
    parser.add_argument("new", type=arguments.path)
    parser.add_argument(
        "--accept", nargs="+", action="extend", default=[], metavar="NAME", help="changes to let through"
    )
    parser.add_argument(
        "--policy",
        type=arguments.path,
        metavar="FILE",
        help="default: any lost hit or changed behaviour blocks",
    )
    parser.add_argument("--html", type=arguments.path, metavar="FILE")
    parser.add_argument("--markdown", type=arguments.path, metavar="FILE")


def _init(args: argparse.Namespace) -> None:
    """Write a starter cases folder, with a case for your trace if you give one."""
    own_trace = None
    if args.input:
        args.max_samples = min(args.max_samples or TRACE_REQUESTS, TRACE_REQUESTS)
        own_trace = own_trace_case(
            args.folder, args.input, arguments.reader_options(args), len(arguments.read_trace(args))
        )
        warnings.simplefilter("ignore", InputWarning)  # the case reads the trace again
    profile = (
        load_profile(args.model)
        if is_profile(args.model)
        else describe_model(args.model, None, args.trust_remote_code)
    )
    tokenizer_folder = arguments.tokenizer_folder(args, profile.name)
    ids = write_starter(args.folder, profile, own_trace, tokenizer_folder, args.trust_remote_code)
    print(f"Wrote {args.folder} with these cases and their snapshots:", *ids, sep="\n  ")
    print(
        "Next: kvconform gate OLD_VLLM NEW_VLLM"
        + (f" --cases {args.folder}" if args.folder != Path("cases") else "")
    )


def _profile(args: argparse.Namespace) -> None:
    """Print a model profile, to save as NAME.profile.yaml beside your cases."""
    profile = describe_model(args.model, args.name, args.trust_remote_code)
    print(yaml_text(profile.as_document(Path()), block=True), end="")


def run_checks(options: list[str]) -> int:
    import pytest

    from kvconform.options import join_values

    # Apart from this folder's own pytest settings, and with no bare path, which remote workers refuse.
    own = ["-p", "kvconform.plugin", "-p", "kvconform.plugin.command"]
    own += ["--noconftest", f"--config-file={os.devnull}", f"--rootdir={CHECKS}"]
    own += [f"--override-ini=cache_dir={Path('.pytest_cache').absolute()}", "--pyargs", "kvconform.checks"]
    status = pytest.main([*own, *join_values(options)])
    return 2 if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED) else int(status)


def _compare(args: argparse.Namespace) -> int:
    """Say what changed between two run records. Exits 1 if a change blocks, and 2 if it cannot tell."""
    refuse_clashes([args.html, args.markdown], filter(None, [args.old, args.new, args.policy]))
    policy = load_policy(args.policy) if args.policy else None
    comparison = compare(load_record(args.old), load_record(args.new), args.accept, policy)
    untried = [
        Diagnosis(name, why_untried="that takes the reruns of `kvconform gate`")
        for name in comparison.costly_cases
    ]
    report = comparison_report(comparison, [] if comparison.gaps else untried)
    write_reports(report, args.html, args.markdown)
    print(*terminal_lines(report), sep="\n", file=stream_beside(args.html, args.markdown))
    return comparison.exit_status
