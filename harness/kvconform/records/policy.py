"""A team's word on which changes block an upgrade."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from kvconform.errors import InputError
from kvconform.records.changes import BEHAVIOURS, FIRST_TOKEN, GPU_TIME, HITS, Change
from kvconform.records.cost import percent_text
from kvconform.records.ranges import ReleaseRange, releases_in
from kvconform.records.record import RunRecord
from kvconform.support.documents import Document, suggestion, validated
from kvconform.support.yaml_files import read_yaml

Limits = Mapping[str, float]
"""In percent more cost, by the kind of change."""
DEFAULT_LIMITS: Limits = {HITS: 1.0, FIRST_TOKEN: 10.0}
"""GPU time is limited only by a policy that says so."""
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
    releases: ReleaseRange

    def names(self, change: Change) -> bool:
        return fnmatchcase(change.name, self.change.replace("[", "[[]"))  # a check's name has brackets

    def is_about(self, new: RunRecord) -> bool:
        return self.releases.include(new.versions.vllm, new.versions.lmcache)

    def has_room_for(self, change: Change) -> bool:
        """Hits that were not measured have no size, so no limit covers them."""
        if change.kind not in _KEYS:
            return True
        return change.shift is not None and change.shift.passes(self.limits.get(change.kind, 0))


@dataclass(frozen=True)
class Policy:
    limits: Limits = field(default_factory=lambda: DEFAULT_LIMITS)
    tolerances: tuple[tuple[str, Limits], ...] = ()
    """By a pattern of case ids. Of those that have a limit for a kind, the first that matches holds."""
    depends_on: tuple[str, ...] = ()
    accepted: tuple[Acceptance, ...] = ()
    path: Path | None = field(default=None, compare=False)

    def limit_for(self, case: str, kind: str) -> float | None:
        matching = [limits for cases, limits in self.tolerances if fnmatchcase(case, cases)]
        return next((limits[kind] for limits in (*matching, self.limits) if kind in limits), None)

    def judged(self, change: Change, new: RunRecord) -> Change:
        """Return the change with whether it blocks, and with the reason if the policy accepts it."""
        acceptances = [one for one in self.accepted if one.names(change) and one.is_about(new)]
        if change.kind == "behaviour":
            change = replace(change, blocks=change.name in self.depends_on)
        elif change.shift and (limit := self.limit_for(change.case, change.kind)) is not None:
            most = max([limit, *(one.limits.get(change.kind, 0) for one in acceptances)])
            change = replace(
                change,
                blocks=change.blocks or not change.shift.passes(limit),
                limit=most,
                is_unresolved=not change.blocks and change.shift.against(most) == "unresolved",
            )
        if not change.blocks or change.is_final:
            return change
        reasons = (one.reason for one in acceptances if one.has_room_for(change))
        return replace(change, accepted=next(reasons, None))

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
        shift = past[0].shift
        size = f"is {percent_text(shift.percent)}" if shift else "has no size"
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
