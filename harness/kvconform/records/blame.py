"""What one side of a gate could not do, and whether the release or kvconform is at fault.

A fault of the new release blocks the upgrade. A fault of kvconform makes the verdict inconclusive.
"""

from collections.abc import Iterator

from kvconform.records.changes import Change, checks_by_name
from kvconform.records.record import CheckRecord, RunRecord
from kvconform.records.verdict import describe_missing_hook

REFUSAL = "refusal"
UNSUPPORTED_CHECK = "unmade"
"""The kind of change for a check that kvconform could not run.

The verdict is INCONCLUSIVE until the user waives the check.
"""


def refusals(old: RunRecord, new: RunRecord) -> list[Change]:
    """Return a blocking change for each case that only the new release failed to run.

    The release may have refused the case, crashed on it, or not served it as the case asked.
    """
    old_failures, new_failures = _release_failures(old), _release_failures(new)
    return [
        Change(REFUSAL, f"{REFUSAL}:{case}", reason, True, case, is_final=True)
        for case, reason in new_failures.items()
        if old.has_hits(case) and case not in old_failures
    ]


def _release_failures(record: RunRecord) -> dict[str, str]:
    """Return the reason for each case that the release failed to finish, whether or not it has hits."""
    from_checks = {
        check.case: check.first_line for check in reversed(record.checks) if check.blame == "release"
    }
    reasons = {name: case.unmeasured for name, case in record.cases.items()}
    unmeasured = {
        name: reason.message for name, reason in reasons.items() if reason and reason.cause == "release"
    }
    return dict(sorted((from_checks | unmeasured).items()))


def unsupported_checks(old: RunRecord, new: RunRecord, is_refused: bool) -> Iterator[Change]:
    """Yield a change for each hook and check that kvconform could not apply to one of the runs.

    Hooks come first, because a missing hook may be the cause of the rest.
    """
    sides = ("old", old), ("new", new)
    for side, record in sides:
        for hook in record.missing_hooks:
            if hook.changes_hits:
                yield Change(
                    UNSUPPORTED_CHECK, hook.id, f"The {side} run: {describe_missing_hook(hook)}", True
                )
    for side, record in sides:
        for check in record.checks:
            # A probe that was refused along with the cases adds no information.
            if is_kvconform_error(check, record) and not (
                check.blame == "release" and record is new and is_refused
            ):
                yield Change(
                    UNSUPPORTED_CHECK, check.name, f"The {side} run: {check.first_line}", True, check.case
                )
    before = checks_by_name(old)
    for name, check in checks_by_name(new).items():
        has_passed = name in before and before[name].outcome == "passed"
        if check.outcome == "skipped" and check.blame == "kvconform" and has_passed:
            yield Change(UNSUPPORTED_CHECK, name, f"The new run: {check.message}", True, check.case)


def is_kvconform_error(check: CheckRecord, record: RunRecord) -> bool:
    """Return whether a check's error is kvconform's fault.

    kvconform chooses the flags of the server that probes a model, so a release is not at fault for refusing
    them.
    """
    is_probe = check.case not in record.case_ids
    return check.outcome == "error" and (
        check.blame == "kvconform" or (check.blame == "release" and is_probe)
    )
