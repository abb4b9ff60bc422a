"""Provides the temporary folder in which a run keeps its cases' prompts and its engines' logs."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from kvconform.plugin.subjects import SUITE
from kvconform.support.scratch import scratch_folder

_WORKSPACE = pytest.StashKey[Path]()


def workspace_of(config: pytest.Config) -> Path:
    """Return the run's temporary folder, which all xdist workers on this machine share.

    pytest keeps its temporary folders for three more runs, so they are used only with --basetemp.
    """
    if _WORKSPACE not in config.stash:
        config.stash[_WORKSPACE] = _new_workspace(config)
    return config.stash[_WORKSPACE]


def _new_workspace(config: pytest.Config) -> Path:
    if config.stash[SUITE].owner_pid:  # This is an xdist worker on the controller's machine.
        return Path(config.workerinput["kvconform_workspace"])  # type: ignore[attr-defined]
    if config.option.basetemp:
        return config._tmp_path_factory.mktemp("kvconform")  # type: ignore[attr-defined, no-any-return]
    stack = ExitStack()
    config.add_cleanup(stack.close)
    return stack.enter_context(scratch_folder())
