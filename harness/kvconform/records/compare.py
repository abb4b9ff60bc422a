"""Two run records: whether they are evidence enough, and whether what changed blocks an upgrade."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from kvconform.errors import InputError
from kvconform.records import blame, changes, coverage
from kvconform.records.changes import BEHAVIOURS, GPU_TIME, Change, Effect
from kvconform.records.cost import Cost, cost_of
from kvconform.records.policy import Policy
from kvconform.records.precedence import Decision, Gaps, decide
from kvconform.records.record import CheckRecord, ModelRecord, RunRecord, Unmeasured
from kvconform.records.verdict import cases_without_a_hook, gaps_in, listed, unexplained_cases
from kvconform.support.documents import suggestion

Verdict = Literal["OK", "BLOCKED", "INCONCLUSIVE"]
_VERDICTS: dict[Decision, Verdict] = {"fails": "BLOCKED", "open": "INCONCLUSIVE", "passes": "OK"}


@dataclass(frozen=True)
class Comparison:
    old: RunRecord
    new: RunRecord
    costs: dict[str, Cost]
    """Of the cases whose hits both runs measured."""
    deciding: list[str]
    """Those of them whose cost can block. The cost of the others is advisory."""
    changes: list[Change]
    gaps: list[str]
    """What could not be measured. No --accept lets these through."""
    unmade: list[Change]
    """What kvconform could not check. The verdict is open until each is accepted."""
    not_covered: dict[str, str]
    """Cases that the verdict says nothing about, each with its reason."""
    notes: list[str]
    policy: Policy
    doubted_cases: frozenset[str]
    """The cases whose measurements a gap may have spoiled. Their changes do not block."""

    def with_effect(self, effect: Effect) -> list[Change]:
        return [change for change in self.changes if change.effect == effect]

    @property
    def blocking(self) -> list[Change]:
        return self.with_effect("blocks")

    @property
    def refusals(self) -> list[Change]:
        return [change for change in self.blocking if change.kind == blame.REFUSAL]

    @property
    def unwaived(self) -> list[Change]:
        return [one for one in self.unmade if not one.accepted]

    @property
    def main_cases(self) -> list[str]:
        """The cases that the verdict is about: the user's own loads, or else all that decide."""
        return coverage.main_cases(self.new, self.deciding)

    @property
    def lacks_reuse(self) -> bool:
        """Whether the main cases hit so little that no loss of hits could have shown."""
        return bool(self.costs) and not any(coverage.has_reuse(self.costs[name]) for name in self.main_cases)

    @property
    def costly_cases(self) -> list[str]:
        """The cases that block by their cost: the user's own loads first, and then the costliest."""
        return self.cases_whose_cost_is("blocks")

    def cases_whose_cost_is(self, effect: Effect) -> list[str]:
        names = {one.case for one in self.with_effect(effect) if one.shift and one.shift.percent > 0}
        return sorted(names, key=lambda name: (not self.new.case(name).own, -self.costs[name].percent, name))

    @property
    def verdict(self) -> Verdict:
        is_open = self.gaps or self.unwaived or self.with_effect("unresolved") or self.lacks_reuse
        return _VERDICTS[decide(bool(self.blocking), bool(is_open))]

    @property
    def exit_status(self) -> int:
        return {"OK": 0, "BLOCKED": 1, "INCONCLUSIVE": 2}[self.verdict]


