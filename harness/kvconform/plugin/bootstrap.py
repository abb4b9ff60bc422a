"""Lets `pytest --trace-dir ../elsewhere` work in a project whose conftest.py turns the plugin on.

pytest picks its root folder before it knows a conftest's options. So it takes the value of such an option
for a test path, looks for the project there, and ends with "unrecognized arguments". Only when that is
about to happen does this look for the project again. pytest has no public way to do so.
"""

import argparse
from collections.abc import Generator

import pytest
from _pytest.config.findpaths import determine_setup

from kvconform.options import join_values


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    yield
    joined = join_values(args)
    ours = {word.partition("=")[0] for word in joined if word not in args}
    if ours and ours.intersection(parser.parse_known_and_unknown_args(args)[1]):
        args[:] = joined
        _find_the_project(early_config, parser.parse_known_args(args), args)


def _find_the_project(config: pytest.Config, given: argparse.Namespace, args: list[str]) -> None:
    old_ini = config.inipath
    config._rootpath, config._inipath, config._inicfg, _ = determine_setup(
        inifile=given.inifilename,
        override_ini=given.override_ini,
        args=given.file_or_dir,
        rootdir_cmd_arg=given.rootdir or None,
        invocation_dir=config.invocation_params.dir,
    )
    config._inicache.clear()
    if config.inipath != old_ini:
        args[:] = [*config.getini("addopts"), *args]
        config._configure_python_path()
        config.pluginmanager.consider_preparse(args)
    config.known_args_namespace.file_or_dir = given.file_or_dir
    config.known_args_namespace.confcutdir = given.confcutdir or str(config.rootpath)
    config.pytest_load_initial_conftests(config)
