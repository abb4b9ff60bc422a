"""The comparison of two run records, which decides whether an upgrade is OK, blocked or inconclusive."""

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
from kvconform.records.verdict import cases_without_a_hook, gaps_in, join_names, unexplained_cases
from kvconform.support.documents import suggestion

Verdict = Literal["OK", "BLOCKED", "INCONCLUSIVE"]
_VERDICTS: dict[Decision, Verdict] = {"fails": "BLOCKED", "open": "INCONCLUSIVE", "passes": "OK"}


@dataclass(frozen=True)
class Comparison:
    """The changes between an old and a new run record, and the verdict that follows from them."""

    old: RunRecord
    new: RunRecord
    costs: dict[str, Cost]
    """The cost of each case whose hits both runs measured."""
    deciding_cases: list[str]
    """The cases whose cost can block. The cost of the other cases is advisory."""
    changes: list[Change]
    gaps: list[str]
    """A message for each thing that could not be measured. --accept cannot waive these."""
    unsupported_checks: list[Change]
    """The checks that kvconform could not run. The verdict cannot be OK until each is waived."""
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
    def unwaived_checks(self) -> list[Change]:
        return [change for change in self.unsupported_checks if not change.accepted]

    @property
    def main_cases(self) -> list[str]:
        """Return the cases that the verdict is about: the user's traffic, or else all deciding cases."""
        return coverage.main_cases(self.new, self.deciding_cases)

    @property
    def lacks_reuse(self) -> bool:
        """Return whether the main cases hit so little that no loss of hits could have shown."""
        return bool(self.costs) and not any(coverage.has_reuse(self.costs[name]) for name in self.main_cases)

    @property
    def costly_cases(self) -> list[str]:
        """Return the cases that block by their cost, with the user's traffic first and then the costliest."""
        return self.cases_whose_cost_is("blocks")

    def cases_whose_cost_is(self, effect: Effect) -> list[str]:
        """Return the cases whose cost grew with this effect, ordered as in `costly_cases`."""
        names = {
            change.case
            for change in self.with_effect(effect)
            if change.metric_change and change.metric_change.percent > 0
        }
        return sorted(names, key=lambda name: (not self.new.case(name).own, -self.costs[name].percent, name))

    @property
    def verdict(self) -> Verdict:
        is_open = self.gaps or self.unwaived_checks or self.with_effect("unresolved") or self.lacks_reuse
        return _VERDICTS[decide(bool(self.blocking), bool(is_open))]

    @property
    def exit_status(self) -> int:
        return {"OK": 0, "BLOCKED": 1, "INCONCLUSIVE": 2}[self.verdict]


def compare(old: RunRecord, new: RunRecord, accepted: list[str], policy: Policy) -> Comparison:
    """Compare two runs under a policy. `accepted` has the names that were given to --accept."""
    if (old.target == "none") != (new.target == "none"):
        raise InputError(
            "only one of the runs had an engine, so they cannot be compared. "
            "Record both with an engine, for example with --vllm."
        )
    refusals = blame.refusals(old, new)
    refused = {change.case for change in refusals}
    gaps = [
        *(f"The old run: {gap}" for gap in _gaps(old, lambda check: blame.is_kvconform_error(check, old))),
        *(
            f"The new run: {gap}"
            for gap in _gaps(new, lambda check: blame.is_kvconform_error(check, new) or check.case in refused)
        ),
    ]
    not_covered = _not_covered(old, new)
    gaps = gaps or list(_unmeasured(old, new, not_covered, refused))
    found = [*refusals, *blame.unsupported_checks(old, new, bool(refusals)), *_changes(old, new, refused)]
    found = list(dict.fromkeys(found))
    _refuse_unknown_names(accepted, found, old, new)
    costs = {name: cost for name in sorted(new.cases) if (cost := cost_of(old.case(name), new.case(name)))}
    deciding = coverage.deciding_cases(new, costs)
    found = [policy.apply_to(change, new) for change in found]
    found = [
        replace(
            change,
            is_advisory=bool(change.metric_change) and change.case not in deciding and not change.is_final,
        )
        for change in found
        if change.kind != GPU_TIME or change.limit is not None
    ]
    notes = [*new.notes, *_notes(old, new)]
    if not gaps:
        notes += policy.notes(found, old, new)
    if policy.path:
        notes.append(f"The policy is {policy.path.name}.")
    found = [
        replace(change, accepted="--accept") if _is_named(change, accepted) else change for change in found
    ]
    unsupported = [change for change in found if change.kind == blame.UNSUPPORTED_CHECK]
    doubted = frozenset(_doubted_cases(old, set(), unsupported) | _doubted_cases(new, refused, unsupported))
    doubts = Gaps(bool(gaps) or any(not change.accepted for change in unsupported), doubted)
    differences = [
        replace(change, is_in_doubt=doubts.could_explain(change.case, change.is_one_sided))
        for change in found
        if change.kind != blame.UNSUPPORTED_CHECK
    ]
    notes = list(dict.fromkeys(notes))
    return Comparison(
        old, new, costs, deciding, differences, gaps, unsupported, not_covered, notes, policy, doubted
    )


