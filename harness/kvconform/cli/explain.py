"""The `explain` command, which says why each token missed and which changes would win tokens back."""

import argparse
import json
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from kvconform.cases.case import Case
from kvconform.cli import arguments, runs, simulate
from kvconform.cli.help import standalone_parser
from kvconform.errors import InputError
from kvconform.explaining.cases import Explainer
from kvconform.explaining.logs import explain_log
from kvconform.gating.engines import SideEngines
from kvconform.gating.runs import SideRunner
from kvconform.gating.sides import EngineSide
from kvconform.installation import environments
from kvconform.options import Options, non_negative_number, options_from
from kvconform.records.explanation import Explanation
from kvconform.records.record import RunRecord
from kvconform.records.storage import record_text
from kvconform.records.verdict import EXIT_STATUS
from kvconform.reports.explanation import explanation_json, explanation_report
from kvconform.reports.model import Report
from kvconform.reports.names import join_with_braces
from kvconform.reports.outputs import write_reports
from kvconform.reports.simulation import simulation_report
from kvconform.reports.text import terminal_lines
from kvconform.support.outputs import message_stream, refuse_clashes, refuse_unwritable, write_text
from kvconform.support.progress import say
from kvconform.support.scratch import scratch_folder
from kvconform.traces.readers.folders import trace_files

_HELP = simulate.HELP | {
    "--tokenizer": "With -i, the tokenizer for the log's text: a profile, a Hugging Face name or a folder. "
    "Otherwise PROFILE=PATH, which loads a model profile's tokenizer from a local folder.",
    "--repeats": "Check each load with this many seeds. The explanation is of the first. Default: 1.",
    "--report-html": "Write the explanation as one HTML page, with charts and example requests.",
    "-n": "Run this many simulations at once. Default: one case, and then one fix on each core.",
}
# With -i these options have a meaning. Any other of `simulate` needs an engine.
_WITH_A_LOG = ("tokenizer", "trust_remote_code", "report_html", "report_markdown", "repeats")


def parser_for(command: str) -> argparse.ArgumentParser:
    description = "Say why each token missed the cache, and try fixes on the same traffic."
    note = (
        "With -i, no engine runs, and only the client's causes are found. Without it, the cases are "
        "simulated as by `simulate`, and other options go to pytest. "
        "Exit status: 0 explained, 1 a check failed, 2 inconclusive or bad input."
    )
    parser = standalone_parser(command, description, note)
    add = parser.add_argument
    add("--json", action="store_true", help="Print a list, with an object for each case.")
    add("--show-text", action="store_true", help="Quote the prompts where they diverge.")
    add(
        "--remedy-budget",
        type=non_negative_number,
        default=600.0,
        metavar="SECONDS",
        help="The time for the reruns that try fixes. Default: 600.",
    )
    runs.add_options(parser, _HELP, hidden=simulate.HIDDEN)
    arguments.add_trace_input(parser, required=False, tokenizer=None, count_flags=["--max-samples"])
    parser.set_defaults(repeats=1)
    return parser


def run(command: str, argv: list[str]) -> int:
    """Run `explain` with these arguments, print and save the explanation, and return the exit status."""
    parser = parser_for(command)
    args, unknown_args = parser.parse_known_args(argv)
    outputs = runs.output_paths(args)
    refuse_unwritable(list(filter(None, outputs)))
    if args.input:
        parser.parse_args(argv)  # Nothing goes to pytest, so an unknown argument is an error.
        explanations = [_explain_a_log(args, outputs)]
        report, status = explanation_report(explanations), 0
    else:
        record, explanations = _explain_cases(args, unknown_args, outputs)
        report, status = _report_with_checks(record, explanations), EXIT_STATUS[record.verdict]
        if outputs[0]:
            write_text(outputs[0], record_text(record))
    write_reports(report, *outputs[1:])
    if args.json:
        print(json.dumps(list(map(explanation_json, explanations))), file=message_stream(*outputs))
        say("\n".join(terminal_lines(replace(report, lead=(), findings=()))))
    else:
        print(*terminal_lines(report), sep="\n", file=message_stream(*outputs))
    return status


