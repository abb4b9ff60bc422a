"""Lets `pytest --trace-dir ../elsewhere` work. It does nothing in projects that do not use the plugin.

pytest picks its root folder before it knows a conftest's options, so it takes the value of such an
option for a test path, looks for the configuration there, and never finds our conftest.py. The cure is
to start again with `--option=value`.
"""

import pytest

from kvconform.options import join_values

_PLUGIN = "kvconform.plugin"
RESTART = pytest.StashKey[list[str]]()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    here = early_config.invocation_params.dir
    conftest = here / "conftest.py"
    if (
        early_config.rootpath == here
        or not conftest.is_file()
        or _PLUGIN.encode() not in conftest.read_bytes()
    ):
        return
    early_config.pluginmanager.import_plugin(_PLUGIN)
    given = list(early_config.invocation_params.args)
    if (joined := join_values(given)) != given:
        early_config.stash[RESTART] = joined


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    return pytest.main(config.stash[RESTART]) if RESTART in config.stash else None
