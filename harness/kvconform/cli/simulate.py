"""The `simulate` command, which runs the checks under load on one release and prints their metrics."""

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from kvconform.cases.case import Case
from kvconform.cases.loading import case_paths, load_cases
from kvconform.cases.variations import parse_number_or_text
from kvconform.cli import runs
from kvconform.cli.help import standalone_parser
from kvconform.errors import InputError
from kvconform.gating.runs import FOR_A_RUNNING_SERVER, SideRunner
from kvconform.gating.sides import EngineSide
from kvconform.installation.builds import require_build
from kvconform.installation.images import require_release
from kvconform.measuring.feasibility import impossible_points
from kvconform.options import options_from
from kvconform.records.record import RunRecord
from kvconform.records.storage import record_text
from kvconform.records.verdict import EXIT_STATUS
from kvconform.reports.names import join_with_and
from kvconform.reports.outputs import write_reports
from kvconform.reports.simulation import simulation_json, simulation_report
from kvconform.reports.sweep import SweepPoint
from kvconform.reports.targets import TtftTarget, parse_target, sizings
from kvconform.reports.text import terminal_lines
from kvconform.support.files import user_path
from kvconform.support.outputs import message_stream, refuse_clashes, refuse_unwritable, write_text
from kvconform.support.progress import say
from kvconform.support.scratch import scratch_folder
from kvconform.support.wording import count_text, join_first

HIDDEN = ["--vllm-url", *(f"--{name.replace('_', '-')}" for name in FOR_A_RUNNING_SERVER)]
_MARKERS = "clocked and not hostile"
_MAX_REASONS_LISTED = 5
HELP = {
    "--vllm": "Run this release, image, wheel, checkout or git ref, without weights. "
    "Default: the release of the deployment file's image.",
    "--vllm-python": "Run the vLLM of this environment, without weights.",
    "--repeats": "Run each load with this many seeds. "
    "The metrics are the first seed's, and --target judges the worst. Default: 1.",
    "--report-html": "Write the metrics and their plots as one HTML page.",
}


def parser_for(command: str) -> argparse.ArgumentParser:
    description = "Run your load on one release with a virtual clock, and report hit rates and TTFT."
    note = (
        "Other options go to pytest. "
        "Exit status: 0 passed, 1 a check failed or no point meets --target, 2 inconclusive or bad input."
    )
    parser = standalone_parser(command, description, note)
    parser.add_argument("--json", action="store_true", help="Print a list, with an object for each run.")
    parser.add_argument(
        "--target",
        action="append",
        default=[],
        metavar="NAME=SECONDS",
        help="Mark the points whose TTFT is under this, and name the one with the fewest GPUs. "
        "NAME is ttft_p90 or ttft_p50.",
    )
    runs.add_options(parser, HELP, hidden=HIDDEN)
    parser.set_defaults(repeats=1)
    return parser


def run(command: str, argv: list[str]) -> int:
    """Run `simulate` with these arguments, print and save the metrics, and return the exit status."""
    args, unknown_args = parser_for(command).parse_known_args(argv)
    target = parse_target(args.target)
    pytest_args = pytest_arguments(args, unknown_args)
    engine = engine_for(args)
    outputs = runs.output_paths(args)
    refuse_unwritable(list(filter(None, outputs)))
    with scratch_folder() as scratch:
        runner = SideRunner(options_from(vars(args)), pytest_args, scratch)
        cases = _loads_among(runner.suite(engine).cases)
        refuse_unusable(runner, engine, cases, outputs, counts_gpus=target is not None)
        with runs.explain_empty_selection(args, cases, "case with a `load`"):
            (record,) = runner.records(engine)
    points = _sweep_points(cases, record)
    report = simulation_report(record, points, target)
    if outputs[0]:
        write_text(outputs[0], record_text(record))
    write_reports(report, *outputs[1:])
    if args.json:
        print(json.dumps(simulation_json(points, target)), file=message_stream(*outputs))
        say("\n".join(terminal_lines(replace(report, lead=()))))
    else:
        print(*terminal_lines(report), sep="\n", file=message_stream(*outputs))
    return EXIT_STATUS[record.verdict] or (_target_status(points, target) if target else 0)


def pytest_arguments(args: argparse.Namespace, unknown_args: list[str]) -> list[str]:
    """Return pytest's arguments for the checks of the loads that the user selected."""
    markers = " and ".join([_MARKERS, *(f"({expression})" for expression in args.m if expression.strip())])
    return [*runs.pytest_arguments(args, unknown_args), "-m", markers]


