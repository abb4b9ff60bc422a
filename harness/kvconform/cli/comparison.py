"""The `compare` command, which gives the verdict on two stored run records."""

import argparse

from kvconform.cases.loading import POLICY_FILE
from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command
from kvconform.gating.policies import choose_policy
from kvconform.records.causes import Diagnosis, cases_to_diagnose
from kvconform.records.compare import compare
from kvconform.records.storage import load_record
from kvconform.reports.comparison import comparison_report
from kvconform.reports.outputs import write_reports
from kvconform.reports.text import terminal_lines
from kvconform.support.outputs import message_stream, refuse_clashes


def add_commands(commands: Commands) -> None:
    parser = command(commands, "compare", _compare)
    parser.add_argument("old", type=arguments.path, help="The run record of what you run now.")
    parser.add_argument("new", type=arguments.path, help="The run record of what you want to run.")
    add_policy_options(parser)
    parser.add_argument(
        "--html", type=arguments.path, metavar="FILE", help="Write the verdict as one HTML page."
    )
    parser.add_argument(
        "--markdown", type=arguments.path, metavar="FILE", help="Write the verdict as Markdown."
    )


def add_policy_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say which changes block. `gate` and `bisect` have them too."""
    parser.add_argument(
        "--policy",
        type=arguments.path,
        metavar="FILE",
        help=f"The policy file that says which changes block. Default: {POLICY_FILE} among the cases.",
    )
    parser.add_argument(
        "--accept",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="Do not block on these changes, named as the verdict prints them.",
    )


def _compare(args: argparse.Namespace) -> int:
    """Give the verdict on two stored run records. Exits 1 if a change blocks, and 2 if it cannot tell."""
    policy = choose_policy(args.policy, [])
    refuse_clashes([args.html, args.markdown], filter(None, [args.old, args.new, policy.path]))
    comparison = compare(load_record(args.old), load_record(args.new), args.accept, policy)
    untried = [
        Diagnosis(name, why_untried="only `kvconform gate` can rerun the new release")
        for name in cases_to_diagnose(comparison)
    ]
    report = comparison_report(comparison, untried)
    write_reports(report, args.html, args.markdown)
    print(*terminal_lines(report), sep="\n", file=message_stream(args.html, args.markdown))
    return comparison.exit_status
