"""The --vary option, which runs each simulated case once for every combination of the given values."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from kvconform.cases.case import Case
from kvconform.deployments.deployment import TP_FLAG
from kvconform.deployments.features import RANKS_FLAG, vary_deployment
from kvconform.errors import InputError
from kvconform.flags.masking import is_shareable
from kvconform.flags.parsing import Flag, parse_flags, resolve_draft_model, resolve_local_folder
from kvconform.load import Load, StatedStepTimes
from kvconform.support import limits
from kvconform.support.documents import suggestion, validate_document
from kvconform.weightless.protocol import RouterSettings

_LOAD_KEYS = [
    *(key for key in Load.__struct_fields__ if key not in ("speed", "router")),
    *(f"router.{key}" for key in RouterSettings.__struct_fields__),
    *(f"speed.{key}" for key in StatedStepTimes.__struct_fields__),
]
# These keys of a case file are varied as their serve flags.
_FLAG_OF_KEY = {"tp": TP_FLAG, "dp": RANKS_FLAG}
_ID_SAFE_VALUE = re.compile(r"[\w.-]{1,24}", re.ASCII)


@dataclass(frozen=True)
class VariedSetting:
    """One --vary argument: a setting, and the values to run it with."""

    name: str
    """A key of `load`, `tp`, `dp`, or a serve flag with its dashes."""
    values: tuple[str, ...]

    @property
    def flag(self) -> str | None:
        """The serve flag that is varied, or None for a key of `load`."""
        return self.name if self.name.startswith("-") else _FLAG_OF_KEY.get(self.name)


def parse_varied_settings(texts: Sequence[str]) -> list[VariedSetting]:
    """Parse and validate the NAME=A,B arguments of --vary."""
    settings: dict[str, VariedSetting] = {}
    for text in texts:
        name, _, values = (part.strip() for part in text.partition("="))
        setting = VariedSetting(
            name if name.startswith("-") else name.removeprefix("load."), tuple(_split_values(values))
        )
        if not (setting.flag or setting.name in _LOAD_KEYS):
            raise InputError(
                f"--vary {name}: not a key of load. {suggestion(name, [*_LOAD_KEYS, *_FLAG_OF_KEY])} "
                "A serve flag is written with its dashes, as in --vary=--kv-cache-dtype=auto,fp8."
            )
        if not all(setting.values) or len(set(setting.values)) < len(setting.values):
            raise InputError(f"--vary {name}: give different values separated by commas, as in users=8,16")
        if settings.setdefault(setting.name, setting) is not setting:
            raise InputError(f"--vary {name}: given twice. List all its values in one --vary.")
    size = math.prod(len(setting.values) for setting in settings.values())
    if size > limits.MATRIX_CASES:
        raise InputError(
            f"--vary: {size:,} combinations, over the limit of {limits.MATRIX_CASES:,}. List fewer values."
        )
    return list(settings.values())


def _split_values(values: str) -> Iterator[str]:
    """Split a list of values at each comma that is outside JSON brackets."""
    depth, start = 0, 0
    for position, character in enumerate(values + ","):
        if character in "{[":
            depth += 1
        elif character in "}]":
            depth -= 1
        elif character == "," and (depth <= 0 or position == len(values)):
            yield values[start:position].strip()
            start = position + 1


def with_variations(cases: list[Case], settings: list[VariedSetting], here: Path) -> list[Case]:
    """Replace each case that has a `load` with one case for every combination of the varied values."""
    if not settings:
        return cases
    if not any(case.load for case in cases):
        raise InputError(
            "--vary is for cases that have a `load` key, and none of these cases has one. "
            "Add a `load` to a case, or remove --vary."
        )
    combinations = list(itertools.product(*(setting.values for setting in settings)))
    expanded = []
    for case in cases:
        if case.load:
            expanded += [_vary_case(case, settings, values, here) for values in combinations]
        else:
            expanded.append(case)
    return expanded


def with_settings(case: Case, values: Mapping[str, str]) -> Case:
    """Return a case under its own id with further settings, each given as a name and a value of --vary."""
    settings = [VariedSetting(name, (value,)) for name, value in values.items()]
    varied = _vary_case(case, settings, tuple(values.values()), case.path.parent)
    return replace(varied, id=case.id, varied_flags=(*case.varied_flags, *varied.varied_flags))


def _vary_case(case: Case, settings: list[VariedSetting], values: tuple[str, ...], here: Path) -> Case:
    """Return a copy of a case with one combination of values applied, and added to its id."""
    assert case.load
    load = case.load.as_document()
    if any(setting.name == "routing" for setting in settings) and load.get("routing") not in values:
        load.pop("router", None)  # These are the settings of the router that is replaced.
    flags: list[Flag] = []
    name = case.id
    for setting, value in zip(settings, values, strict=True):
        is_shown = bool(_ID_SAFE_VALUE.fullmatch(value))
        if setting.flag:
            flags += resolve_draft_model(
                [_parse_varied_flag(setting.flag, value)], lambda name: resolve_local_folder(here, name)
            )
            is_shown = is_shareable(flags[-1]) and is_shown
        else:
            parent_key, _, key = setting.name.rpartition(".")
            parent = load.setdefault(parent_key, {}) if parent_key else load
            parent[key] = {"true": True, "false": False}.get(value, parse_number_or_text(value))
        label = re.sub(r"[^\w.-]", "", setting.name.lstrip("-"), flags=re.ASCII)
        # A value that may be private, or that does not suit an id, is replaced by its position in the list.
        value_label = value if is_shown else f"no{setting.values.index(value) + 1}"
        name += f"-{label}-{value_label}"
    if len({flag.name for flag in flags}) < len(flags):
        raise InputError("--vary: one serve flag is given twice, under two names. Keep one of the two.")
    source = {"generator": "chat"}
    validate_document(
        {"kind": "trace", "model": case.profile.name, "source": source, "load": load}, "case", "--vary"
    )
    try:
        deployment = vary_deployment(case.deployment, flags)
    except InputError as error:
        raise InputError(f"--vary: {error}") from None
    return replace(
        case,
        id=name,
        deployment=deployment,
        load=msgspec.convert(load, Load),
        uses_dp_balancer=deployment.dp > 1 and (case.uses_dp_balancer or case.deployment.dp == 1),
        varied_from=case.id,
        varied_flags=tuple(flag.setting for flag in flags),
        variation=tuple((setting.name, value) for setting, value in zip(settings, values, strict=True)),
    )


def parse_number_or_text(value: str) -> str | int | float:
    """Return a value as an int or a float if it is written as one, and otherwise unchanged."""
    if re.fullmatch(r"-?\d{1,18}", value):
        return int(value)
    return float(value) if re.fullmatch(r"-?(\d{1,18}\.?\d*|\.\d+)(e-?\d{1,2})?", value) else value


def _parse_varied_flag(name: str, value: str) -> Flag:
    """Return the serve flag for one varied value. A flag that takes no value is varied as true,false."""
    is_switch = value.lower() in ("true", "false") and "." not in name
    flags = parse_flags([name if is_switch else f"{name}={value}"], None)
    if len(flags) != 1 or flags[0].setting == "--model":
        raise InputError(f"--vary {name}: not a serve flag that can be varied")
    if is_switch and value.lower() == "false":
        return Flag(flags[0].setting if not flags[0].is_on else flags[0].name.replace("--", "--no-", 1))
    return flags[0]
