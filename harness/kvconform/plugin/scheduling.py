"""Under xdist: all checks of a case go to one worker, and so do all that share a server."""

import re
from typing import Any

import pytest
from xdist.scheduler import LoadScopeScheduling

from kvconform.plugin.suite import SUITE
from kvconform.support.places import CHECKS

_CHECK_ID = re.compile(r"(?:^|/)(test_\w+\.py)::\w+\[(.+)\]$")


class _ByCaseAndServer(LoadScopeScheduling):  # type: ignore[misc]
    def __init__(self, config: pytest.Config, log: Any) -> None:
        super().__init__(config, log)
        self._suite = suite = config.stash[SUITE]
        self._subjects = {case.id: case for case in suite.cases} | suite.profiles
        # The controller sees only test ids, so it has to tell live checks by their file.
        self._live_files = {
            path.name for path in CHECKS.glob("test_*.py") if b"mark.live" in path.read_bytes()
        }

    def _split_scope(self, nodeid: str) -> str:
        found = _CHECK_ID.search(nodeid)
        if not (found and found[2] in self._subjects):
            return nodeid.partition("::")[0]
        if found[1] not in self._live_files:
            return found[2]
        # Two workers on the user's one server would be each other's other traffic.
        return self._suite.options.vllm_url or repr(self._suite.server_for(self._subjects[found[2]]))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    return None if config.getvalue("dist") == "each" else _ByCaseAndServer(config, log)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["kvconform"] = node.config.stash[SUITE].for_workers()
