"""The options of the commands that run the checks in a process of their own."""

import argparse
from collections.abc import Collection, Mapping
from pathlib import Path

from kvconform.cases.loading import names_cases
from kvconform.options import OPTIONS

_OF_PYTEST = ("-k", "-m", "-n", "-p")


def add_options(parser: argparse.ArgumentParser, helps: Mapping[str, str], hidden: Collection[str]) -> None:
    add = parser.add_argument
    add(
        "--junitxml",
        "--junit-xml",
        dest="xmlpath",
        metavar="FILE",
        help=helps.get("--junitxml", "Write the checks as JUnit XML."),
    )
    for name in _OF_PYTEST:
        add(name, action="append", default=[], metavar="VALUE", help="As for pytest.")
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
