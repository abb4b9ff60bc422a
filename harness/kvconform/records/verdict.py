"""The verdict on one run, from which the banner, the reports, the record and the exit status all follow."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from msgspec.structs import replace

from kvconform.records.precedence import Decision, Gaps, decide
from kvconform.records.record import CheckRecord, RunRecord, Verdict
from kvconform.support.wording import join_first
from kvconform.weightless.protocol import Hook

EXIT_STATUS: dict[Verdict, int] = {"PASSED": 0, "INCOMPLETE": 0, "FAILED": 1, "INCONCLUSIVE": 2}
_NAMES_SHOWN = 6


def with_verdict(record: RunRecord) -> RunRecord:
    """Return the record with its gaps and its verdict filled in."""
    gaps = gaps_in(record)
    doubts = Gaps(bool(gaps), frozenset(cases_without_a_hook(record)))
    has_failed = bool(record.other_failures) or any(_is_finding(check, doubts) for check in record.checks)
    has_passed = any(check.outcome in ("passed", "xfailed") for check in record.checks)
    verdicts: dict[Decision, Verdict] = {
        "fails": "FAILED",
        "open": "INCONCLUSIVE",
        "passes": "PASSED" if has_passed else "INCOMPLETE",
    }
    return replace(record, gaps=gaps, verdict=verdicts[decide(has_failed, bool(gaps))])


def _is_finding(check: CheckRecord, doubts: Gaps) -> bool:
    """Return whether a check's outcome fails the run.

    An error in a live check says nothing about the engine's cache, so only an offline check's error counts.
    """
    if check.live:
        return check.outcome == "failed" and not doubts.could_explain(check.case)
    return check.outcome in ("failed", "error")


def cases_without_a_hook(record: RunRecord, waived: Collection[str] = ()) -> set[str]:
    """Return the cases whose hits may differ from a GPU server's, because a hook did not apply."""
    missing = record.missing_hooks.items()
    return {case for hook, cases in missing if hook.changes_hits and hook.id not in waived for case in cases}


def gaps_in(
    record: RunRecord, is_reported_elsewhere: Callable[[CheckRecord], bool] | None = None
) -> list[str]:
    """Return a message for each thing that a run was asked to measure and could not.

    A comparison passes `is_reported_elsewhere`. The errors that it selects, and all missing hooks, are then
    left out, because the comparison reports them in its own way.
    """
    errors = [check for check in record.checks if check.outcome == "error"]
    hooks = [
        f"{join_names(cases)}: {describe_missing_hook(hook)}"
        for hook, cases in record.missing_hooks.items()
        if hook.changes_hits
    ]
    # These lines are matched against the gaps in stored records, so their wording must not change.
    derived = [*lines_by_message(errors), *hooks]
    gaps = [gap for gap in record.gaps if gap not in derived]
    if is_reported_elsewhere:
        gaps += lines_by_message(check for check in errors if not is_reported_elsewhere(check))
    else:
        gaps += derived
    if not record.complete and not record.gaps:
        gaps.append("The run was cut short. Run it to its end.")
    if not (gaps or errors) and record.target != "none":
        gaps += [*_nothing_compared(record), *_unexplained_differences(record)]
    elif not gaps:
        gaps += _unexplained_differences(record)
    return list(dict.fromkeys(gaps))


def describe_missing_hook(hook: Hook) -> str:
    effect = "the hits may not be a GPU server's" if hook.changes_hits else "the run continued without it"
    return f'kvconform\'s hook "{hook.name}" did not apply ({hook.problem}), so {effect}.'


def join_names(names: Iterable[str]) -> str:
    """Join names in sorted order. Beyond the first few, only their number is given."""
    return join_first(sorted(set(names)), _NAMES_SHOWN)


def lines_by_message(checks: Iterable[CheckRecord]) -> list[str]:
    """Return one line for each distinct message of the checks, with the cases that have the message."""
    cases = defaultdict(list)
    for check in checks:
        cases[check.first_line or check.outcome].append(check.case)
    return [f"{join_names(names)}: {message}" for message, names in cases.items()]


def _nothing_compared(record: RunRecord) -> Iterator[str]:
    """Yield a gap if a run with an engine has no hits and did not check that this is right."""
    hit_checks = [check for check in record.checks if check.compares_hits]
    compared = {check.case for check in hit_checks if check.outcome != "skipped"}
    skipped = [check for check in hit_checks if check.case not in compared]
    if any(sum(case.hits.observed) for case in record.cases.values() if case.hits):
        return
    # If checks were skipped, zero hits that match an estimate of zero do not show that the cache works.
    if skipped:
        yield from (f"No hit was compared for {line}" for line in lines_by_message(skipped))
    elif not compared:
        cases = f" for {join_names(record.case_ids)}" if record.case_ids else ""
        yield f"No hit was compared{cases}. Select a check of hits too, such as test_hits_equal_the_estimate."


def unexplained_cases(record: RunRecord) -> list[str]:
    """Return the cases whose hits differ from the estimate, although no check has failed on them."""
    failing_outcomes = ("failed", "xfailed", "error")
    failed_cases = {check.case for check in record.checks if check.live and check.outcome in failing_outcomes}
    return [
        name
        for name, case in record.cases.items()
        if name not in failed_cases and any(hits.differing for hits in case.hits_by_tier.values())
    ]


def _unexplained_differences(record: RunRecord) -> Iterator[str]:
    if differing := unexplained_cases(record):
        yield (
            f"{join_names(differing)}: hits differ from the estimate, but no check has failed on that. "
            "Run all checks of these cases, on an idle server."
        )
