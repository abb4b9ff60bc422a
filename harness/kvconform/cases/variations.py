"""--vary: each case that has a load, once for every combination of some values."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from kvconform.cases.case import Case
from kvconform.deployments.features import varied
from kvconform.errors import InputError
from kvconform.flags.masking import is_shareable
from kvconform.flags.parsing import Flag, local_folder, parse_flags, with_draft_model
from kvconform.load import Load, StatedStepTimes
from kvconform.support import limits
from kvconform.support.documents import suggestion, validated

_KEYS = [
    *(key for key in Load.__struct_fields__ if key != "speed"),
    *(f"speed.{key}" for key in StatedStepTimes.__struct_fields__),
]
_FITS_AN_ID = re.compile(r"[\w.-]{1,24}", re.ASCII)


@dataclass(frozen=True)
class VariedSetting:
    name: str
    """A key of `load`, or a serve flag with its dashes."""
    values: tuple[str, ...]

    @property
    def is_flag(self) -> bool:
        return self.name.startswith("-")


def parse_axes(texts: Sequence[str]) -> list[VariedSetting]:
    axes: dict[str, VariedSetting] = {}
    for text in texts:
        name, _, values = (part.strip() for part in text.partition("="))
        axis = VariedSetting(
            name if name.startswith("-") else name.removeprefix("load."), tuple(_split(values))
        )
        if not (axis.is_flag or axis.name in _KEYS):
            raise InputError(
                f"--vary {name}: not a key of load. {suggestion(name, _KEYS)} "
                "A serve flag is written with its dashes, as in --vary=--kv-cache-dtype=auto,fp8."
            )
        if not all(axis.values) or len(set(axis.values)) < len(axis.values):
            raise InputError(f"--vary {name}: give different values between commas, as in users=8,16")
        if axes.setdefault(axis.name, axis) is not axis:
            raise InputError(f"--vary {name}: given twice. Put all its values into one.")
    if (size := math.prod(len(axis.values) for axis in axes.values())) > limits.MATRIX_CASES:
        raise InputError(f"--vary: {size:,} combinations, over the limit of {limits.MATRIX_CASES:,}")
    return list(axes.values())


def _split(values: str) -> Iterator[str]:
    """At the commas that are outside JSON's brackets."""
    depth, start = 0, 0
    for place, character in enumerate(values + ","):
        depth += (character in "{[") - (character in "}]")
        if character == "," and (depth <= 0 or place == len(values)):
            yield values[start:place].strip()
            start = place + 1


def with_variations(cases: list[Case], axes: list[VariedSetting], here: Path) -> list[Case]:
    if not axes:
        return cases
    if not any(case.load for case in cases):
        raise InputError("--vary is for cases that have a `load` key, and none here has")
    combinations = list(itertools.product(*(axis.values for axis in axes)))
    return [
        one
        for case in cases
        for one in ([_varied(case, axes, values, here) for values in combinations] if case.load else [case])
    ]


def _varied(case: Case, axes: list[VariedSetting], values: tuple[str, ...], here: Path) -> Case:
    assert case.load
    load = case.load.as_document()
    flags: list[Flag] = []
    name = case.id
    for axis, value in zip(axes, values, strict=True):
        is_shown = _FITS_AN_ID.fullmatch(value)
        if axis.is_flag:
            flags += with_draft_model([_flag(axis.name, value)], lambda name: local_folder(here, name))
            is_shown = is_shown if is_shareable(flags[-1]) else None
        else:
            part, _, key = axis.name.rpartition(".")
            (load.setdefault(part, {}) if part else load)[key] = typed(value)
        label = re.sub(r"[^\w.-]", "", axis.name.lstrip("-"), flags=re.ASCII)
        name += f"-{label}-{value if is_shown else f'no{axis.values.index(value) + 1}'}"
    source = {"generator": "chat"}
    validated({"kind": "trace", "model": case.profile.name, "source": source, "load": load}, "case", "--vary")
    try:
        deployment = varied(case.deployment, flags)
    except InputError as error:
        raise InputError(f"--vary: {error}") from None
    return replace(
        case,
        id=name,
        deployment=deployment,
        load=msgspec.convert(load, Load),
        is_balanced=deployment.dp > 1 and (case.is_balanced or case.deployment.dp == 1),
        varied_from=case.id,
        varied_flags=tuple(flag.setting for flag in flags),
        variation=tuple((axis.name, value) for axis, value in zip(axes, values, strict=True)),
    )


def typed(value: str) -> str | int | float:
    """A number, if it is written as one."""
    if re.fullmatch(r"-?\d{1,18}", value):
        return int(value)
    return float(value) if re.fullmatch(r"-?(\d{1,18}\.?\d*|\.\d+)(e-?\d{1,2})?", value) else value


def _flag(name: str, value: str) -> Flag:
    """A switch is varied as true,false."""
    is_switch = value.lower() in ("true", "false") and "." not in name
    flags = parse_flags([name if is_switch else f"{name}={value}"], None)
    if len(flags) != 1 or flags[0].setting == "--model":
        raise InputError(f"--vary {name}: not a serve flag that can be varied")
    if is_switch and value.lower() == "false":
        return Flag(flags[0].setting if not flags[0].is_on else flags[0].name.replace("--", "--no-", 1))
    return flags[0]
