"""The `simulate` command, which runs the checks under load on one release and prints their metrics."""

import argparse
import json
from dataclasses import replace

from kvconform.cases.case import Case
from kvconform.cases.variations import parse_number_or_text
from kvconform.cli import runs
from kvconform.cli.help import standalone_parser
from kvconform.errors import InputError
from kvconform.gating.runs import FOR_A_RUNNING_SERVER, SideRunner
from kvconform.gating.sides import EngineSide
from kvconform.installation.builds import require_build
from kvconform.options import options_from
from kvconform.records.record import RunRecord
from kvconform.records.storage import record_text
from kvconform.records.verdict import EXIT_STATUS
from kvconform.reports.load import SweepPoint, as_json
from kvconform.reports.outputs import write_reports
from kvconform.reports.run import simulation_report
from kvconform.reports.text import terminal_lines
from kvconform.support.outputs import message_stream, refuse_clashes, refuse_unwritable, write_text
from kvconform.support.progress import say
from kvconform.support.scratch import scratch_folder

_HIDDEN = ["--vllm-url", *(f"--{name.replace('_', '-')}" for name in FOR_A_RUNNING_SERVER)]
_HELP = {
    "--vllm": "Run this release, image, wheel, checkout or git ref, without weights.",
    "--vllm-python": "Run the vLLM of this environment, without weights.",
    "--repeats": "Check each load with this many seeds. The metrics are from the first seed. Default: 1.",
    "--report-html": "Write the metrics and their plots as one HTML page.",
}


def parser_for(command: str) -> argparse.ArgumentParser:
    description = "Run your load on one release with a virtual clock, and report hit rates and TTFT."
    note = "Other options go to pytest. Exit status: 0 passed, 1 a check failed, 2 inconclusive or bad input."
    parser = standalone_parser(command, description, note)
    parser.add_argument("--json", action="store_true", help="Print a list, with an object for each run.")
    runs.add_options(parser, _HELP, hidden=_HIDDEN)
    parser.set_defaults(repeats=1)
    return parser


def run(command: str, argv: list[str]) -> int:
    """Run `simulate` with these arguments, print and save the metrics, and return the exit status."""
    args, unknown_args = parser_for(command).parse_known_args(argv)
    if args.vllm_url or bool(args.vllm) == bool(args.vllm_python):
        raise InputError("simulate runs a release's own code: give --vllm VERSION or --vllm-python PATH")
    markers = " and ".join(
        ["clocked and not hostile", *(f"({expression})" for expression in args.m if expression.strip())]
    )
    pytest_args = [*runs.pytest_arguments(args, unknown_args), "-m", markers]
    engine = EngineSide(python=args.vllm_python, lmcache=args.lmcache)
    if args.vllm:
        build = require_build(args.vllm)
        engine = replace(engine, vllm=build.version, wheel=build.wheel)
    outputs = runs.output_paths(args)
    with scratch_folder() as scratch:
        runner = SideRunner(options_from(vars(args)), pytest_args, scratch)
        suite = runner.suite(engine)
        cases = [case for case in suite.cases if case.load and not case.has_injected_faults]
        if not cases:
            raise InputError("no case here has a `load` key. Add one, such as `load: {users: 64}`.")
        refuse_unwritable(list(filter(None, outputs)))
        refuse_clashes(list(filter(None, outputs)), suite.inputs())
        with runs.explain_empty_selection(args, cases, "case with a `load`"):
            (record,) = runner.records(engine)
    points = _sweep_points(cases, record)
    report = simulation_report(record, points)
    if outputs[0]:
        write_text(outputs[0], record_text(record))
    write_reports(report, *outputs[1:])
    if args.json:
        print(json.dumps(list(map(as_json, points))), file=message_stream(*outputs))
        say("\n".join(terminal_lines(replace(report, lead=()))))
    else:
        print(*terminal_lines(report), sep="\n", file=message_stream(*outputs))
    return EXIT_STATUS[record.verdict]


def _sweep_points(cases: list[Case], record: RunRecord) -> list[SweepPoint]:
    """Return a point of the sweep for each case that has metrics under load in the record."""
    points = []
    for case in cases:
        case_record = record.case(case.id)
        if case_record.load:
            variation = {name: parse_number_or_text(value) for name, value in case.variation}
            points.append(SweepPoint(case.varied_from or case.id, variation, case_record))
    return points