def compare(old: RunRecord, new: RunRecord, accepted: list[str], policy: Policy) -> Comparison:
    if (old.target == "none") != (new.target == "none"):
        raise InputError("only one of the runs had an engine, so they cannot be compared")
    refusals = blame.refusals(old, new)
    refused = {change.case for change in refusals}
    gaps = [
        *(f"The old run: {gap}" for gap in _gaps(old, lambda check: blame.is_our_error(check, old))),
        *(
            f"The new run: {gap}"
            for gap in _gaps(new, lambda check: blame.is_our_error(check, new) or check.case in refused)
        ),
    ]
    not_covered = _not_covered(old, new)
    gaps = gaps or list(_unmeasured(old, new, not_covered, refused))
    found = [*refusals, *blame.unmade(old, new, bool(refusals)), *_changes(old, new, refused)]
    found = list(dict.fromkeys(found))
    _refuse_unknown_names(accepted, found, old, new)
    costs = {name: cost for name in sorted(new.cases) if (cost := cost_of(old.case(name), new.case(name)))}
    deciding = coverage.deciding_cases(new, costs)
    found = [policy.judged(change, new) for change in found]
    found = [
        replace(
            change, is_advisory=bool(change.shift) and change.case not in deciding and not change.is_final
        )
        for change in found
        if change.kind != GPU_TIME or change.limit is not None
    ]
    notes = [*new.notes, *_notes(old, new), *(() if gaps else policy.notes(found, old, new))]
    notes += [f"The policy is {policy.path.name}."] if policy.path else []
    found = [replace(one, accepted="--accept") if _is_named(one, accepted) else one for one in found]
    unmade = [change for change in found if change.kind == blame.UNMADE]
    doubted = frozenset(_doubted_cases(old, set(), unmade) | _doubted_cases(new, refused, unmade))
    doubts = Gaps(bool(gaps) or any(not one.accepted for one in unmade), doubted)
    differences = [
        replace(change, is_in_doubt=doubts.could_explain(change.case, change.is_one_sided))
        for change in found
        if change.kind != blame.UNMADE
    ]
    notes = list(dict.fromkeys(notes))
    return Comparison(
        old, new, costs, deciding, differences, gaps, unmade, not_covered, notes, policy, doubted
    )


def _is_named(change: Change, accepted: list[str]) -> bool:
    """A check that could not be made also goes by its name alone, for all its cases."""
    names = {change.name, change.name.partition("[")[0]} if change.kind == blame.UNMADE else {change.name}
    return not change.is_final and not names.isdisjoint(accepted)


def _gaps(record: RunRecord, told_apart: Callable[[CheckRecord], bool]) -> list[str]:
    if gaps := gaps_in(record, told_apart):
        return gaps
    if all(check.outcome == "skipped" for check in record.checks):
        reasons = dict.fromkeys(check.message for check in record.checks)
        return [" ".join([f"It checked nothing of {listed(record.case_ids) or 'any case'}.", *reasons])]
    return []


def _has_deselected_checks(record: RunRecord, subject: str) -> bool:
    return any(name.endswith(f"[{subject}]") for name in record.deselected)


def _why_not_covered(record: RunRecord, name: str) -> str | None:
    reason = record.case(name).unmeasured
    return reason.message if reason and not reason.is_gap else None


def _not_covered(old: RunRecord, new: RunRecord) -> dict[str, str]:
    reasons = {name: _why_not_covered(new, name) or _why_not_covered(old, name) for name in new.case_ids}
    reasons |= dict.fromkeys(old.case_ids - new.case_ids, "only the old run has it")
    reasons |= dict.fromkeys(new.case_ids - old.case_ids, "only the new run has it")
    return {name: reason for name, reason in sorted(reasons.items()) if reason}


def _unmeasured(
    old: RunRecord, new: RunRecord, not_covered: dict[str, str], refused: set[str]
) -> Iterator[str]:
    if new.target == "none":
        if not_covered and new.case_ids <= set(not_covered):
            yield f"No case was checked in both runs: {listed(not_covered)}. Mend what skipped them."
        return
    was, now = ({name for name in side.case_ids if side.has_hits(name)} for side in (old, new))
    is_told = False
    for side, record, measured in (("old", old, was), ("new", new, now)):
        by_problem = defaultdict(list)
        for name in record.case_ids - measured - refused:
            if not (_why_not_covered(record, name) or record.case(name).is_hostile):
                by_problem[_lack_of_hits(record.case(name).unmeasured)].append(name)
                is_told = is_told or record.case(name).unmeasured is not None
        yield from sorted(f"The {side} run: {listed(names)}: {told}" for told, names in by_problem.items())
    if not (was & now or refused or is_told):
        yield "No case has hits in both runs. Select a case that both engines can run."
    if unlike := [name for name in was & now if new.case(name).load and not old.case(name).load]:
        yield f"The old run: {listed(unlike)}: it was not under load. Run it again."
    if unknown := [name for name in was & now if new.case(name).dataset and not old.case(name).dataset]:
        yield f"The old run: {listed(unknown)}: it does not say which requests it sent. Run it again."


