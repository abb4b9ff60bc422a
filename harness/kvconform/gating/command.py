"""A gate's own command line, for confirming its remedy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kvconform.flags.masking import MASK, masked_flag
from kvconform.flags.parsing import Flag
from kvconform.reports.model import Confirmation, Report

_SERVE_FLAGS = ("--vllm-arg", "--old-arg", "--new-arg")
_NAME_A_SERVER = ("--lmcache-url", "--vllm-model", "--tx")


def gate_command(words: Sequence[str], other_sides: Mapping[str, str]) -> list[str]:
    """`other_sides` has what takes the place of a side, as after a bisection."""
    pending = dict(other_sides)
    return ["kvconform", "gate", *(pending.pop(word, word) for word in words)]


def shareable(report: Report, sides: Sequence[str]) -> Report:
    """The terminal has the command as it was typed. A file has no address, outside path or private value."""
    findings = [
        Confirmation(_masked(line.command, sides)) if isinstance(line, Confirmation) else line
        for line in report.findings
    ]
    return replace(report, findings=findings)


def _masked(words: list[str], private_sides: Sequence[str]) -> list[str]:
    shown, serve_flag = [], ""
    for before, word in zip(["", *words], words, strict=False):
        option, equals, value = word.partition("=") if word.startswith("--") else (before, "", word)
        start = option + equals if word.startswith("--") else ""
        if option in _SERVE_FLAGS and value:
            name, joins, given = value.partition("=") if value.startswith("-") else ("", "", value)
            serve_flag = name or serve_flag
            is_one_word = len(name.split()) <= 1
            (kept,) = masked_flag(Flag(serve_flag, (given,))).values if given else ("",)
            value = name + joins + kept if is_one_word else MASK
        elif value and (option in _NAME_A_SERVER or word in private_sides or _leads_outside(value)):
            value = MASK
        shown.append(start + value)
    return shown


def _leads_outside(value: str) -> bool:
    return (
        any(Path(part).is_absolute() or part.startswith("~") for part in value.split("=")) or "://" in value
    )