def _is_named(change: Change, accepted: list[str]) -> bool:
    """Return whether --accept names a change.

    A check that could not run may also be named without a case, which waives it in all cases.
    """
    names = (
        {change.name, change.name.partition("[")[0]}
        if change.kind == blame.UNSUPPORTED_CHECK
        else {change.name}
    )
    return not change.is_final and not names.isdisjoint(accepted)


def _gaps(record: RunRecord, is_reported_elsewhere: Callable[[CheckRecord], bool]) -> list[str]:
    """Return a message for each thing that a run could not measure, except errors reported elsewhere."""
    if gaps := gaps_in(record, is_reported_elsewhere):
        return gaps
    if all(check.outcome == "skipped" for check in record.checks):
        reasons = dict.fromkeys(check.message for check in record.checks)
        return [" ".join([f"No check ran on {join_names(record.case_ids) or 'any case'}.", *reasons])]
    return []


def _has_deselected_checks(record: RunRecord, subject: str) -> bool:
    return any(name.endswith(f"[{subject}]") for name in record.deselected)


def _why_not_covered(record: RunRecord, name: str) -> str | None:
    reason = record.case(name).unmeasured
    return reason.message if reason and not reason.is_gap else None


def _not_covered(old: RunRecord, new: RunRecord) -> dict[str, str]:
    """Return the reason for each case that the two runs did not both set out to measure."""
    reasons = {name: _why_not_covered(new, name) or _why_not_covered(old, name) for name in new.case_ids}
    reasons |= dict.fromkeys(old.case_ids - new.case_ids, "only the old run has it")
    reasons |= dict.fromkeys(new.case_ids - old.case_ids, "only the new run has it")
    return {name: reason for name, reason in sorted(reasons.items()) if reason}


def _unmeasured(
    old: RunRecord, new: RunRecord, not_covered: dict[str, str], refused: set[str]
) -> Iterator[str]:
    """Yield a message for each reason why the runs lack hits that can be compared."""
    if new.target == "none":
        if not_covered and new.case_ids <= set(not_covered):
            yield f"No case was checked in both runs: {join_names(not_covered)}. Fix what skipped them."
        return
    old_measured, new_measured = (
        {name for name in side.case_ids if side.has_hits(name)} for side in (old, new)
    )
    has_stated_reason = False
    for side, record, measured in (("old", old, old_measured), ("new", new, new_measured)):
        by_problem = defaultdict(list)
        for name in record.case_ids - measured - refused:
            if not (_why_not_covered(record, name) or record.case(name).is_hostile):
                by_problem[_why_no_hits(record.case(name).unmeasured)].append(name)
                has_stated_reason = has_stated_reason or record.case(name).unmeasured is not None
        yield from sorted(
            f"The {side} run: {join_names(names)}: {problem}" for problem, names in by_problem.items()
        )
    if not (old_measured & new_measured or refused or has_stated_reason):
        yield "No case has hits in both runs. Select a case that both engines can run."
    if newly_loaded := [
        name for name in old_measured & new_measured if new.case(name).load and not old.case(name).load
    ]:
        yield f"The old run: {join_names(newly_loaded)}: it was not under load. Record it again."
    if unknown := [
        name for name in old_measured & new_measured if new.case(name).dataset and not old.case(name).dataset
    ]:
        yield f"The old run: {join_names(unknown)}: it does not say which requests it sent. Record it again."


