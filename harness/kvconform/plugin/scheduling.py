"""Makes pytest-xdist run each group of checks on one worker, and passes state to and from the workers.

selection.py assigns the groups.
"""

from typing import Any

import msgspec
import pytest

from kvconform.plugin.selection import SELECTION
from kvconform.plugin.subjects import SUITE
from kvconform.plugin.workspace import workspace_of


def pytest_configure(config: pytest.Config) -> None:
    # "loadgroup" can replace these two modes, because it distributes ungrouped tests in the same way.
    if getattr(config.option, "dist", None) in ("load", "worksteal"):
        config.option.dist = "loadgroup"
    if getattr(config, "workerinput", {}).get("kvconform_groups"):
        config.option.loadgroup = True


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["kvconform"] = node.config.stash[SUITE].for_workers()
    node.workerinput["kvconform_workspace"] = str(workspace_of(node.config))
    node.workerinput["kvconform_groups"] = node.config.option.dist == "loadgroup"


def pytest_collection_finish(session: pytest.Session) -> None:
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["kvconform"] = msgspec.to_builtins(
            session.config.stash.get(SELECTION, None)
        )
