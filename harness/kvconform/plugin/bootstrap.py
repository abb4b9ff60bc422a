"""The part of the plugin that every pytest run in this environment loads. It does two things, rarely.

It turns the plugin on where `kvconform init` has written cases, so that no file of the project need change.

It also lets `pytest --trace-dir ../elsewhere` find the project. pytest picks its root folder before it knows
a conftest's options. So it takes the value of such an option for a test path, looks for the project there,
and ends with "unrecognized arguments". pytest has no public way to look again.
"""

import argparse
from collections.abc import Generator
from pathlib import Path

import pytest
from _pytest.config.findpaths import determine_setup

from kvconform.options import OPTIONS, PYTEST_SWITCH, join_values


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
    if _asks_for_the_checks(early_config, *parser.parse_known_and_unknown_args(args)):
        early_config.pluginmanager.import_plugin("kvconform.plugin")
        early_config.pluginmanager.import_plugin("kvconform.plugin.builtin_checks")


def _asks_for_the_checks(config: pytest.Config, given: argparse.Namespace, unknown: list[str]) -> bool:
    """Return whether this run has cases that `init` wrote, and is not limited to some of the user's tests."""
    here = config.invocation_params.dir
    named = [word.partition("=")[2] for word in unknown if word.startswith("--cases=")]
    if config.pluginmanager.has_plugin("kvconform.plugin"):
        named = getattr(given, "cases", named)
    folders = [(here / Path(name).expanduser()).resolve() for name in named or ["cases"]]
    if not any((folder / PYTEST_SWITCH).is_file() for folder in folders):
        return False
    paths = [(here / str(path).partition("::")[0]).resolve() for path in given.file_or_dir]
    has_our_option = any(word.partition("=")[0] in OPTIONS for word in unknown)
    return (
        not paths
        or has_our_option
        or any((folder / PYTEST_SWITCH).is_relative_to(path) for folder in folders for path in paths)
    )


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