def _why_no_hits(reason: Unmeasured | None) -> str:
    if not reason:
        return "no hits were recorded. Run it again with all checks selected."
    if reason.cause == "kvconform":
        return "no hits were measured, and that cannot be waived."
    return f"no hits were measured: {reason.message}"


def _doubted_cases(record: RunRecord, refused: set[str], unsupported: list[Change]) -> set[str]:
    """Return the cases of one side whose measurements a gap may have spoiled."""
    waived = {change.name for change in unsupported if change.accepted}
    errors = [check for check in record.checks if check.outcome == "error" and check.case not in refused]
    return {
        *cases_without_a_hook(record, waived),
        *unexplained_cases(record),
        *(check.case for check in errors if not blame.is_kvconform_error(check, record)),
    }


def _changes(old: RunRecord, new: RunRecord, refused: set[str]) -> Iterator[Change]:
    """Yield every change between two runs.

    For a case or a behaviour probe that did not run, the changes that merely follow from that are left out.
    """
    errors = {check.case for check in new.checks if check.outcome == "error"}
    for model in sorted(old.models.keys() & new.models.keys()):
        old_model, new_model = old.models[model], new.models[model]
        if new_model.fingerprint or model not in errors:
            if not new_model.behaviours and _has_deselected_checks(new, model):
                old_model = ModelRecord(old_model.fingerprint)
            if new_model.fingerprint or not _has_deselected_checks(new, model):
                yield from changes.model_changes(model, old_model, new_model)
    # If only one run has a case or a model, only a new failure in it counts as a change.
    old_subjects, new_subjects = ({*side.case_ids, *side.models, ""} for side in (old, new))
    yield from (
        change
        for change in changes.check_changes(old, new)
        if change.case in new_subjects - refused and (change.case in old_subjects or change.blocks)
    )
    not_run = {name for name in errors | refused if not new.has_hits(name)}
    for name in sorted(old.case_ids & new.case_ids - not_run):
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
    """Yield a note about each thing that is not compared. Cases with the same reason share a note."""
    if left_out := set(new.deselected) & {check.name for check in old.checks}:
        yield f"The new run did not select {len(left_out):,} of the old run's checks. They are not compared."
    for model in sorted(old.models.keys() & new.models.keys()):
        for name, value in new.models[model].behaviours.items():
            if value is not None and old.models[model].behaviours.get(name) is None:
                yield f"{name} was not observed in the old run. It is now: {value}."
    cases_by_reason = defaultdict(list)
    for name in sorted(new.case_ids):
        before, after = old.case(name), new.case(name)
        if before.latency and after.latency and (why := changes.why_latency_does_not_compare(name, old, new)):
            cases_by_reason[why].append(name)
    for why, names in cases_by_reason.items():
        yield f"{join_names(names)}: latency is not compared, because {why}."


def _refuse_unknown_names(accepted: list[str], found: list[Change], old: RunRecord, new: RunRecord) -> None:
    """Raise InputError if a name given to --accept cannot be that of any change in these runs."""
    likely = [*BEHAVIOURS, *(change.name for change in found)]
    known = {
        *likely,
        *(
            f"{kind}:{name}"
            for kind in (
                changes.HITS,
                changes.GPU_TIME,
                changes.TTFT,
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
            raise InputError(f"--accept {name}: no change or check has this name. {suggestion(name, likely)}")
