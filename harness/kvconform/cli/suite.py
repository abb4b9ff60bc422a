"""test and compare."""

import argparse
import os
from pathlib import Path

from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command
from kvconform.records.causes import Diagnosis
from kvconform.records.compare import compare
from kvconform.records.policy import load_policy
from kvconform.records.storage import load_record
from kvconform.reports.comparison import comparison_report
from kvconform.reports.outputs import write_reports
from kvconform.reports.text import terminal_lines
from kvconform.support.outputs import refuse_clashes, stream_beside
from kvconform.support.places import CHECKS


def add_commands(commands: Commands) -> None:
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
    report = comparison_report(comparison, untried if comparison.verdict == "BLOCKED" else [])
    write_reports(report, args.html, args.markdown)
    print(*terminal_lines(report), sep="\n", file=stream_beside(args.html, args.markdown))
    return comparison.exit_status
