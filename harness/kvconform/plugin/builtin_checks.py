"""Adds kvconform's checks to a pytest run of the user's tests. bootstrap.py decides when to load this."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from kvconform.options import PYTEST_SWITCH
from kvconform.plugin.subjects import SUITE
from kvconform.support.directories import CHECKS


def _switch_file(config: pytest.Config) -> Path | None:
    """Return the kvconform-checks.txt file under which the built-in checks are collected, if any.

    The checks run on all cases, so only the first such file is used.
    """
    if SUITE not in config.stash or "kvconform.checks" in config.args:
        return None
    files = (folder / PYTEST_SWITCH for folder in config.stash[SUITE].case_paths)
    return next((file.resolve() for file in files if file.is_file()), None)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    # The project's `testpaths` may not include the cases.
    if config.args_source == pytest.Config.ArgsSource.ARGS:
        return
    if switch := _switch_file(config):
        config.args = [*config.args, str(switch)]


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.name == PYTEST_SWITCH and file_path.resolve() == _switch_file(parent.config):
        return BuiltinChecks.from_parent(parent, path=file_path)
    return None


class BuiltinChecks(pytest.File):
    """A pytest collector that stands for kvconform-checks.txt, and yields the built-in check modules."""

    def collect(self) -> Iterator[pytest.Module]:
        for path in sorted(CHECKS.glob("test_*.py")):
            yield CheckModule.from_parent(
                self, path=path, name=path.name, nodeid=f"{self.nodeid}::{path.name}"
            )


class CheckModule(pytest.Module):
    """A pytest collector for one module of built-in checks."""

    def funcnamefilter(self, name: str) -> bool:
        """Collect each `test_` function, because the project's `python_functions` is only for its tests."""
        return name.startswith("test_")
