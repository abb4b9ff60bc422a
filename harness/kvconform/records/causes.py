"""Why a case prefills more, as far as vLLM's settings and the reruns of `gate` tell."""

from dataclasses import dataclass
from pathlib import Path

from kvconform.flags.masking import MASK
from kvconform.flags.parsing import Flag
from kvconform.records.cost import Cost
from kvconform.records.record import CaseRecord

# It only follows from other settings. vLLM would take its name as short for --num-gpu-blocks-override.
_CACHE_SIZE = "cache.num_gpu_blocks"


@dataclass(frozen=True)
class ChangedSetting:
    """Its values are text, as a running server gives them."""

    option: str
    """The flag that would set it. Only a start tells whether vLLM has that flag."""
    old: str | None
    """None if the old release has no such setting."""
    new: str
    is_default: bool
    is_old_refused: bool = False

    @property
    def may_be_turned_off(self) -> bool:
        """In place of an old value that is refused."""
        return not (self.is_old_refused or self.old in (None, "None", "True", "False") or self.new == "None")

    @property
    def undone(self) -> Flag:
        """With its old value or, where it is new or that value is now refused, turned off."""
        value = (not self.is_old_refused and self.old) or ("False" if self.new == "True" else "None")
        if value in ("True", "False"):
            return Flag(self.option if value == "True" else self.option.replace("--", "--no-", 1))
        return Flag(self.option, (value,))


def changed_settings(before: CaseRecord, after: CaseRecord) -> list[ChangedSetting]:
    """Those that both releases have come first, as the likelier causes."""
    if not (before.deployment and after.deployment):
        return []
    stated = {
        Flag(word.partition("=")[0]).setting for word in (*before.deployment.flags, *after.deployment.flags)
    }
    was, found = before.deployment.settings, []
    for name, value in after.deployment.settings.items():
        option = "--" + name.partition(".")[2].replace("_", "-")
        old, new = str(was[name]) if name in was else None, str(value)
        is_new_and_off = old is None and new in ("None", "False")
        if old != new and MASK not in (old, new) and not is_new_and_off and name != _CACHE_SIZE:
            found.append(ChangedSetting(option, old, new, option not in stated))
    return sorted(found, key=lambda setting: setting.old is None)


@dataclass(frozen=True)
class Rerun:
    """The new release on one case, with some settings undone."""

    settings: tuple[ChangedSetting, ...]
    cost: Cost
    """Against the old release."""
    requests: int
    restored: int
    """The requests that hit at least as much as on the old release."""
    excess: float | None = None
    """Under load, by how much it is still over the policy's limits."""

    @property
    def harm(self) -> float:
        """What a remedy brings to 0, or under."""
        return self.cost.percent if self.excess is None else self.excess


@dataclass(frozen=True)
class Smallest:
    path: Path
    requests: int


@dataclass(frozen=True)
class Diagnosis:
    case: str
    best: Rerun | None = None
    """None if no flag that was tried helps."""
    pinned: Rerun | None = None
    """Where no flag helps, but keeping each session on one rank does."""
    why_untried: str | None = None
    why_unfinished: str | None = None
    smallest: Smallest | str | None = None
    """Or why there is none."""
    refused: tuple[str, ...] = ()
    """Flags that the new release has, with old values that it no longer takes."""
