"""A team's word on which changes block an upgrade."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from kvconform.errors import InputError
from kvconform.records.changes import BEHAVIOURS, Change
from kvconform.records.cost import percent_text
from kvconform.records.ranges import Releases, releases_in
from kvconform.records.record import RunRecord
from kvconform.support.documents import suggestion, validated
from kvconform.support.yaml_files import read_yaml

DEFAULT_TOLERANCE = 1.0


@dataclass(frozen=True)
class Acceptance:
    change: str
    reason: str
    most_percent: float | None
    releases: Releases

    def names(self, change: Change) -> bool:
        return fnmatchcase(change.name, self.change.replace("[", "[[]"))  # a check's name has brackets

    def is_about(self, new: RunRecord) -> bool:
        return self.releases.include(new.versions.vllm, new.versions.lmcache)

    def has_room_for(self, change: Change) -> bool:
        """Hits that were not measured have no size, so no limit covers them."""
        if change.kind != "hits":
            return True
        return change.percent is not None and change.percent <= (self.most_percent or 0)


@dataclass(frozen=True)
class Policy:
    tolerance: float = DEFAULT_TOLERANCE
    """In percent more prefill."""
    tolerances: tuple[tuple[str, float], ...] = ()
    """By a pattern of case ids. The first that matches holds."""
    depends_on: tuple[str, ...] = ()
    accepted: tuple[Acceptance, ...] = ()
    path: Path | None = field(default=None, compare=False)

    def tolerance_for(self, case: str) -> float:
        return next(
            (percent for cases, percent in self.tolerances if fnmatchcase(case, cases)), self.tolerance
        )

    def judged(self, change: Change, new: RunRecord) -> Change:
        blocks = self._blocks(change)
        reasons = (
            one.reason
            for one in self.accepted
            if one.names(change) and one.is_about(new) and one.has_room_for(change)
        )
        accepted = next(reasons, None) if blocks and not change.is_final else None
        return replace(change, blocks=blocks, accepted=accepted)

    def _blocks(self, change: Change) -> bool:
        if change.kind == "behaviour":
            return change.name in self.depends_on
        if change.percent is not None:
            return change.percent > self.tolerance_for(change.case)
        return change.blocks

    def notes(self, changes: list[Change], old: RunRecord, new: RunRecord) -> Iterator[str]:
        """The entries that do nothing in this comparison."""
        for one in self.accepted:
            if reason := _why_unused(one, [change for change in changes if change.blocks], new):
                yield f"The policy's acceptance of {one.change} no longer applies: {reason}."
        for cases, _ in self.tolerances:
            if not any(fnmatchcase(case, cases) for case in new.case_ids):
                yield f"The policy's tolerance for {cases} matches no case."
        for name in self.depends_on:
            if all(model.behaviours.get(name) is None for model in old.models.values()):
                yield f"The policy depends on {name}, which the old run could not observe."


def _why_unused(acceptance: Acceptance, blocking: list[Change], new: RunRecord) -> str | None:
    named = [change for change in blocking if acceptance.names(change)]
    if not acceptance.is_about(new):
        return f"{new.engine_name} is outside its version range"
    if not named:
        return "no such change blocks"
    if past := [change for change in named if not acceptance.has_room_for(change)]:
        percent = past[0].percent
        size = "has no size" if percent is None else f"is {percent_text(percent)}"
        return f"{past[0].name} {size}, and the limit is {acceptance.most_percent or 0:g}%"
    return None


def load_policy(path: Path) -> Policy:
    document = validated(read_yaml(path), "policy", path)
    depends_on = tuple(document.get("depends_on") or ())
    for name in depends_on:
        if name not in BEHAVIOURS:
            raise InputError(
                f"{path}: depends_on: {name!r} is no behaviour. {suggestion(name, list(BEHAVIOURS))}"
            )
    accepted = (
        Acceptance(
            entry["change"],
            entry["reason"],
            entry.get("max_prefill_percent"),
            releases_in(entry, f"{path}: accepted.{index}"),
        )
        for index, entry in enumerate(document.get("accepted") or ())
    )
    return Policy(
        document.get("max_prefill_percent", DEFAULT_TOLERANCE),
        tuple((entry["case"], entry["max_prefill_percent"]) for entry in document.get("tolerances") or ()),
        depends_on,
        tuple(accepted),
        path,
    )
