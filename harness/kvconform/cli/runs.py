"""What `test`, `gate`, `bisect` and `simulate` share: they all run the checks in a pytest process."""

import argparse
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from kvconform.cases.case import Case
from kvconform.cases.loading import is_case_path
from kvconform.cli.help import standalone_parser
from kvconform.errors import EmptySelection, InputError
from kvconform.options import OPTIONS
from kvconform.support.files import user_path
from kvconform.support.wording import join_first

_MAX_CASES_LISTED = 5

_PYTEST_OPTIONS = {
    "-k": "Select checks by their test ids, as in pytest.",
    "-m": "Select checks by their markers, as in pytest.",
    "-n": "Run the checks in this many processes, as in pytest-xdist.",
    "-p": "Load or disable a plugin, as in pytest.",
}


def parser_for(command: str) -> argparse.ArgumentParser:
    """Return the parser that describes `kvconform test`. pytest does that command's parsing."""
    description = "Run the checks on your cases, with one engine or with none. The cases are in ./cases."
    note = "Other options go to pytest. Exit status: 0 passed, 1 failed, 2 inconclusive or bad input."
    parser = standalone_parser(command, description, note)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="Other case files, or folders of them.")
    add_options(parser, {}, hidden=())
    return parser


def add_options(parser: argparse.ArgumentParser, helps: Mapping[str, str], hidden: Collection[str]) -> None:
    """Add the options of `kvconform test`, with `helps` replacing their help and `hidden` ones not shown."""
    add = parser.add_argument
    add(
        "--junitxml",
        "--junit-xml",
        dest="xmlpath",
        metavar="FILE",
        help=helps.get("--junitxml", "Write the checks as JUnit XML."),
    )
    for name, text in _PYTEST_OPTIONS.items():
        add(name, action="append", default=[], metavar="VALUE", help=helps.get(name, text))
    for name, settings in OPTIONS.items():
        add(name, **settings).help = (
            argparse.SUPPRESS if name in hidden else helps.get(name, settings["help"])
        )


def pytest_arguments(args: argparse.Namespace, unknown_args: list[str]) -> list[str]:
    """Return the arguments to pass on to pytest, given those that the parser did not know.

    Any of the unknown arguments that is a path of cases is moved to `args.cases`.
    """
    case_paths = [
        word
        for word in unknown_args
        if not word.startswith("-") and is_case_path(Path(word), Path("cases"), bool(args.cases))
    ]
    args.cases = [*args.cases, *case_paths]
    return [
        *_given_options(args, _PYTEST_OPTIONS),
        *(word for word in unknown_args if word not in case_paths),
    ]


def _given_options(args: argparse.Namespace, names: Collection[str]) -> list[str]:
    """Return each use of these one-letter pytest options, as the words of a command line."""
    return [word for name in names for value in getattr(args, name[1]) for word in (name, value)]


def output_paths(args: argparse.Namespace) -> list[Path | None]:
    """Return the paths of --run-record, --report-html and --report-markdown, with None for any not given."""
    names = args.run_record, args.report_html, args.report_markdown
    return [user_path(name) if name else None for name in names]


@contextmanager
def explain_empty_selection(args: argparse.Namespace, cases: Sequence[Case], subject: str) -> Iterator[None]:
    """Name the filter and some of `cases` in the error, if -k or -m leaves a run with no check.

    `subject` says what the filter could have matched, as in "case or check".
    """
    try:
        yield
    except EmptySelection:
        if not (filters := _given_options(args, ("-k", "-m"))):
            raise
        listed = join_first([case.id for case in cases], _MAX_CASES_LISTED)
        raise InputError(
            f"{shlex.join(filters)} selects no {subject} that can run here, so nothing was run. "
            f"Leave that out, or give -k a part of one of these case ids: {listed}."
        ) from None
