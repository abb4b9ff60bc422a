"""The `gate` and `bisect` commands, which compare releases on the same cases.

They also take the options of `test` and of pytest, so they are parsed apart from the other commands.
"""

import argparse
import sys
from pathlib import Path

from kvconform.cases.loading import has_cases_folder
from kvconform.cli import arguments, runs
from kvconform.cli.comparison import add_policy_options
from kvconform.cli.help import standalone_parser
from kvconform.errors import EngineError, InputError
from kvconform.gating.bisect import bisect, bisection_ends
from kvconform.gating.command import gate_command, mask_private_values
from kvconform.gating.gate import Gate, GateResult, with_notes
from kvconform.gating.policies import choose_policy
from kvconform.gating.results import ResultsFolder
from kvconform.gating.runs import SideRunner
from kvconform.gating.sides import EngineSide, Side, parse_side, with_arguments, with_deployment
from kvconform.options import non_negative_number, options_from
from kvconform.records.metric_changes import MIN_SEEDS_TO_PASS
from kvconform.reports.model import Report
from kvconform.reports.text import terminal_lines
from kvconform.support.outputs import message_stream
from kvconform.support.progress import say
from kvconform.support.scratch import scratch_folder

_ENGINE_OPTIONS = ("--vllm", "--vllm-python", "--vllm-url")
_EARLIER_RESULTS_NOTE = (
    "This gate measured nothing. The results of the last gate that did were kept in the subfolder `earlier`."
)
_HELP = {
    "--junitxml": "Write the new side's checks as JUnit XML.",
    "--repeats": "Run each load with exactly this many seeds. Default: as many as the verdict needs.",
    "--lmcache": "The LMCache release for each side that names none.",
    "--artifacts": "The folder for the smallest cases that show a failure. Default: the folder of --out.",
    "--run-record": "Also write the new side's record here.",
    "--report-html": "Also write the verdict's page here.",
    "--report-markdown": "Also write the verdict's Markdown here.",
}
_DESCRIPTIONS = {
    "gate": "Compare two releases on the same cases: what the upgrade costs, why, and which flag fixes it.",
    "bisect": "Find the first release of vLLM or LMCache that the gate blocks.",
}
_NOTE = "Other options go to pytest. Exit status: 0 OK, 1 blocked, 2 inconclusive or bad input."
_RELEASE = "A vLLM release, or one with LMCache, such as 0.32.0,0.5.7.post1."


def parser_for(command: str) -> argparse.ArgumentParser:
    """Return the parser of `gate` or of `bisect`."""
    parser = standalone_parser(command, _DESCRIPTIONS[command], _NOTE)
    add = parser.add_argument
    is_gate = command == "gate"
    if is_gate:
        other_forms = (
            "an image, a deployment file, a wheel, a checkout, a git ref, a Python, a URL or a run record"
        )
        add("old", metavar="OLD", help=f"What you run now. {_RELEASE} It can also be {other_forms}.")
        add("new", metavar="NEW", help="What you want to run, in any of the same forms.")
    else:
        add("old", metavar="GOOD", help=f"The release to compare with. {_RELEASE}")
        add("new", metavar="BAD", help="A later release that the gate blocks.")
    for side in ("old", "new") if is_gate else ():
        add(
            f"--{side}-arg",
            action="append",
            default=[],
            metavar="ARG",
            help=f"Like --vllm-arg, but for the {side} side alone. Write it as --{side}-arg=ARG.",
        )
        add(
            f"--{side}-deployment",
            type=arguments.path,
            metavar="FILE",
            help=f"Like --deployment, but for the {side} side alone.",
        )
    add_policy_options(parser)
    add(
        "--out",
        type=arguments.path,
        default="kvconform-results",
        metavar="DIR",
        help="The folder for the verdict and the run records. Default: %(default)s.",
    )
    add(
        "--remedy-budget",
        type=non_negative_number,
        default=300.0,
        metavar="SECONDS",
        help="The time for the reruns that find a cause and a fix. Default: 300.",
    )
    add(
        "--seed-budget",
        type=non_negative_number,
        default=300.0,
        metavar="SECONDS",
        help=f"The time for seeds beyond a load's first {MIN_SEEDS_TO_PASS}, while its result is uncertain. "
        "Default: 300.",
    )
    runs.add_options(parser, _HELP, hidden=_ENGINE_OPTIONS)
    parser.set_defaults(gate_adds_seeds=True)
    return parser


