"""Registers kvconform's pytest options and markers, and loads the `Suite` that the options name."""

import sys
from dataclasses import fields
from pathlib import Path

import pytest

from kvconform.errors import EngineError, InputError
from kvconform.measuring.measurements import Measurements
from kvconform.measuring.suite import Suite
from kvconform.options import OPTIONS, Options, options_from
from kvconform.plugin import (
    boundary_fixtures,
    case_fixtures,
    engine_fixtures,
    load_fixtures,
    outcomes,
    scheduling,
    selection,
)
from kvconform.plugin.recorder import NO_VERDICT, Recorder
from kvconform.plugin.subjects import MEASUREMENTS, SUITE
from kvconform.releases import unknown_release_notes
from kvconform.support.documents import read_json
from kvconform.support.wording import count_text

_MARKERS = (
    "live: needs an engine. kvconform sets it from a test's fixtures",
    "clocked: runs a simulated load. kvconform sets it from a test's fixtures",
    "hostile: tests a KV connector under fault injection. kvconform sets it from a test's case",
    "boundaries: belongs to the boundary sweep of a deployment. kvconform sets it from a test's fixtures",
    "needs(*needed): the kind of engine, or the server capabilities, that a check needs",
    "compares_hits: checks an engine's cache hits, like any test that takes kv_observed",
    "disturbs_server(last=False): runs after the other checks on its server",
    "checks_kvconform: a failure of this check shows a limit of kvconform, and not a bug in the engine",
    "applies_to(predicate): runs the check only on the cases for which the predicate is true",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add kvconform's options. If the project or another plugin has taken --NAME, add it as --kv-NAME."""
    taken = parser.optparser._option_string_actions
    group = parser.getgroup("kvconform")
    for name, settings in OPTIONS.items():
        group.addoption(f"--kv-{name[2:]}" if name in taken else name, **settings)


def _load_suite(config: pytest.Config) -> Suite:
    option_values = vars(config.option)
    if sys.flags.optimize and option_values["assertmode"] == "plain":
        raise InputError(
            "under python -O, --assert=plain turns every check off. Leave out -O or --assert=plain."
        )
    renamed = {
        field.name: option_values[f"kv_{field.name}"]
        for field in fields(Options)
        if f"kv_{field.name}" in option_values
    }
    parsed_before = read_json(Path(path)) if (path := option_values.get("kvconform_options")) else {}
    controller_state = getattr(config, "workerinput", {}).get("kvconform")
    return Suite(
        options_from(option_values | renamed | parsed_before), config.invocation_params.dir, controller_state
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """Load the suite, and end the run with one message and exit status 2 if that fails.

    In `pytest_configure`, kvconform could choose neither the message nor the status.
    """
    if config.option.help or config.option.version:
        return None
    try:
        config.stash[SUITE] = _load_suite(config)
    except InputError as error:
        print(f"kvconform: error: {error}", file=sys.stderr)
        return NO_VERDICT
    except EngineError as error:
        print(f"kvconform: INCONCLUSIVE: no case was run, because {error}", file=sys.stderr)
        return NO_VERDICT
    return None


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if config.option.help:
        return
    if SUITE not in config.stash:  # The plugin was loaded late, from a conftest in a subfolder.
        config.stash[SUITE] = _load_suite(config)
    config.stash[MEASUREMENTS] = Measurements(config.stash[SUITE])
    for module in (
        selection,
        scheduling,
        outcomes,
        case_fixtures,
        engine_fixtures,
        load_fixtures,
        boundary_fixtures,
    ):
        config.pluginmanager.register(module)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.stash[SUITE], config))


def pytest_report_header(config: pytest.Config) -> list[str]:
    suite = config.stash[SUITE]
    choice = suite.choice
    lines = [
        f"kvconform: {count_text(len(suite.cases), 'case')} from {', '.join(map(str, suite.case_paths))}",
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
        except InputError:
            # This matters only if one of the model's cases is selected, which then reports the full error.
            lines.append(f"tokenizer {profile.name}: not available")
    return lines
