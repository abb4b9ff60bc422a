"""What one side could not do, and whose fault that is: the new release's, which blocks, or ours."""

from collections.abc import Iterator

from kvconform.records.changes import Change, checks_by_name
from kvconform.records.record import CheckRecord, RunRecord
from kvconform.records.verdict import missing_hook

REFUSAL = "refusal"
UNMADE = "unmade"
"""Something that kvconform could not check. It leaves the verdict open until it is waived."""


def refusals(old: RunRecord, new: RunRecord) -> list[Change]:
    """The cases that the old release ran, and the new one refused, died on or did not serve as asked."""
    was, now = _deaths(old), _deaths(new)
    return [
        Change(REFUSAL, f"{REFUSAL}:{case}", reason, True, case, is_final=True)
        for case, reason in now.items()
        if old.has_hits(case) and case not in was
    ]


def _deaths(record: RunRecord) -> dict[str, str]:
    """Return each case that the release did not get through, before or after its hits, with the reason."""
    later = {check.case: check.first_line for check in reversed(record.checks) if check.blame == "release"}
    reasons = {name: case.unmeasured for name, case in record.cases.items()}
    unmeasured = {name: one.message for name, one in reasons.items() if one and one.cause == "release"}
    return dict(sorted((later | unmeasured).items()))


def unmade(old: RunRecord, new: RunRecord, is_refused: bool) -> Iterator[Change]:
    """Hooks come first, since one that is missing may be the cause of the rest."""
    sides = ("old", old), ("new", new)
    for side, record in sides:
        for hook in record.missing_hooks:
            if hook.changes_hits:
                yield Change(UNMADE, hook.id, f"The {side} run: {missing_hook(hook)}", True)
    for side, record in sides:
        for check in record.checks:
            # A probe that was refused along with the cases is only more of the same.
            if is_our_error(check, record) and not (
                check.blame == "release" and record is new and is_refused
            ):
                yield Change(UNMADE, check.name, f"The {side} run: {check.first_line}", True, check.case)
    before = checks_by_name(old)
    for name, check in checks_by_name(new).items():
        has_passed = name in before and before[name].outcome == "passed"
        if check.outcome == "skipped" and check.blame == "kvconform" and has_passed:
            yield Change(UNMADE, name, f"The new run: {check.message}", True, check.case)


def is_our_error(check: CheckRecord, record: RunRecord) -> bool:
    """The server that probes a model has flags of ours, so it is no fault of a release to refuse those."""
    is_probe = check.case not in record.case_ids
    return check.outcome == "error" and (
        check.blame == "kvconform" or (check.blame == "release" and is_probe)
    )
