"""Why a case costs more, as far as the changed settings and the reruns of `gate` can tell."""

from dataclasses import dataclass
from pathlib import Path

from kvconform.flags import vocabulary
from kvconform.flags.masking import MASK
from kvconform.flags.parsing import Flag
from kvconform.flags.reserved import is_ignored
from kvconform.layout import tier_name
from kvconform.records.compare import Comparison
from kvconform.records.cost import Cost
from kvconform.records.record import CaseRecord
from kvconform.releases import is_newer_than_our_rules

REPLICAS, ROUTING, CONNECTOR = "the number of replicas", "the routing", "the KV connector"
"""Parts of a deployment that a rerun can undo, although no flag of `gate` does."""
_FLAGS_BY_SETTING = {"cache.cache_dtype": "--kv-cache-dtype", "scheduler.policy": "--scheduling-policy"}
# The first is a part of CONNECTOR, and the second acts only through --kv-cache-memory-bytes.
_NO_CAUSES_OF_THEIR_OWN = ("--kv-offloading-", "--gpu-memory-utilization")


@dataclass(frozen=True)
class ChangedSetting:
    """A setting that the two sides resolved differently. Its values are text."""

    option: str
    """The flag that sets it, or one of REPLICAS, ROUTING and CONNECTOR."""
    old: str | None
    """None if the old release has no such setting."""
    new: str
    is_default: bool
    key: str = ""
    """Its name among the settings of a record."""
    is_old_refused: bool = False

    @property
    def is_flag(self) -> bool:
        return self.option.startswith("--")

    @property
    def may_be_turned_off(self) -> bool:
        """Whether to try None in place of an old value that the new release refuses."""
        return not (self.is_old_refused or self.old in (None, "None", "True", "False") or self.new == "None")

    @property
    def undone(self) -> Flag:
        """The flag with its old value. Where it is new, or that value is now refused, it is turned off."""
        return self._flag(
            (not self.is_old_refused and self.old) or ("False" if self.new == "True" else "None")
        )

    @property
    def applied(self) -> Flag:
        """The flag with its new value."""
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
    may_have_new_flags = is_newer_than_our_rules(comparison.new.versions.vllm)
    was, found = before.deployment.settings, _changed_parts(before, after)
    for key, value in after.deployment.settings.items():
        option = _FLAGS_BY_SETTING.get(key) or "--" + key.partition(".")[2].replace("_", "-")
        old, new = str(was[key]) if key in was else None, str(value)
        has_changed = old != new and MASK not in (old, new) and not (old is None and new in ("None", "False"))
        # vLLM would take the start of another flag's name for that flag.
        may_be_new = may_have_new_flags and not vocabulary.is_known(option)
        is_flag = vocabulary.is_exact(option) or may_be_new
        if has_changed and is_flag and not (is_ignored(option) or option.startswith(_NO_CAUSES_OF_THEIR_OWN)):
            found.append(ChangedSetting(option, old, new, option not in stated, key))
    return sorted(
        found,
        key=lambda one: (
            one.is_flag and not vocabulary.is_exact(one.option),
            one.is_default,
            one.old is None,
        ),
    )


def cases_to_diagnose(comparison: Comparison) -> list[str]:
    """Return the costly cases in the order in which they get the budget.

    The user's own loads come first, and advisory cases last. Among the others the smallest comes first,
    since what fixes it is then tried first on the larger ones.
    """

    def order(name: str) -> tuple[bool, bool, int]:
        is_own = comparison.new.case(name).own is not None
        return name not in comparison.deciding, not is_own, comparison.costs[name].new.prompt_tokens

    names = [*comparison.costly_cases, *comparison.cases_whose_cost_is("advisory")]
    return [] if comparison.verdict == "INCONCLUSIVE" else sorted(names, key=order)


def _changed_parts(before: CaseRecord, after: CaseRecord) -> list[ChangedSetting]:
    def parts(case: CaseRecord) -> dict[str, str]:
        tiers = case.layout.tiers if case.layout else ()
        found = {CONNECTOR: (case.own and case.own.tier) or (tier_name(tiers[0].kind) if tiers else "none")}
        if case.load:
            load = case.load.settings
            found |= {REPLICAS: str(load.replicas), ROUTING: load.routing or "round_robin"}
        return found

    was, now = parts(before), parts(after)
    return [
        ChangedSetting(part, was[part], now[part], False)
        for part in now
        if was.get(part, now[part]) != now[part]
    ]


@dataclass(frozen=True)
class Rerun:
    """One side of a gate, run again on one case with some settings of the other side."""

    settings: tuple[ChangedSetting, ...]
    cost: Cost
    """Against the old side as the gate measured it."""
    harm: float
    """By how many percent it costs too much. A complete fix brings this to 0 or less."""
    requests: int = 0
    restored: int = 0
    """Of the case's requests, those that hit at least as much as on the old side."""


@dataclass(frozen=True)
class SmallestCase:
    path: Path
    requests: int


@dataclass(frozen=True)
class Diagnosis:
    """What the reruns found out about one case."""

    case: str
    best: Rerun | None = None
    """The new side with the old settings that help most. None if none that was tried helps."""
    pinned: Rerun | None = None
    """Set where no setting helps, but keeping each session on one rank does."""
    reproduced: Rerun | None = None
    """The old side with a new value that causes the loss, where the new side cannot take the old value."""
    why_untried: str | None = None
    why_unfinished: str | None = None
    smallest: SmallestCase | str | None = None
    """The smallest case that shows the loss, or why there is none."""
    refused: tuple[ChangedSetting, ...] = ()
    """Settings whose old value the new release refuses or replaces."""