def _explain_a_log(args: argparse.Namespace, outputs: list[Path | None]) -> Explanation:
    options = vars(options_from(vars(args)))
    given = [name for name, value in options.items() if value != getattr(Options(), name)]
    if flags := [name for name in given if name not in _WITH_A_LOG] + [
        name for name in "kmp" if vars(args)[name]
    ]:
        flag = (
            "--junitxml"
            if flags[0] == "xmlpath"
            else "-" * min(len(flags[0]), 2) + flags[0].replace("_", "-")
        )
        raise InputError(
            f"{flag} does not go with -i, which runs no engine. To explain a log on your deployment, run "
            "`kvconform init --config FILE -i LOG`, and then `kvconform explain` without -i."
        )
    if args.n:
        raise InputError("-n does not go with -i. To read only the first requests, give --max-samples N.")
    args.tokenizer = args.tokenizer[-1] if args.tokenizer else None
    refuse_clashes(outputs, [*trace_files(args.input), *filter(None, [args.chat_template])])
    name = ", ".join(path.name for path in args.input)
    return explain_log(name, arguments.trace_source(args), arguments.read_trace(args), args.show_text)


def _explain_cases(
    args: argparse.Namespace, unknown_args: list[str], outputs: list[Path | None]
) -> tuple[RunRecord, list[Explanation]]:
    if arguments.reader_options(args) or args.max_samples or args.chat_template:
        raise InputError("the options of a trace go with -i LOG. A case has them in its `source`.")
    if len(args.n) > 1 or (args.n and not args.n[0].isdecimal() and args.n[0] not in ("auto", "logical")):
        raise InputError("-n takes one number, or auto")
    pytest_args = simulate.pytest_arguments(args, unknown_args)
    stated = simulate.stated_cases(args)
    engine = simulate.engine_for(args, stated)
    with scratch_folder() as scratch:
        runner, cases = _selection(SideRunner(options_from(vars(args)), pytest_args, scratch), engine, stated)
        simulate.refuse_unusable(runner, engine, cases, outputs, counts_gpus=False)
        with closing(SideEngines(runner)) as engines:
            servers = engines.servers(engine)
            if args.remedy_budget:
                if engine.vllm:
                    environments.install(engine.vllm, engine.lmcache, engine.wheel)
                servers.start_importing(cases[0])
            with runs.explain_empty_selection(args, cases, "case"):
                (record,) = runner.records(engine)
            at_once = max(int(args.n[0]), 1) if args.n and args.n[0].isdecimal() else os.cpu_count() or 1
            explainer = Explainer(runner.suite(engine), servers, args.show_text, at_once)
            return record, list(explainer.explain_all(cases, record, args.remedy_budget))


def _selection(runner: SideRunner, engine: EngineSide, stated: list[Case]) -> tuple[SideRunner, list[Case]]:
    """Return the runner and its cases: those with a `load`, or the served ones if no load is selected."""
    has_loads = any(case.load and not case.has_injected_faults for case in stated)
    if not has_loads or (simulate.has_filters(runner) and not runner.selected_cases(engine)):
        runner = SideRunner(
            replace(runner.options, simulates_served_cases=True), runner.pytest_arguments, runner.scratch
        )
    cases = [case for case in runner.suite(engine).cases if case.load and not case.has_injected_faults]
    if not cases:
        raise InputError("no case here has requests that share a prefix. Write one with `kvconform init`.")
    return runner, cases


def _report_with_checks(record: RunRecord, explanations: list[Explanation]) -> Report:
    """Return the explanations' report, after the verdict of the checks if they did not all pass."""
    of_the_run = simulation_report(record, [], None)
    if not explanations:
        return of_the_run
    scope = f"Simulated {join_with_braces([one.case for one in explanations])} on {record.engine_name}."
    report = explanation_report(explanations, [scope, *of_the_run.notes])
    if record.verdict == "PASSED":
        return replace(report, summary=[*report.summary, *of_the_run.summary])
    return replace(
        report,
        verdict=of_the_run.verdict,
        good=False,
        summary=[report.verdict, *report.summary, *of_the_run.summary],
        tables=[*(table for table in of_the_run.tables if table.in_terminal), *report.tables],
    )
