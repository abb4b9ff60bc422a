"""The settings that changed between the sides of a gate, and what reruns showed about them."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import to_builtins

from kvconform.flags import vocabulary
from kvconform.flags.masking import MASK
from kvconform.flags.parsing import Flag
from kvconform.flags.reserved import is_ignored
from kvconform.layout import connector_name
from kvconform.records.compare import Comparison
from kvconform.records.cost import Cost
from kvconform.records.record import CaseRecord
from kvconform.releases import is_newer_than_known_rules

_REPLICAS, _PREFILL_REPLICAS = "the number of replicas", "the number of prefill replicas"
_ROUTING, _SHARING, CONNECTOR = "the routing", "the replicas' tier", "the KV connector"
LOAD_KEYS_BY_PART = {
    _REPLICAS: ("replicas",),
    _PREFILL_REPLICAS: ("prefill_replicas",),
    _ROUTING: ("routing", "router"),
    _SHARING: ("shared_tier",),
}
"""With CONNECTOR, these are the parts of a deployment that a rerun can undo, although no flag does."""
_FLAGS_BY_SETTING = {"cache.cache_dtype": "--kv-cache-dtype", "scheduler.policy": "--scheduling-policy"}
# These flags are never a cause by themselves. The first is a part of CONNECTOR, and the second acts only
# through --kv-cache-memory-bytes.
_INDIRECT_FLAGS = ("--kv-offloading-", "--gpu-memory-utilization")


@dataclass(frozen=True)
class ChangedSetting:
    """A setting that the two sides of a gate resolved to different values, which are held as text."""

    option: str
    """The flag for the setting, a part in LOAD_KEYS_BY_PART, or CONNECTOR."""
    old: str | None
    """The old value, or None if the old release has no such setting."""
    new: str
    is_default: bool
    key: str = ""
    """The setting's key in `DeploymentRecord.settings`."""
    is_old_refused: bool = False

    @property
    def is_flag(self) -> bool:
        return self.option.startswith("--")

    @property
    def may_be_turned_off(self) -> bool:
        """Return whether to try None in place of an old value that the new release refuses."""
        return not (self.is_old_refused or self.old in (None, "None", "True", "False") or self.new == "None")

    @property
    def old_flag(self) -> Flag:
        """Return the flag with its old value, or turned off if it is new or its old value is refused."""
        if self.old and not self.is_old_refused:
            return self._flag(self.old)
        return self._flag("False" if self.new == "True" else "None")

    @property
    def new_flag(self) -> Flag:
        """Return the flag with its new value."""
        return self._flag(self.new)

    def _flag(self, value: str) -> Flag:
        if value in ("True", "False"):
            return Flag(self.option if value == "True" else self.option.replace("--", "--no-", 1))
        return Flag(self.option, (value,))


def changed_settings(comparison: Comparison, case: str) -> list[ChangedSetting]:
    """Return the settings of a case that a rerun could undo, with the likeliest causes first."""
    before, after = comparison.old.case(case), comparison.new.case(case)
    if not (before.deployment and after.deployment):
        return []
    words = (*before.deployment.flags, *after.deployment.flags)
    stated = {Flag(word.partition("=")[0]).setting for word in words}
    # Only a release that is newer than kvconform can have a flag that kvconform does not know.
    may_have_new_flags = is_newer_than_known_rules(comparison.new.versions.vllm)
    old_settings = before.deployment.settings
    changed = _changed_parts(before, after)
    for key, value in after.deployment.settings.items():
        option = _FLAGS_BY_SETTING.get(key) or "--" + key.partition(".")[2].replace("_", "-")
        old = str(old_settings[key]) if key in old_settings else None
        new = str(value)
        has_changed = old != new and MASK not in (old, new) and not (old is None and new in ("None", "False"))
        # The flag must match exactly, because vLLM would read a prefix of another flag as that flag.
        may_be_new = may_have_new_flags and not vocabulary.is_known(option)
        is_flag = vocabulary.is_exact(option) or may_be_new
        if has_changed and is_flag and not (is_ignored(option) or option.startswith(_INDIRECT_FLAGS)):
            changed.append(ChangedSetting(option, old, new, option not in stated, key))
    return sorted(
        changed,
        key=lambda setting: (
            setting.is_flag and not vocabulary.is_exact(setting.option),
            setting.is_default,
            setting.old is None,
        ),
    )


def cases_to_diagnose(comparison: Comparison) -> list[str]:
    """Return the cases that cost too much, in the order in which they get the rerun budget.

    Cases with the user's traffic come first, and advisory cases last. Within each group the smallest case
    comes first, so that its fix is tried first on the larger cases.
    """

    def order(name: str) -> tuple[bool, bool, int]:
        is_user_load = comparison.new.case(name).own is not None
        return (
            name not in comparison.deciding_cases,
            not is_user_load,
            comparison.costs[name].new.prompt_tokens,
        )

    names = [*comparison.costly_cases, *comparison.cases_whose_cost_is("advisory")]
    return [] if comparison.verdict == "INCONCLUSIVE" else sorted(names, key=order)


def _changed_parts(before: CaseRecord, after: CaseRecord) -> list[ChangedSetting]:
    """Return the changes in the KV connector and in the parts of LOAD_KEYS_BY_PART."""

    def parts(case: CaseRecord) -> dict[str, str]:
        tiers = case.layout.tiers if case.layout else ()
        found = {
            CONNECTOR: (case.own and case.own.tier) or (connector_name(tiers[0].kind) if tiers else "none")
        }
        if case.load:
            load = case.load.settings
            settings = "".join(f", {key} {value}" for key, value in to_builtins(load.router or {}).items())
            found |= {_REPLICAS: str(load.replicas), _ROUTING: (load.routing or "round_robin") + settings}
            if load.prefill_replicas:
                found[_PREFILL_REPLICAS] = str(load.prefill_replicas)
            if tiers and load.replicas + load.prefill_replicas > 1:
                found[_SHARING] = "shared" if load.shared_tier else "private"
        return found

    old_parts, new_parts = parts(before), parts(after)
    return [
        ChangedSetting(part, old_parts[part], new_parts[part], False)
        for part in new_parts
        if old_parts.get(part, new_parts[part]) != new_parts[part]
    ]


@dataclass(frozen=True)
class Rerun:
    """The result of running one side of a gate again on one case, with settings of the other side."""

    settings: tuple[ChangedSetting, ...]
    cost: Cost
    """The rerun's cost, relative to the old side as the gate measured it."""
    excess_percent: float
    """How far the cost is too high, in percent. A complete fix brings this to 0 or less."""
    requests: int = 0
    restored_requests: int = 0
    """The number of requests that hit at least as many tokens as on the old side."""


@dataclass(frozen=True)
class SmallestCase:
    """The case file that shrinking wrote, and the number of requests in it."""

    path: Path
    requests: int


@dataclass(frozen=True)
class Diagnosis:
    """What the reruns found out about the cause of one case's cost."""

    case: str
    best: Rerun | None = None
    """The rerun of the new side whose old settings helped most, or None if no rerun helped."""
    pinned: Rerun | None = None
    """The rerun with each session pinned to one rank, if that helped and no setting did."""
    reproduced: Rerun | None = None
    """The rerun of the old side with a new value that reproduces the loss.

    The gate tries this when the new side cannot take the old value.
    """
    why_untried: str | None = None
    why_unfinished: str | None = None
    smallest: SmallestCase | str | None = None
    """The smallest case that shows the loss, or why there is none."""
    refused: tuple[ChangedSetting, ...] = ()
    """Settings whose old value the new release refuses or replaces."""
