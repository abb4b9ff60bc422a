"""The command-line options that `pytest` and `kvconform test` share."""

import argparse
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from kvconform.support import limits

TEST_COMMAND = (sys.executable, "-P", "-m", "kvconform.plugin")
PYTEST_SWITCH = "kvconform-checks.txt"
"""The file whose presence in a folder of cases turns the pytest plugin on."""
OPTIONS_FILE_FLAG = "--kvconform-options"
"""An internal flag that names a file with the `Options` that `gate` or `simulate` has already parsed."""
NO_CHECKS_STATUS = 5
"""pytest's exit status for a run with no tests. Only a run that was given OPTIONS_FILE_FLAG exits with it."""


def number_or_nan(text: str) -> float:
    """Parse an argument as a number. Text that is no number gives NaN, which fails every check of a range."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def non_negative_number(text: str) -> float:
    if not 0 <= number_or_nan(text) <= limits.SECONDS:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to {limits.SECONDS:,}, not {text}")
    return float(text)


def _positive_number(text: str) -> float:
    if not non_negative_number(text):
        raise argparse.ArgumentTypeError("must be greater than 0")
    return float(text)


def _repeat_count(text: str) -> int:
    if text not in map(str, range(1, limits.REPEATS + 1)):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {limits.REPEATS}, not {text}")
    return int(text)


def _switch(help: str) -> dict[str, Any]:
    return {"action": "store_true", "help": help}


def _value_option(metavar: str, help: str, **settings: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": help, **settings}


def _repeatable_option(metavar: str, help: str) -> dict[str, Any]:
    return _value_option(metavar, f"{help} May be repeated.", action="append", default=[])


OPTIONS = {
    "--cases": _repeatable_option(
        "DIR", "Case files, or folders of them. Default: ./cases, else the built-in ones."
    ),
    "--deployment": _value_option(
        "FILE", "Read this deployment file instead of the one that the cases name."
    ),
    "--tokenizer": _repeatable_option(
        "PROFILE=PATH", "Load this model profile's tokenizer from a local folder."
    ),
    "--trust-remote-code": _switch("Allow a tokenizer to run the custom code that comes with it."),
    "--trace-dir": _repeatable_option("DIR", "Look for public traces in this folder."),
    "--download": _switch("Download the public traces that are not on this machine."),
    "--vllm": _value_option(
        "VERSION", "Check this vLLM release, image, wheel, checkout or git ref. It runs without weights."
    ),
    "--vllm-python": _value_option(
        "PATH", "Check the vLLM installed in this Python environment. It runs without weights."
    ),
    "--vllm-url": _value_option("URL", "Check this running server. An API key is read from VLLM_API_KEY."),
    "--vllm-model": _value_option(
        "NAME", "With --vllm-url: the served model to check, if there are several."
    ),
    "--vllm-arg": _repeatable_option(
        "ARG", "A flag for vllm serve, which overrides a case's flags. Write it as --vllm-arg=ARG."
    ),
    "--vllm-log": _value_option(
        "FILE",
        "With --vllm-url: that server's scheduler log. Otherwise, a log that was recorded earlier, which is "
        "checked against the selected cases whose requests it contains.",
    ),
    "--vllm-layout": _value_option(
        "FILE", "With --vllm-url: a file with the output of `kvconform layout --json` for that server."
    ),
    "--hardware": _value_option(
        "GPU",
        "The GPU to assume when vLLM runs without weights and the case names no GPU. Give its name, or a "
        "YAML file that describes it. Default: h100.",
    ),
    "--allow-reset": _switch("With --vllm-url: allow kvconform to reset and fill the server's cache."),
    "--lmcache": _value_option("VERSION", "Also run the cases that use LMCache, with this LMCache release."),
    "--lmcache-url": _value_option("URL", "With --vllm-url: the HTTP address of its LMCache server."),
    "--assume-rules": _value_option(
        "VERSION", "Estimate hits with this vLLM release's cache rules, for example to check a fork of it."
    ),
    "--engine-timeout": _value_option(
        "SECONDS",
        "How long to wait for an engine to start, to reply, or to stream the next token. Default: 300.",
        type=_positive_number,
    ),
    "--replay-speedup": _value_option(
        "X",
        "Replay latency cases this many times as fast. This overrides `latency.speedup`.",
        type=_positive_number,
    ),
    "--vary": _repeatable_option(
        "NAME=A,B",
        "Run each simulated case once per value. NAME is a key of `load`, `tp`, `dp` or a serve flag.",
    ),
    "--repeats": _value_option(
        "N",
        "The number of seeds per simulated case. Default: 4 with --run-record or fault injection, else 1.",
        type=_repeat_count,
    ),
    "--shrink-budget": _value_option(
        "SECONDS",
        "How long each process may spend shrinking failures to minimal cases. Default: 180.",
        type=non_negative_number,
    ),
    "--artifacts": _value_option(
        "DIR", "The folder for the minimal cases that reproduce failures. Default: artifacts."
    ),
    "--known-deviations": _value_option(
        "FILE", "A list of checks that are expected to fail. A listed check that passes fails the run."
    ),
    "--no-skips": _switch("Turn every skip into a failure. Use it in CI."),
    "--run-record": _value_option("FILE", "Write the run record, as JSON."),
    "--report-html": _value_option("FILE", "Write the run's report as one HTML page."),
    "--report-markdown": _value_option("FILE", "Write the run's report as Markdown."),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The parsed options of one run of the checks. OPTIONS describes them."""

    cases: tuple[str, ...] = ()
    deployment: str | None = None
    tokenizer: tuple[str, ...] = ()
    trust_remote_code: bool = False
    trace_dir: tuple[str, ...] = ()
    download: bool = False
    vllm: str | None = None
    vllm_python: str | None = None
    vllm_url: str | None = None
    vllm_model: str | None = None
    vllm_arg: tuple[str, ...] = ()
    vllm_log: str | None = None
    vllm_layout: str | None = None
    hardware: str | None = None
    allow_reset: bool = False
    lmcache: str | None = None
    lmcache_url: str | None = None
    assume_rules: str | None = None
    engine_timeout: float = 300
    replay_speedup: float | None = None
    vary: tuple[str, ...] = ()
    repeats: int | None = None
    shrink_budget: float = 180
    artifacts: str = "artifacts"
    known_deviations: str | None = None
    no_skips: bool = False
    run_record: str | None = None
    report_html: str | None = None
    report_markdown: str | None = None

    xmlpath: str | None = None
    log_file: str | None = None
    """`xmlpath` and `log_file` are pytest's outputs. They are kept here so that they cannot overwrite an
    input."""
    gate_adds_seeds: bool = False
    """If true, a simulated case runs with one seed, because the gate adds as many as its verdict needs."""
    simulates_served_cases: bool = False
    """If true, a trace case without a `load` is simulated too, one request at a time."""


def options_from(parsed: Mapping[str, Any]) -> Options:
    """Build `Options` from a parser's results. An option whose value is None keeps its default."""
    values: dict[str, Any] = {}
    for field in fields(Options):
        value = parsed.get(field.name)
        if value is not None:
            values[field.name] = tuple(value) if isinstance(value, list) else value
    return Options(**values)


def join_values(arguments: list[str]) -> list[str]:
    """Rewrite `--option value` as `--option=value`, for each kvconform option that takes a value."""
    joined: list[str] = []
    for argument in arguments:
        if joined and "metavar" in OPTIONS.get(joined[-1], {}) and not str(argument).startswith("-"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined
