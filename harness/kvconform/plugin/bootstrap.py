"""The small part of the plugin that every pytest run in this environment loads. It has two jobs.

First, it turns the plugin on where `kvconform init` has written cases, so that the user's project needs no
change.

Second, it lets `pytest --trace-dir ../elsewhere` find the project. pytest picks its rootdir before it knows a
conftest's options. So it mistakes the value of such an option for a test path, looks for the project there,
and exits with "unrecognized arguments". pytest has no public way to look again.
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
    joined_options = {argument.partition("=")[0] for argument in joined if argument not in args}
    if joined_options and joined_options.intersection(parser.parse_known_and_unknown_args(args)[1]):
        args[:] = joined
        _find_the_project(early_config, parser.parse_known_args(args), args)
    if _asks_for_the_checks(early_config, *parser.parse_known_and_unknown_args(args)):
        early_config.pluginmanager.import_plugin("kvconform.plugin")
        early_config.pluginmanager.import_plugin("kvconform.plugin.builtin_checks")


def _asks_for_the_checks(config: pytest.Config, parsed: argparse.Namespace, unknown: list[str]) -> bool:
    """Return whether this run has cases that `init` wrote, and is not limited to some of the user's tests."""
    invocation_dir = config.invocation_params.dir
    case_folders = [argument.partition("=")[2] for argument in unknown if argument.startswith("--cases=")]
    if config.pluginmanager.has_plugin("kvconform.plugin"):
        case_folders = getattr(parsed, "cases", case_folders)
    folders = [(invocation_dir / Path(name).expanduser()).resolve() for name in case_folders or ["cases"]]
    if not any((folder / PYTEST_SWITCH).is_file() for folder in folders):
        return False
    paths = [(invocation_dir / str(path).partition("::")[0]).resolve() for path in parsed.file_or_dir]
    has_kvconform_option = any(argument.partition("=")[0] in OPTIONS for argument in unknown)
    return (
        not paths
        or has_kvconform_option
        or any((folder / PYTEST_SWITCH).is_relative_to(path) for folder in folders for path in paths)
    )


def _find_the_project(config: pytest.Config, parsed: argparse.Namespace, args: list[str]) -> None:
    """Repeat pytest's search for its rootdir, config file and conftests with the corrected arguments."""
    old_ini = config.inipath
    config._rootpath, config._inipath, config._inicfg, _ = determine_setup(
        inifile=parsed.inifilename,
        override_ini=parsed.override_ini,
        args=parsed.file_or_dir,
        rootdir_cmd_arg=parsed.rootdir or None,
        invocation_dir=config.invocation_params.dir,
    )
    config._inicache.clear()
    if config.inipath != old_ini:
        args[:] = [*config.getini("addopts"), *args]
        config._configure_python_path()
        config.pluginmanager.consider_preparse(args)
    config.known_args_namespace.file_or_dir = parsed.file_or_dir
    config.known_args_namespace.confcutdir = parsed.confcutdir or str(config.rootpath)
    config.pytest_load_initial_conftests(config)
