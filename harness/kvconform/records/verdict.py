"""What a run amounts to. The banner, the reports, the record and the exit status all come from here."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from msgspec.structs import replace

from kvconform.records.precedence import Decision, Gaps, decide
from kvconform.records.record import CheckRecord, RunRecord, Verdict
from kvconform.weightless.protocol import Hook

EXIT_STATUS: dict[Verdict, int] = {"PASSED": 0, "INCOMPLETE": 0, "FAILED": 1, "INCONCLUSIVE": 2}
_NAMES_SHOWN = 6


def judged(record: RunRecord) -> RunRecord:
    """With its gaps and its verdict filled in."""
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
    """An error on an engine's side says nothing about its cache. One without an engine is a finding."""
    if check.live:
        return check.outcome == "failed" and not doubts.could_explain(check.case)
    return check.outcome in ("failed", "error")


def cases_without_a_hook(record: RunRecord, waived: Collection[str] = ()) -> set[str]:
    """Return the cases whose hits may not be a GPU server's, because a hook did not apply."""
    missing = record.missing_hooks.items()
    return {case for hook, cases in missing if hook.changes_hits and hook.id not in waived for case in cases}


def gaps_in(record: RunRecord, told_apart: Callable[[CheckRecord], bool] | None = None) -> list[str]:
    """A comparison tells of the missing hooks, and of the errors in `told_apart`, in its own way."""
    errors = [check for check in record.checks if check.outcome == "error"]
    hooks = [
        f"{listed(cases)}: {missing_hook(hook)}"
        for hook, cases in record.missing_hooks.items()
        if hook.changes_hits
    ]
    derived = [*by_message(errors), *hooks]
    gaps = [gap for gap in record.gaps if gap not in derived]
    gaps += by_message(check for check in errors if not told_apart(check)) if told_apart else derived
    if not record.complete and not record.gaps:
        gaps.append("The run was cut short. Run it to its end.")
    if not (gaps or errors) and record.target != "none":
        gaps += [*_nothing_compared(record), *_unexplained_differences(record)]
    elif not gaps:
        gaps += _unexplained_differences(record)
    return list(dict.fromkeys(gaps))


def missing_hook(hook: Hook) -> str:
    effect = "the hits may not be a GPU server's" if hook.changes_hits else "it went on without"
    return f'kvconform\'s hook "{hook.name}" did not apply ({hook.problem}), so {effect}.'


def listed(names: Iterable[str]) -> str:
    names = sorted(set(names))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def by_message(checks: Iterable[CheckRecord]) -> list[str]:
    """One line for each cause, with the cases that it struck."""
    cases = defaultdict(list)
    for check in checks:
        cases[check.first_line or check.outcome].append(check.case)
    return [f"{listed(names)}: {message}" for message, names in cases.items()]


def _nothing_compared(record: RunRecord) -> Iterator[str]:
    hit_checks = [check for check in record.checks if check.compares_hits]
    compared = {check.case for check in hit_checks if check.outcome != "skipped"}
    skipped = [check for check in hit_checks if check.case not in compared]
    if any(sum(case.hits.observed) for case in record.cases.values() if case.hits):
        return
    # Where checks were skipped, zeros that equal zeros are no evidence that the cache works.
    if skipped:
        yield from (f"No hit was compared for {line}" for line in by_message(skipped))
    elif not compared:
        cases = f" for {listed(record.case_ids)}" if record.case_ids else ""
        yield f"No hit was compared{cases}. Select a check of hits too, such as test_hits_equal_the_estimate."


def unexplained_cases(record: RunRecord) -> list[str]:
    """Return the cases whose hits differ from the estimate, although no check has failed on them."""
    ends = ("failed", "xfailed", "error")
    told = {check.case for check in record.checks if check.live and check.outcome in ends}
    return [
        name
        for name, case in record.cases.items()
        if name not in told and any(hits.differing for hits in case.hits_by_tier.values())
    ]


def _unexplained_differences(record: RunRecord) -> Iterator[str]:
    if differing := unexplained_cases(record):
        yield (
            f"{listed(differing)}: hits differ from the estimate, and no check has judged that. "
            "Run all of their checks, on an idle server."
        )