def _lack_of_hits(reason: Unmeasured | None) -> str:
    if not reason:
        return "no hits were recorded. Run it with all of their checks."
    if reason.cause == "kvconform":
        return "no hits were measured, and that cannot be waived."
    return f"no hits were measured: {reason.message}"


def _doubted_cases(record: RunRecord, refused: set[str], unmade: list[Change]) -> set[str]:
    """Return the cases of one side whose measurements a gap may have spoiled."""
    waived = {one.name for one in unmade if one.accepted}
    errors = [check for check in record.checks if check.outcome == "error" and check.case not in refused]
    return {
        *cases_without_a_hook(record, waived),
        *unexplained_cases(record),
        *(check.case for check in errors if not blame.is_our_error(check, record)),
    }


def _changes(old: RunRecord, new: RunRecord, refused: set[str]) -> Iterator[Change]:
    """Of a case or a probe that did not run, the cause is told, and not all that follows from it."""
    errors = {check.case for check in new.checks if check.outcome == "error"}
    for model in sorted(old.models.keys() & new.models.keys()):
        before_it, after_it = old.models[model], new.models[model]
        if after_it.fingerprint or model not in errors:
            if not after_it.behaviours and _has_deselected_checks(new, model):
                before_it = ModelRecord(before_it.fingerprint)
            if after_it.fingerprint or not _has_deselected_checks(new, model):
                yield from changes.model_changes(model, before_it, after_it)
    # Of a case or a model that only one run has, only a new failure counts.
    was, now = ({*side.case_ids, *side.models, ""} for side in (old, new))
    yield from (
        one
        for one in changes.check_changes(old, new)
        if one.case in now - refused and (one.case in was or one.blocks)
    )
    unrun = {name for name in errors | refused if not new.has_hits(name)}
    for name in sorted(old.case_ids & new.case_ids - unrun):
        before, after = old.case(name), new.case(name)
        if after.dataset or not _has_deselected_checks(new, name):
            yield from changes.dataset_changes(name, before, after)
        yield from changes.rendering_changes(name, before, after)
        yield from changes.geometry_changes(name, before, after)
        if not (after.unmeasured and after.unmeasured.cause == "not_selected"):
            yield from changes.hit_changes(name, before, after)
        if before.latency and after.latency and not changes.why_latency_does_not_compare(name, old, new):
            yield from changes.latency_changes(name, before.latency, after.latency)


def _notes(old: RunRecord, new: RunRecord) -> Iterator[str]:
    if left_out := set(new.deselected) & {check.name for check in old.checks}:
        yield f"The new run did not select {len(left_out):,} of the old run's checks. They are not compared."
    for model in sorted(old.models.keys() & new.models.keys()):
        for name, now in new.models[model].behaviours.items():
            if now is not None and old.models[model].behaviours.get(name) is None:
                yield f"{name} was not observed in the old run. It is now: {now}."
    for name in sorted(new.case_ids):
        before, after = old.case(name), new.case(name)
        if before.latency and after.latency and (why := changes.why_latency_does_not_compare(name, old, new)):
            yield f"{name}: latency is not compared, as {why}."


def _refuse_unknown_names(accepted: list[str], found: list[Change], old: RunRecord, new: RunRecord) -> None:
    likely = [*BEHAVIOURS, *(change.name for change in found)]
    known = {
        *likely,
        *(
            f"{kind}:{name}"
            for kind in (
                changes.HITS,
                changes.GPU_TIME,
                changes.FIRST_TOKEN,
                "dataset",
                "geometry",
                "rendering",
            )
            for name in old.case_ids | new.case_ids
        ),
        *(f"tokenizer:{model}" for model in new.models),
        *(name for check in new.checks for name in (check.name, check.check)),
        *(hook.id for case in new.cases.values() if case.deployment for hook in case.deployment.hooks),
    }
    for name in accepted:
        if name not in known:
            raise InputError(f"--accept {name}: nothing has this name. {suggestion(name, likely)}")
