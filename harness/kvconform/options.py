"""The command line of `pytest` and `kvconform test`."""

import argparse
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from kvconform.support import limits

TEST_COMMAND = (sys.executable, "-P", "-m", "kvconform.plugin")
PYTEST_SWITCH = "kvconform-checks.txt"
"""A folder of cases that has this file turns the plugin on."""
OPTIONS_FILE = "--kvconform-options"
"""Names a file with the Options that `gate` or `simulate` has already parsed. It is not for users."""


def number_from_zero(text: str) -> float:
    if not 0 <= float(text) <= limits.SECONDS:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to {limits.SECONDS:,}, not {text}")
    return float(text)


def _positive_number(text: str) -> float:
    if not number_from_zero(text):
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def _count_of_repeats(text: str) -> int:
    if text not in map(str, range(1, limits.REPEATS + 1)):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {limits.REPEATS}, not {text}")
    return int(text)


def _flag(help: str) -> dict[str, Any]:
    return {"action": "store_true", "help": help}


def _value(metavar: str, help: str, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": help, **more}


def _values(metavar: str, help: str) -> dict[str, Any]:
    return _value(metavar, f"{help} May be repeated.", action="append", default=[])


OPTIONS = {
    "--cases": _values("DIR", "Case files, or folders of them. Default: ./cases, else the built-in ones."),
    "--deployment": _value("FILE", "Read this deployment file in place of the one that the cases name."),
    "--tokenizer": _values("PROFILE=PATH", "Take this profile's tokenizer from a folder."),
    "--trust-remote-code": _flag("Let a tokenizer run its own code."),
    "--trace-dir": _values("DIR", "Look for public traces in this folder."),
    "--download": _flag("Fetch the public traces that are not on this machine."),
    "--vllm": _value("VERSION", "Check this release, image, wheel, checkout or git ref, without weights."),
    "--vllm-python": _value("PATH", "Check the vLLM of this environment, without weights."),
    "--vllm-url": _value("URL", "Check this running server. An API key is read from VLLM_API_KEY."),
    "--vllm-model": _value("NAME", "With --vllm-url: the served model to check, if there are several."),
    "--vllm-arg": _values(
        "ARG", "A flag of vllm serve, which wins over a case's flags. Write it as --vllm-arg=ARG."
    ),
    "--vllm-log": _value(
        "FILE",
        "With --vllm-url: that server's scheduler log. Otherwise a recorded log, which is checked against "
        "the selected cases that it is a run of.",
    ),
    "--vllm-layout": _value(
        "FILE", "With --vllm-url: what `kvconform layout --json` prints for that server."
    ),
    "--hardware": _value(
        "GPU",
        "The GPU that weightless servers stand for, where a case names none: its name, or a YAML file that "
        "describes it. Default: h100.",
    ),
    "--allow-reset": _flag("With --vllm-url: allow kvconform to reset and to fill the server's cache."),
    "--lmcache": _value("VERSION", "Also run the cases that use LMCache, with this release of it."),
    "--lmcache-url": _value("URL", "With --vllm-url: the HTTP address of its LMCache server."),
    "--assume-rules": _value("VERSION", "Estimate hits by this vLLM release's rules, as for a fork of it."),
    "--engine-timeout": _value(
        "SECONDS",
        "How long to wait for an engine's start, for a reply, and for a stream's next token. Default: 300.",
        type=_positive_number,
    ),
    "--replay-speedup": _value(
        "X", "Replay latency cases this many times as fast, whatever they say.", type=_positive_number
    ),
    "--vary": _values("NAME=A,B", "Run each load with each value of a key of `load`, or of a serve flag."),
    "--repeats": _value(
        "N",
        "Run each load with this many seeds. Default: 4 with --run-record or fault injection, else 1.",
        type=_count_of_repeats,
    ),
    "--shrink-budget": _value(
        "SECONDS",
        "The time in each process for finding the smallest cases that show failures. Default: 180.",
        type=number_from_zero,
    ),
    "--artifacts": _value(
        "DIR", "The folder for the smallest cases that show a failure. Default: artifacts."
    ),
    "--known-deviations": _value(
        "FILE", "The list of checks that should fail. One that passes fails the run."
    ),
    "--no-skips": _flag("Turn every skip into a failure. Use it in CI."),
    "--run-record": _value("FILE", "Write the run record, as JSON."),
    "--report-html": _value("FILE", "Write the run's report as one HTML page."),
    "--report-markdown": _value("FILE", "Write the run's report as Markdown."),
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
    """These two are pytest's own outputs, which must not replace an input either."""
    gate_adds_seeds: bool = False
    """A load runs with one seed, because the gate adds as many as its verdict needs."""


def options_from(parsed: Mapping[str, Any]) -> Options:
    """Return the options among a parser's results. One that is None keeps its default."""
    given = {one.name: parsed[one.name] for one in fields(Options) if parsed.get(one.name) is not None}
    values: dict[str, Any] = {
        name: tuple(one) if isinstance(one, list) else one for name, one in given.items()
    }
    return Options(**values)


def join_values(arguments: list[str]) -> list[str]:
    """`--option value` as `--option=value`, for our options that take one."""
    joined: list[str] = []
    for argument in arguments:
        if joined and "metavar" in OPTIONS.get(joined[-1], {}) and not str(argument).startswith("-"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined
