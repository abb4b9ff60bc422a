"""Lets a path on the command line of `kvconform test` name cases as well as tests."""

import argparse
import sys

import pytest

from kvconform.cases.loading import is_case_path
from kvconform.errors import InputError
from kvconform.options import OPTIONS_FILE_FLAG
from kvconform.plugin.recorder import NO_VERDICT


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(OPTIONS_FILE_FLAG, help=argparse.SUPPRESS)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    here = config.invocation_params.dir
    has_cases = bool(config.option.cases)
    try:
        case_paths = [name for name in config.args if is_case_path(here / name, here / "cases", has_cases)]
    except (InputError, OSError) as error:
        print(f"kvconform: error: {error}", file=sys.stderr)
        return NO_VERDICT
    config.args = [name for name in config.args if name not in case_paths]
    config.option.cases = [*config.option.cases, *case_paths]
    return None