def run(command: str, argv: list[str]) -> int:
    """Run `gate` or `bisect` with these arguments, print and save the verdict, and return the exit status."""
    args, unknown_args = parser_for(command).parse_known_args(argv)
    if args.vllm or args.vllm_python or args.vllm_url:
        raise InputError(
            f"{command} takes its engines as its two arguments, and not as --vllm, --vllm-python or "
            f"--vllm-url. For example: kvconform {command} 0.35.0 0.36.0"
        )
    pytest_args = runs.pytest_arguments(args, unknown_args)
    args.artifacts = args.artifacts or str(args.out)
    old, new = (parse_side(text, args.lmcache, args.cases) for text in (args.old, args.new))
    if command == "gate":
        old = with_deployment(
            with_arguments(old, args.old_arg, "--old-arg"), args.old_deployment, "--old-deployment"
        )
        new = with_deployment(
            with_arguments(new, args.new_arg, "--new-arg"), args.new_deployment, "--new-deployment"
        )
    if args.xmlpath and (command == "bisect" or not isinstance(new, EngineSide)):
        raise InputError(
            "--junitxml needs a gate whose new side is run, so it does not work with `bisect` or with a "
            "stored run record as NEW. Leave it out."
        )
    to_bisect = bisection_ends(old, new) if command == "bisect" else None
    if any(isinstance(side, EngineSide) for side in (old, new)):
        _refuse_unchosen_cases(args)
    extra_outputs = runs.output_paths(args)
    results = ResultsFolder(args.out, old, new, *extra_outputs)
    policy = choose_policy(args.policy, args.cases)

    def command_for(*sides: Side) -> list[str]:
        pairs = zip((args.old, args.new), sides, strict=True)
        releases = {text: side.release for text, side in pairs if to_bisect and isinstance(side, EngineSide)}
        return gate_command(argv, releases)

    with scratch_folder() as scratch:
        runner = SideRunner(options_from(vars(args)), pytest_args, scratch)
        gate = Gate(runner, policy, args.accept, args.remedy_budget, args.seed_budget, results, command_for)
        results.refuse_unusable([policy.path] if policy.path else [])
        engines = [side for side in (old, new) if isinstance(side, EngineSide)]
        try:
            for engine in engines:  # Bad input is refused before anything is installed.
                results.refuse_unusable(list(runner.suite(engine).inputs()))
            cases = runner.suite(engines[-1]).cases if engines else []
            with runs.explain_empty_selection(args, cases, "case or check"):
                verdict = bisect(gate, *to_bisect) if to_bisect else gate.run(old, new)
        except EngineError as error:
            verdict = _inconclusive(old, new, error)
    if not verdict.has_measured and results.keeps_earlier_results:
        verdict = with_notes(verdict, _EARLIER_RESULTS_NOTE)
    urls = [
        text for text, side in ((args.old, old), (args.new, new)) if isinstance(side, EngineSide) and side.url
    ]
    print(*terminal_lines(verdict.report), sep="\n", file=message_stream(*extra_outputs))
    sys.stdout.flush()  # The verdict is printed even if it cannot be saved.
    results.save(mask_private_values(verdict.report, urls), verdict.records, verdict.has_measured)
    say(f"this gate's {'records and reports are' if verdict.records else 'verdict is'} in {args.out}")
    return verdict.exit_status


def _refuse_unchosen_cases(args: argparse.Namespace) -> None:
    """Raise InputError if the gate would run the built-in cases although the user did not choose them."""
    if not (args.cases or "".join(args.k).strip() or has_cases_folder(Path.cwd())):
        raise InputError(
            "there is no cases/ here, and a verdict on the built-in cases may not be about a model that you "
            "serve. `kvconform init` writes cases from your log and flags, and --cases DIR names a folder of "
            "them. Or choose built-in ones with -k, as in -k qwen30, or all with -k 'trace or fixed'."
        )


def _inconclusive(old: Side, new: Side, error: EngineError) -> GateResult:
    """Return the verdict for a gate that an engine error stopped. Only the error's first line is stored."""
    cause, _, details = str(error).partition("\n")
    if details:
        say(str(error))
    headline = f"INCONCLUSIVE: {new.name} could not be compared with {old.name}: {cause}"
    return GateResult(Report(headline, False, []), 2, has_measured=False)
