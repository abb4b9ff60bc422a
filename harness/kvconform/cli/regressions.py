"""The `regressions` command, which replays publicly reported bugs to check that kvconform catches them."""

import argparse
from collections import Counter

from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command
from kvconform.errors import InputError
from kvconform.gating.corpus import CASE_FOLDERS, load_corpus
from kvconform.gating.replay import replay
from kvconform.gating.runs import SideRunner
from kvconform.options import Options
from kvconform.reports.model import Report, Table
from kvconform.reports.text import terminal_lines
from kvconform.support.documents import suggestion
from kvconform.support.outputs import refuse_unwritable
from kvconform.support.scratch import scratch_folder


def add_commands(commands: Commands) -> None:
    add = command(commands, "regressions", _regressions).add_argument
    add("names", nargs="*", metavar="NAME", help="The bugs to replay. Default: all.")
    add("--list", action="store_true", help="List the bugs, and run nothing.")
    add(
        "--keep-engines",
        action="store_true",
        help="Keep the environments that are installed, if the disk has space.",
    )
    add(
        "--out",
        type=arguments.path,
        default="kvconform-results",
        metavar="DIR",
        help="The folder for each release's run record. Default: %(default)s.",
    )


def _regressions(args: argparse.Namespace) -> int:
    """Replay publicly reported bugs on their bad and good releases, to see that each is caught."""
    corpus = {bug.name: bug for bug in load_corpus()}
    for name in args.names:
        if name not in corpus:
            raise InputError(f"no regression is named {name!r}. {suggestion(name, list(corpus))}")
    chosen = [corpus[name] for name in dict.fromkeys(args.names or corpus)]
    if args.list:
        rows: list[tuple[str, ...]] = [(bug.name, bug.bad, bug.good or "open", bug.report) for bug in chosen]
        _print_table(f"{len(chosen)} reported bugs", ("Name", "Bad", "Good", "Report"), rows)
        return 0
    refuse_unwritable([args.out / "record.json"])
    options = Options(cases=tuple(map(str, CASE_FOLDERS)), shrink_budget=0)
    with scratch_folder() as scratch:
        replayed = replay(chosen, SideRunner(options, [], scratch), args.out, args.keep_engines)
    results = Counter(outcome.result for outcome in replayed)
    classes = {outcome.regression.kind for outcome in replayed if outcome.result == "caught"}
    rows = [(outcome.regression.name, outcome.result, outcome.observation) for outcome in replayed]
    caught = f"Caught {results['caught']} of {len(replayed)} reported bugs, in {len(classes)} classes"
    _print_table(caught, ("Name", "Result", "Seen"), rows)
    if results["missed"] or results["false alarm"]:
        return 1
    return 2 if results["inconclusive"] else 0


def _print_table(title: str, columns: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    print(*terminal_lines(Report(title, None, [Table("Regressions", columns, rows)])), sep="\n")
