"""The options of the commands that run the checks in a process of their own."""

import argparse
from collections.abc import Collection, Mapping
from pathlib import Path

from kvconform.cases.loading import names_cases
from kvconform.cli.help import own_parser
from kvconform.options import OPTIONS

_OF_PYTEST = {
    "-k": "Select checks by their test ids, as in pytest.",
    "-m": "Select checks by their markers, as in pytest.",
    "-n": "Run the checks in this many processes, as in pytest-xdist.",
    "-p": "Load or disable a plugin, as in pytest.",
}


def parser_for(command: str) -> argparse.ArgumentParser:
    """Return the parser that describes `kvconform test`. pytest does that command's parsing."""
    description = "Run the checks on your cases, with one engine or with none. The cases are in ./cases."
    note = "Other options go to pytest. Exit status: 0 passed, 1 failed, 2 inconclusive or bad input."
    parser = own_parser(command, description, note)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="Other case files, or folders of them.")
    add_options(parser, {}, hidden=())
    return parser


def add_options(parser: argparse.ArgumentParser, helps: Mapping[str, str], hidden: Collection[str]) -> None:
    add = parser.add_argument
    add(
        "--junitxml",
        "--junit-xml",
        dest="xmlpath",
        metavar="FILE",
        help=helps.get("--junitxml", "Write the checks as JUnit XML."),
    )
    for name, text in _OF_PYTEST.items():
        add(name, action="append", default=[], metavar="VALUE", help=text)
    for name, settings in OPTIONS.items():
        add(name, **settings).help = (
            argparse.SUPPRESS if name in hidden else helps.get(name, settings["help"])
        )


def pytest_arguments(args: argparse.Namespace, rest: list[str]) -> list[str]:
    """`rest` is what the parser did not know. Its paths of cases are moved to `args.cases`."""
    named = [
        word
        for word in rest
        if not word.startswith("-") and names_cases(Path(word), Path("cases"), bool(args.cases))
    ]
    args.cases = [*args.cases, *named]
    own = [word for name in _OF_PYTEST for value in getattr(args, name[1]) for word in (name, value)]
    return [*own, *(word for word in rest if word not in named)]
