"""The first line of a verdict: one sentence that says whether to upgrade, and why.

An OK also names everything that is amiss, so that an OK without a "but" means a healthy cache.
"""

from collections.abc import Iterator

from kvconform.records.changes import GPU_TIME, HITS, TTFT, Change, checks_by_name, metric_name
from kvconform.records.compare import Comparison
from kvconform.records.cost import metric_change_text, percent_text
from kvconform.records.coverage import uncovered_changes, uncovered_parts
from kvconform.records.record import CheckRecord
from kvconform.reports import production
from kvconform.reports.names import group_similar_changes, join_with_and
from kvconform.reports.scope import only_blocking_end, side_names
from kvconform.support.wording import agreeing, count_text
from kvconform.weightless.protocol import Hook

_COST_KINDS = (HITS, TTFT, GPU_TIME)


def headline(comparison: Comparison) -> str:
    reasons = {"OK": _why_ok, "BLOCKED": _why_blocked, "INCONCLUSIVE": _why_inconclusive}
    doubts = [*filter(None, [production.disagreement_clause(comparison.old)])]
    if comparison.verdict == "OK":
        doubts += _reservations(comparison)
    but = f", but {join_with_and(doubts)}" if doubts else ""
    return f"{comparison.verdict}: {reasons[comparison.verdict](comparison).rstrip('.')}{but}."


def _traffic(comparison: Comparison, cases: list[str]) -> str:
    """Name the cases for use after the word "on", as in "your traffic" or "3 built-in cases"."""
    if user_load := comparison.new.case(cases[0]).own:
        return "your traffic" if user_load.is_logged else "generated traffic for your deployment"
    are_built_in = set(cases) <= set(comparison.new.built_in_cases)
    if len(cases) == 1:
        return f"the built-in case {cases[0]}" if are_built_in else cases[0]
    return f"{len(cases)} built-in cases" if are_built_in else f"{len(cases)} cases"


def _why_ok(comparison: Comparison) -> str:
    old, new = side_names(comparison)
    cases = comparison.main_cases
    if not cases:
        return "the datasets and the checks are as before. No engine ran, so no hits were compared"
    changes = [comparison.costs[name].prefill for name in cases]
    traffic = _traffic(comparison, cases)
    if not any(percent for change in changes for percent in change.by_seed):
        return f"{new} prefills exactly as many tokens as {old} on {traffic}"
    upper_bound = max(change.interval()[1] for change in changes)
    means = [change.percent for change in changes]
    at_worst = percent_text(max(upper_bound, 0.1))
    if max(means) <= -0.1 and percent_text(min(means)) == percent_text(max(means)):
        gain = f"{new} prefills {percent_text(means[0])} fewer tokens than {old} on {traffic}"
        return f"{gain} (at worst {at_worst} more)" if upper_bound > 0 else gain
    amount = f"at most {at_worst}" if upper_bound > 0 else "no"
    return f"{new} prefills {amount} more tokens than {old} on {traffic}"


def _why_blocked(comparison: Comparison) -> str:
    """Describe the most important blocking change, and count the others."""
    old, new = side_names(comparison)
    if refusals := comparison.refusals:
        first = refusals[0]
        others = f" and {count_text(len(refusals) - 1, 'other case')}" if len(refusals) > 1 else ""
        return f"{new} cannot run {first.case}{others}, unlike {old}: {first.detail}"
    if comparison.costly_cases:
        case = comparison.costly_cases[0]
        cases = [case]
        if comparison.new.case(case).own:
            # The two ends of a guessed cache size are one finding.
            cases = [name for name in comparison.costly_cases if comparison.new.case(name).own]
        described = [
            change for change in comparison.blocking if change.case in cases and change.metric_change
        ]
        first = min(
            (change for change in described if change.case == case),
            key=lambda change: _COST_KINDS.index(change.kind),
        )
        reason = f"{_describe_cost(comparison, first)} on {_traffic(comparison, [case])}"
        if end := only_blocking_end(comparison):
            reason += f" at the {end} end of the guessed cache size"
    else:
        first = min(comparison.blocking, key=lambda change: not _now_fails(change))
        described = next(
            group for group in group_similar_changes(comparison.blocking).values() if first in group
        )
        reason = _describe_other_change(first, old, new)
    others_count = len(
        group_similar_changes([change for change in comparison.blocking if change not in described])
    )
    if not others_count:
        return reason
    return f"{reason}, and {count_text(others_count, 'other change')} {agreeing(others_count, 'block too')}"


def _now_fails(change: Change) -> bool:
    """Return whether a change's detail has the form "passed -> failed: cause"."""
    return change.detail.partition(":")[0].endswith("failed")


def _describe_cost(comparison: Comparison, change: Change) -> str:
    assert change.metric_change
    old, new = side_names(comparison)
    load = comparison.costs[change.case].load
    size = percent_text(change.metric_change.percent)
    if change.kind == HITS:
        return f"{new} prefills {size} more tokens than {old}"
    if change.kind == GPU_TIME:
        return f"{new} needs {size} more modelled GPU time than {old}"
    assert load
    if load.becomes_overloaded:
        return f"{new}, unlike {old}, is overloaded"
    if load.was_overloaded:
        return f"{new} takes {size} longer than {old} to finish the requests"
    return f"{new} has a {size} higher modelled TTFT p90 than {old}"


