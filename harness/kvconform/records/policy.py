"""The user's policy, which says what changes block an upgrade and what changes are accepted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from kvconform.errors import InputError
from kvconform.records.changes import BEHAVIOURS, GPU_TIME, HITS, TTFT, Change
from kvconform.records.cost import percent_text
from kvconform.records.ranges import ReleaseRange, releases_in
from kvconform.records.record import RunRecord
from kvconform.support.documents import Document, suggestion, validate_document
from kvconform.support.yaml_files import read_yaml

Limits = Mapping[str, float]
"""The largest allowed increase in percent, for each kind of change."""
DEFAULT_LIMITS: Limits = {HITS: 1.0, TTFT: 10.0}
"""The limits without a policy. GPU time has none unless a policy sets one."""
_KEYS = {
    HITS: "max_prefill_percent",
    GPU_TIME: "max_gpu_time_percent",
    TTFT: "max_first_token_percent",
}


@dataclass(frozen=True)
class Acceptance:
    """An entry of a policy that accepts the changes matching a pattern, within limits, for some releases."""

    change: str
    reason: str
    limits: Limits
    releases: ReleaseRange

    def matches(self, change: Change) -> bool:
        # The brackets in a check's name must not be read as a character class.
        return fnmatchcase(change.name, self.change.replace("[", "[[]"))

    def applies_to(self, new: RunRecord) -> bool:
        return self.releases.includes(new.versions.vllm, new.versions.lmcache)

    def allows_size_of(self, change: Change) -> bool:
        """Return whether a change is within the acceptance's limit for its kind.

        Hits that were not measured have no size, so no limit allows them.
        """
        if change.kind not in _KEYS:
            return True
        return change.metric_change is not None and change.metric_change.passes(
            self.limits.get(change.kind, 0)
        )


@dataclass(frozen=True)
class Policy:
    """The limits, tolerances and acceptances that decide which changes block an upgrade."""

    limits: Limits = field(default_factory=lambda: DEFAULT_LIMITS)
    tolerances: tuple[tuple[str, Limits], ...] = ()
    """Limits for the cases that match a pattern. The first match with a limit for a kind applies."""
    depends_on: tuple[str, ...] = ()
    accepted: tuple[Acceptance, ...] = ()
    path: Path | None = field(default=None, compare=False)

    def limit_for(self, case: str, kind: str) -> float | None:
        matching = [limits for cases, limits in self.tolerances if fnmatchcase(case, cases)]
        return next((limits[kind] for limits in (*matching, self.limits) if kind in limits), None)

    def apply_to(self, change: Change, new: RunRecord) -> Change:
        """Return the change with `blocks` and `limit` set by the policy, and with any reason to accept it."""
        acceptances = [
            acceptance
            for acceptance in self.accepted
            if acceptance.matches(change) and acceptance.applies_to(new)
        ]
        if change.kind == "behaviour":
            change = replace(change, blocks=change.name in self.depends_on)
        elif change.metric_change and (limit := self.limit_for(change.case, change.kind)) is not None:
            highest_limit = max(
                [limit, *(acceptance.limits.get(change.kind, 0) for acceptance in acceptances)]
            )
            change = replace(
                change,
                blocks=change.blocks or not change.metric_change.passes(limit),
                limit=highest_limit,
                is_unresolved=not change.blocks
                and change.metric_change.against(highest_limit) == "unresolved",
            )
        if not change.blocks or change.is_final:
            return change
        reasons = (acceptance.reason for acceptance in acceptances if acceptance.allows_size_of(change))
        return replace(change, accepted=next(reasons, None))

    def notes(self, changes: list[Change], old: RunRecord, new: RunRecord) -> Iterator[str]:
        """Yield a note for each entry of the policy that has no effect in this comparison."""
        for acceptance in self.accepted:
            if reason := _why_unused(acceptance, [change for change in changes if change.blocks], new):
                yield f"The policy's acceptance of {acceptance.change} no longer applies: {reason}."
        for cases, _ in self.tolerances:
            if not any(fnmatchcase(case, cases) for case in new.case_ids):
                yield f"The policy's tolerance for {cases} matches no case."
        for name in self.depends_on:
            if all(model.behaviours.get(name) is None for model in old.models.values()):
                yield f"The policy depends on {name}, which the old run could not observe."


def _why_unused(acceptance: Acceptance, blocking: list[Change], new: RunRecord) -> str | None:
    matching = [change for change in blocking if acceptance.matches(change)]
    if not acceptance.applies_to(new):
        return f"{new.engine_name} is outside its version range"
    if not matching:
        return "no such change blocks"
    if too_large := [change for change in matching if not acceptance.allows_size_of(change)]:
        metric_change = too_large[0].metric_change
        size = f"is {percent_text(metric_change.percent)}" if metric_change else "could not be measured"
        return (
            f"{too_large[0].name} {size}, and the limit is {acceptance.limits.get(too_large[0].kind, 0):g}%"
        )
    return None


def _limits_in(entry: Document) -> Limits:
    return {kind: entry[key] for kind, key in _KEYS.items() if key in entry}


def load_policy(path: Path) -> Policy:
    document = validate_document(read_yaml(path), "policy", path)
    depends_on = tuple(document.get("depends_on") or ())
    for name in depends_on:
        if name not in BEHAVIOURS:
            raise InputError(
                f"{path}: depends_on: {name!r} is not a known behaviour. {suggestion(name, list(BEHAVIOURS))}"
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
