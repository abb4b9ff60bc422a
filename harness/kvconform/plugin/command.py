"""For `kvconform test` alone: a path on its command line can name cases, as well as tests."""

import sys
from pathlib import Path

import pytest

from kvconform.cases.loading import case_files
from kvconform.errors import InputError
from kvconform.plugin.recorder import NO_VERDICT


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    here, has_cases = config.invocation_params.dir, bool(config.option.cases)
    try:
        names = [name for name in config.args if names_cases(here / name, here / "cases", has_cases)]
    except (InputError, OSError) as error:
        print(f"kvconform: error: {error}", file=sys.stderr)
        return NO_VERDICT
    config.args = [name for name in config.args if name not in names]
    config.option.cases = [*config.option.cases, *names]
    return None


def names_cases(path: Path, default: Path, has_cases: bool) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in (".yaml", ".yml")
    if not any(next(path.rglob(pattern), None) for pattern in ("test_*.py", "*_test.py")):
        if not case_files(path):
            raise InputError(f"{path}: holds neither case files (*.yaml) nor tests")
        return True
    holds_default = default.is_dir() and default.resolve().is_relative_to(path.resolve())
    if not (has_cases or holds_default) and case_files(path):
        raise InputError(f"{path}: holds both tests and YAML files. Say where the cases are with --cases.")
    return False
