"""The command line that a verdict prints, so that the user can confirm a fix."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kvconform.flags.masking import MASK, mask_flag
from kvconform.flags.parsing import Flag
from kvconform.reports.model import Confirmation, Report

_SERVE_FLAGS = ("--vllm-arg", "--old-arg", "--new-arg")
_SERVER_OPTIONS = ("--lmcache-url", "--vllm-model", "--tx")


def gate_command(words: Sequence[str], other_sides: Mapping[str, str]) -> list[str]:
    """Return the `kvconform gate` command with these arguments.

    `other_sides` maps a side's argument to its replacement, as is needed after a bisection.
    """
    pending = dict(other_sides)
    return ["kvconform", "gate", *(pending.pop(word, word) for word in words)]


def mask_private_values(report: Report, sides: Sequence[str]) -> Report:
    """Return the report with addresses, absolute paths and private values masked in its commands.

    The terminal shows a command as it was typed, but a file may be shared.
    """
    findings = [
        Confirmation(_masked(line.command, sides)) if isinstance(line, Confirmation) else line
        for line in report.findings
    ]
    return replace(report, findings=findings)


def _masked(words: list[str], private_sides: Sequence[str]) -> list[str]:
    """Return the words of a command with each private value replaced by MASK."""
    shown = []
    serve_flag = ""
    for previous, word in zip(["", *words], words, strict=False):
        if word.startswith("--"):
            option, equals, value = word.partition("=")
            start = option + equals
        else:
            option, value = previous, word
            start = ""
        if option in _SERVE_FLAGS and value:
            name, separator, given = value.partition("=") if value.startswith("-") else ("", "", value)
            serve_flag = name or serve_flag
            is_one_word = len(name.split()) <= 1
            (kept,) = mask_flag(Flag(serve_flag, (given,))).values if given else ("",)
            value = name + separator + kept if is_one_word else MASK
        elif value and (
            option in _SERVER_OPTIONS or word in private_sides or _has_outside_path_or_url(value)
        ):
            value = MASK
        shown.append(start + value)
    return shown


def _has_outside_path_or_url(value: str) -> bool:
    return (
        any(Path(part).is_absolute() or part.startswith("~") for part in value.split("=")) or "://" in value
    )