def _describe_other_change(change: Change, old: str, new: str) -> str:
    if change.kind == "check" and _now_fails(change):
        return f"{new} fails the check {change.name}, unlike {old}"
    return f"{new} differs from {old} in {change.name} ({change.detail.rstrip('.')})"


def _why_inconclusive(comparison: Comparison) -> str:
    old, new = side_names(comparison)
    if causes := dict.fromkeys(
        check.detail.partition(": ")[2].rstrip(".") for check in comparison.unwaived_checks
    ):
        more = f", and {count_text(len(causes) - 1, 'more such cause')}" if len(causes) > 1 else ""
        return f"kvconform could not run every check, which is not vLLM's fault: {next(iter(causes))}{more}"
    if comparison.gaps:
        checks = (*comparison.old.checks, *comparison.new.checks)
        release_failures = [check.first_line.rstrip(".") for check in checks if check.blame == "release"]
        reason = f" ({release_failures[0]})" if release_failures else ""
        return f"the runs did not measure enough to compare {new} with {old}{reason}"
    if comparison.lacks_reuse:
        traffic = _traffic(comparison, comparison.main_cases)
        reason = f"hardly any prefix is reused on {traffic}, on either side, so lost hits would not show"
        failing = len(checks_on_both_sides(comparison, "failed", "xfailed"))
        return f"{reason} ({count_text(failing, 'check')} failed on both sides)" if failing else reason
    change = comparison.with_effect("unresolved")[0]
    assert change.metric_change
    if len(change.metric_change.by_seed) == 1:
        traffic = _traffic(comparison, [change.case])
        return f"the sides differ on {traffic}, and 1 seed cannot tell how much of that is noise"
    metric = metric_name(change.kind, comparison.costs[change.case])
    return (
        f"the change in {metric} on {_traffic(comparison, [change.case])} is "
        f"{metric_change_text(change.metric_change)}, which is too noisy to compare with the limit of "
        f"{change.limit:g}%"
    )


def checks_on_both_sides(comparison: Comparison, *outcomes: str) -> list[CheckRecord]:
    """Return the new side's checks that have one of these outcomes on both sides."""
    before = checks_by_name(comparison.old)
    return [
        check
        for name, check in checks_by_name(comparison.new).items()
        if check.outcome in outcomes and name in before and before[name].outcome in outcomes
    ]


def lost_hooks(comparison: Comparison) -> list[Hook]:
    """Return the hooks that applied only to the old release, apart from those that change hits."""
    missing_before = {hook.name for hook in comparison.old.missing_hooks}
    return [
        hook
        for hook in comparison.new.missing_hooks
        if not (hook.changes_hits or hook.name in missing_before)
    ]


def _reservations(comparison: Comparison) -> Iterator[str]:
    """Yield a clause for each thing that is amiss although the verdict is OK."""
    old, new = comparison.old, comparison.new

    def count(items: int, noun: str, predicate: str) -> Iterator[str]:
        if items:
            yield f"{count_text(items, noun)} {agreeing(items, predicate)}"

    failing = len(checks_on_both_sides(comparison, "failed", "xfailed"))
    failing += len(set(old.other_failures) & set(new.other_failures))
    yield from count(failing, "check", "fail on both sides")
    yield from count(len(comparison.with_effect("accepted")), "change", "were accepted")
    waived = {change.name for change in comparison.unsupported_checks if change.accepted}
    yield from count(len(waived), "check", "were waived")
    if unsupported := [
        check for check in checks_on_both_sides(comparison, "skipped") if check.blame == "kvconform"
    ]:
        yield f"{count_text(len(unsupported), 'check')} could not run on either side"
    if unknown_rules := {check.case for check in new.checks if check.blame == "supposed rules"}:
        cases = count_text(len(unknown_rules), "case")
        yield f"the hits in {cases} differ from the caching rules that kvconform knows"
    unestimated = {check.case for check in new.checks if check.blame == "no estimate"}
    yield from count(len(unestimated), "case", "have no estimate")
    for name in dict.fromkeys(hook.name for hook in lost_hooks(comparison)):
        yield f'kvconform\'s hook "{name}" no longer applies'
    loads = [cost.load for cost in comparison.costs.values() if cost.load and cost.load.was_overloaded]
    overloaded = [load for load in loads if any(run.is_overloaded for run in load.new_runs)]
    yield from count(len(overloaded), "case", "are overloaded on both sides")
    parts = uncovered_parts(old, new)
    parts += [f"the change of {name}" for name in uncovered_changes(old, new, comparison.deciding_cases)]
    if parts:
        yield f"{join_with_and(parts)} {agreeing(len(parts), 'are not covered')}"
    yield from count(len(comparison.not_covered), "case", "are not covered")
