"""Adds kvconform's checks to a pytest run of the user's own tests. bootstrap.py decides when."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from kvconform.options import PYTEST_SWITCH
from kvconform.plugin.subjects import SUITE
from kvconform.support.directories import CHECKS


def _switch(config: pytest.Config) -> Path | None:
    """Return the file under which the checks are collected. They run on all cases, so one is enough."""
    if SUITE not in config.stash or "kvconform.checks" in config.args:
        return None
    files = (folder / PYTEST_SWITCH for folder in config.stash[SUITE].case_paths)
    return next((file.resolve() for file in files if file.is_file()), None)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    # The project's `testpaths` may not include the cases.
    if config.args_source != pytest.Config.ArgsSource.ARGS and (switch := _switch(config)):
        config.args = [*config.args, str(switch)]


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.name == PYTEST_SWITCH and file_path.resolve() == _switch(parent.config):
        return BuiltinChecks.from_parent(parent, path=file_path)
    return None


class BuiltinChecks(pytest.File):
    def collect(self) -> Iterator[pytest.Module]:
        for path in sorted(CHECKS.glob("test_*.py")):
            yield CheckModule.from_parent(
                self, path=path, name=path.name, nodeid=f"{self.nodeid}::{path.name}"
            )


class CheckModule(pytest.Module):
    def funcnamefilter(self, name: str) -> bool:
        """The project's `python_functions` is about its own tests."""
        return name.startswith("test_")
