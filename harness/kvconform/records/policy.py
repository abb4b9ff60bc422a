"""A team's word on which changes block an upgrade."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from kvconform.errors import InputError
from kvconform.records.changes import BEHAVIOURS, FIRST_TOKEN, GPU_TIME, HITS, Change
from kvconform.records.cost import Cost, percent_text
from kvconform.records.ranges import Releases, releases_in
from kvconform.records.record import RunRecord
from kvconform.support.documents import Document, suggestion, validated
from kvconform.support.yaml_files import read_yaml

Limits = Mapping[str, float]
"""In percent more cost, by the kind of change."""
DEFAULT_LIMITS: Limits = {HITS: 1.0, GPU_TIME: 1.0, FIRST_TOKEN: 10.0}
_KEYS = {
    HITS: "max_prefill_percent",
    GPU_TIME: "max_gpu_time_percent",
    FIRST_TOKEN: "max_first_token_percent",
}


@dataclass(frozen=True)
class Acceptance:
    change: str
    reason: str
    limits: Limits
    releases: Releases

    def names(self, change: Change) -> bool:
        return fnmatchcase(change.name, self.change.replace("[", "[[]"))  # a check's name has brackets

    def is_about(self, new: RunRecord) -> bool:
        return self.releases.include(new.versions.vllm, new.versions.lmcache)

    def has_room_for(self, change: Change) -> bool:
        """Hits that were not measured have no size, so no limit covers them."""
        if change.kind not in DEFAULT_LIMITS:
            return True
        return change.percent is not None and change.percent - change.noise <= self.limits.get(change.kind, 0)


@dataclass(frozen=True)
class Policy:
    limits: Limits = field(default_factory=lambda: DEFAULT_LIMITS)
    tolerances: tuple[tuple[str, Limits], ...] = ()
    """By a pattern of case ids. Of those that have a limit for a kind, the first that matches holds."""
    depends_on: tuple[str, ...] = ()
    accepted: tuple[Acceptance, ...] = ()
    path: Path | None = field(default=None, compare=False)

    def tolerance_for(self, case: str, kind: str = HITS) -> float:
        matching = [limits for cases, limits in self.tolerances if fnmatchcase(case, cases)]
        return next(limits[kind] for limits in (*matching, self.limits) if kind in limits)

    def excess(self, case: str, cost: Cost) -> float:
        """Under load: by how many points its worse figure is over its limit, beyond the noise."""
        shifts = {GPU_TIME: cost.gpu_time, FIRST_TOKEN: cost.first_token}
        return max(moved.least - self.tolerance_for(case, kind) for kind, moved in shifts.items() if moved)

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
            return change.percent - change.noise > self.tolerance_for(change.case, change.kind)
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
        return f"{past[0].name} {size}, and the limit is {acceptance.limits.get(past[0].kind, 0):g}%"
    return None


def _limits_in(entry: Document) -> Limits:
    return {kind: entry[key] for kind, key in _KEYS.items() if key in entry}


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
            _limits_in(entry),
            releases_in(entry, f"{path}: accepted.{index}"),
        )
        for index, entry in enumerate(document.get("accepted") or ())
    )
    return Policy(
        {**DEFAULT_LIMITS, **_limits_in(document)},
        tuple((entry["case"], _limits_in(entry)) for entry in document.get("tolerances") or ()),
        depends_on,
        tuple(accepted),
        path,
    )
