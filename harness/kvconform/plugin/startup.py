"""The options, the markers, and the suite that they name."""

import sys
from dataclasses import fields
from pathlib import Path

import pytest

from kvconform.errors import EngineError, InputError
from kvconform.measuring.measurements import Measurements
from kvconform.measuring.suite import Suite
from kvconform.options import OPTIONS, Options, options_from
from kvconform.plugin import case_fixtures, engine_fixtures, load_fixtures, outcomes, scheduling, selection
from kvconform.plugin.recorder import NO_VERDICT, Recorder
from kvconform.plugin.subjects import MEASUREMENTS, SUITE
from kvconform.releases import unknown_release_notes
from kvconform.support.documents import read_json

_MARKERS = (
    "live: needs an engine. kvconform sets it from a test's fixtures",
    "clocked: runs under load. kvconform sets it from a test's fixtures",
    "hostile: a tier under hostile load. kvconform sets it from a test's case",
    "needs(*needed): what the engine must be, or be able to do",
    "compares_hits: is evidence about an engine's hits, as is any test that takes kv_observed",
    "disturbs_server(last=False): runs after the other checks on its server",
    "judges_kvconform: its failure shows a limit of kvconform, and no fault of the engine",
    "applies_to(predicate): the cases that a check says something about",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    """An option whose name the project or another plugin has taken becomes --kv-NAME."""
    taken = parser.optparser._option_string_actions
    group = parser.getgroup("kvconform")
    for name, settings in OPTIONS.items():
        group.addoption(f"--kv-{name[2:]}" if name in taken else name, **settings)


def _suite_of(config: pytest.Config) -> Suite:
    given = vars(config.option)
    if sys.flags.optimize and given["assertmode"] == "plain":
        raise InputError("under python -O, --assert=plain turns every check off. Leave one of them out.")
    renamed = {one.name: given[f"kv_{one.name}"] for one in fields(Options) if f"kv_{one.name}" in given}
    parsed_before = read_json(Path(path)) if (path := given.get("kvconform_options")) else {}
    told = getattr(config, "workerinput", {}).get("kvconform")
    return Suite(options_from(given | renamed | parsed_before), config.invocation_params.dir, told)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """Here, and not in pytest_configure, so that bad input ends the run with one message and our status."""
    if config.option.help or config.option.version:
        return None
    try:
        config.stash[SUITE] = _suite_of(config)
    except InputError as error:
        print(f"kvconform: error: {error}", file=sys.stderr)
        return NO_VERDICT
    except EngineError as error:
        print(f"kvconform: INCONCLUSIVE: no case was run, as {error}", file=sys.stderr)
        return NO_VERDICT
    return None


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if config.option.help:
        return
    if SUITE not in config.stash:  # the plugin was loaded late, from a conftest further down
        config.stash[SUITE] = _suite_of(config)
    config.stash[MEASUREMENTS] = Measurements(config.stash[SUITE])
    for part in (selection, scheduling, outcomes, case_fixtures, engine_fixtures, load_fixtures):
        config.pluginmanager.register(part)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.stash[SUITE]))


def pytest_report_header(config: pytest.Config) -> list[str]:
    suite, choice = config.stash[SUITE], config.stash[SUITE].choice
    lines = [
        f"kvconform: {len(suite.cases)} cases from {', '.join(map(str, suite.case_paths))}",
        f"engine: {choice.describe() if choice else 'none named'}",
        *unknown_release_notes(*suite.releases),
    ]
    named = [profile for name, profile in suite.profiles.items() if name in config.option.keyword]
    for profile in named or suite.profiles.values():
        try:
            tokenizer = suite.tokenizer(profile)
            lines.append(
                f"tokenizer {profile.name}: {tokenizer.origin}, fingerprint {tokenizer.fingerprint[:12]}"
            )
        except InputError:  # an error only if one of its cases is selected, and told in full then
            lines.append(f"tokenizer {profile.name}: not available")
    return lines