def has_filters(runner: SideRunner) -> bool:
    """Return whether the user gave pytest any argument, which may leave some cases out."""
    return list(runner.pytest_arguments) != ["-m", _MARKERS]


def engine_for(args: argparse.Namespace, cases: list[Case] | None = None) -> EngineSide:
    """Return the engine that the options name, or else the one that `cases` or the loads are deployed on."""
    if args.vllm_url or (args.vllm and args.vllm_python):
        raise InputError("a simulation runs a release's own code: give --vllm VERSION or --vllm-python PATH")
    engine = EngineSide(python=args.vllm_python, lmcache=args.lmcache)
    if args.vllm:
        build = require_build(args.vllm)
        return replace(engine, vllm=build.version, wheel=build.wheel)
    if args.vllm_python:
        return engine
    return replace(engine, vllm=_deployed_release(cases or _loads_among(stated_cases(args))))


def stated_cases(args: argparse.Namespace) -> list[Case]:
    replacement = user_path(args.deployment) if args.deployment else None
    return load_cases(case_paths(args.cases, Path.cwd()), replacement)


def refuse_unusable(
    runner: SideRunner, engine: EngineSide, cases: list[Case], outputs: list[Path | None], counts_gpus: bool
) -> None:
    """Raise `InputError` if an output would replace an input, or if a selected case cannot run."""
    suite = runner.suite(engine)
    refuse_clashes(list(filter(None, outputs)), suite.inputs())
    impossible = impossible_points(suite, cases, counts_gpus)
    if impossible and has_filters(runner):
        selected = runner.selected_cases(engine)
        impossible = {case: reason for case, reason in impossible.items() if case.id in selected}
    _refuse_points(impossible)


def _target_status(points: list[SweepPoint], target: TtftTarget) -> int:
    """Return 0 if each load has a point that meets the target, 1 if one has none, and 2 if nothing ran."""
    if not points:
        return EXIT_STATUS["INCONCLUSIVE"]
    return EXIT_STATUS["PASSED" if all(sizing.best for sizing in sizings(points, target)) else "FAILED"]


def _loads_among(cases: list[Case]) -> list[Case]:
    """Return the cases that `simulate` runs, or raise `InputError` if there are none."""
    loads = [case for case in cases if case.load and not case.has_injected_faults]
    if not loads:
        raise InputError("no case here has a `load` key. Add one, such as `load: {users: 64}`.")
    return loads


def _deployed_release(cases: list[Case]) -> str:
    """Return the vLLM release of the image in the cases' deployment file."""
    advice = "Choose the release with --vllm VERSION, or --vllm-python PATH."
    images = {case.image: case.deployment_file for case in cases if case.image}
    if not images:
        raise InputError(f"no case has a deployment file that names an image of vLLM. {advice}")
    releases = {}
    for image, file in images.items():
        try:
            releases[require_release(image)] = file
        except InputError as error:
            raise InputError(f"{file}: {error} {advice}") from None
    if len(releases) > 1:
        raise InputError(f"the cases' deployment files name vLLM {join_with_and(sorted(releases))}. {advice}")
    return next(iter(releases))


def _refuse_points(reasons: dict[Case, str]) -> None:
    """Raise `InputError` if any point is impossible, naming each reason once."""
    names_by_reason = defaultdict(list)
    for case, reason in reasons.items():
        names_by_reason[reason].append(case.id)
    lines = [f"{join_first(names, 1)}: {reason}" for reason, names in names_by_reason.items()]
    if lines:
        opening = f"{count_text(len(reasons), 'point')} cannot run, so nothing was started."
        if any(case.variation for case in reasons):
            opening += " Change the values of --vary, or leave a point out with -k 'not ID'."
        raise InputError("\n  ".join([opening, *lines[:_MAX_REASONS_LISTED]]))


def _sweep_points(cases: list[Case], record: RunRecord) -> list[SweepPoint]:
    """Return a point of the sweep for each case that has metrics under load in the record."""
    points = []
    for case in cases:
        case_record = record.case(case.id)
        if case_record.load:
            variation = {name: parse_number_or_text(value) for name, value in case.variation}
            guess_end = case.deployment.guess_end
            points.append(SweepPoint(case.varied_from or case.id, variation, case_record, guess_end))
    return points
