"""A verdict's first line: one sentence that says whether to upgrade, and why.

An OK also names all that is amiss, so that an OK without a "but" means a healthy cache.
"""

from collections.abc import Iterator

from kvconform.records.changes import FIRST_TOKEN, GPU_TIME, HITS, Change, checks_by_name, metric_name
from kvconform.records.compare import Comparison
from kvconform.records.cost import percent_text, shift_text
from kvconform.records.coverage import uncovered_changes, uncovered_parts
from kvconform.records.record import CheckRecord
from kvconform.reports import production
from kvconform.reports.names import alike, counted, in_words
from kvconform.reports.scope import only_blocking_end, side_names
from kvconform.weightless.protocol import Hook

_COST_KINDS = (HITS, FIRST_TOKEN, GPU_TIME)


def headline(comparison: Comparison) -> str:
    reasons = {"OK": _why_ok, "BLOCKED": _why_blocked, "INCONCLUSIVE": _why_inconclusive}
    doubts = [*filter(None, [production.doubt(comparison.old)])]
    if comparison.verdict == "OK":
        doubts += _reservations(comparison)
    but = f", but {in_words(doubts)}" if doubts else ""
    return f"{comparison.verdict}: {reasons[comparison.verdict](comparison).rstrip('.')}{but}."


def _traffic(comparison: Comparison, cases: list[str]) -> str:
    """Name these cases as the object of "on"."""
    if own := comparison.new.case(cases[0]).own:
        return "your traffic" if own.is_logged else "generated traffic for your deployment"
    are_built_in = set(cases) <= set(comparison.new.built_in_cases)
    if len(cases) == 1:
        return f"the built-in case {cases[0]}" if are_built_in else cases[0]
    return f"{len(cases)} built-in cases" if are_built_in else f"{len(cases)} cases"


def _why_ok(comparison: Comparison) -> str:
    (old, new), cases = side_names(comparison), comparison.main_cases
    if not cases:
        return "the datasets and the checks are as before. No engine ran, so no hits were compared"
    shifts = [comparison.costs[name].prefill for name in cases]
    most, traffic = max(shift.interval()[1] for shift in shifts), _traffic(comparison, cases)
    if not any(change for shift in shifts for change in shift.by_seed):
        return f"{new} prefills exactly as many tokens as {old} on {traffic}"
    means = [shift.percent for shift in shifts]
    at_worst = percent_text(max(most, 0.1))
    if max(means) <= -0.1 and percent_text(min(means)) == percent_text(max(means)):
        gain = f"{new} prefills {percent_text(means[0])} fewer tokens than {old} on {traffic}"
        return f"{gain} (at worst {at_worst} more)" if most > 0 else gain
    return f"{new} prefills {f'at most {at_worst}' if most > 0 else 'no'} more tokens than {old} on {traffic}"


def _why_blocked(comparison: Comparison) -> str:
    old, new = side_names(comparison)
    if comparison.refusals:
        first = comparison.refusals[0]
        told = comparison.refusals
        others = f" and {counted(len(told) - 1, 'other case')}" if told[1:] else ""
        return f"{new} cannot run {first.case}{others}, unlike {old}: {first.detail}"
    if comparison.costly_cases:
        case = comparison.costly_cases[0]
        is_own = comparison.new.case(case).own is not None
        # The two ends of a guessed cache size are one finding.
        cases = [name for name in comparison.costly_cases if is_own and comparison.new.case(name).own] or [
            case
        ]
        told = [one for one in comparison.blocking if one.case in cases and one.shift]
        first = min((one for one in told if one.case == case), key=lambda one: _COST_KINDS.index(one.kind))
        reason = f"{_cost(comparison, first)} on {_traffic(comparison, [case])}"
        if end := only_blocking_end(comparison):
            reason += f" at the {end} end of the guessed cache size"
    else:
        first = min(comparison.blocking, key=lambda one: not one.detail.partition(":")[0].endswith("failed"))
        told = next(group for group in alike(comparison.blocking).values() if first in group)
        reason = _other_change(first, old, new)
    others_count = len(alike([one for one in comparison.blocking if one not in told]))
    if not others_count:
        return reason
    verb = "blocks" if others_count == 1 else "block"
    return f"{reason}, and {counted(others_count, 'other change')} {verb} too"


def _cost(comparison: Comparison, change: Change) -> str:
    assert change.shift
    (old, new), load = side_names(comparison), comparison.costs[change.case].load
    size = percent_text(change.shift.percent)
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


def _other_change(change: Change, old: str, new: str) -> str:
    if change.kind == "check" and change.detail.partition(":")[0].endswith("failed"):
        return f"{new} fails the check {change.name}, unlike {old}"
    return f"{change.name} differs between {old} and {new} ({change.detail.rstrip('.')})"


def _why_inconclusive(comparison: Comparison) -> str:
    old, new = side_names(comparison)
    if causes := dict.fromkeys(one.detail.partition(": ")[2].rstrip(".") for one in comparison.unwaived):
        more = f", and {counted(len(causes) - 1, 'more such cause')}" if len(causes) > 1 else ""
        return f"kvconform could not make every check, which is no fault of vLLM: {next(iter(causes))}{more}"
    if comparison.gaps:
        checks = (*comparison.old.checks, *comparison.new.checks)
        deaths = [check.first_line.rstrip(".") for check in checks if check.blame == "release"]
        reason = f" ({deaths[0]})" if deaths else ""
        return f"the runs did not measure enough to compare {new} with {old}{reason}"
    if comparison.lacks_reuse:
        traffic = _traffic(comparison, comparison.main_cases)
        reason = f"hardly any prefix is reused on {traffic}, on either side, so a loss of hits could not show"
        failing = len(on_both_sides(comparison, "failed", "xfailed"))
        return f"{reason} ({counted(failing, 'check')} failed on both sides)" if failing else reason
    change = comparison.with_effect("unresolved")[0]
    assert change.shift
    if len(change.shift.by_seed) == 1:
        traffic = _traffic(comparison, [change.case])
        return f"the sides differ on {traffic}, and 1 seed cannot tell how much of that is noise"
    metric = metric_name(change.kind, comparison.costs[change.case])
    return (
        f"the change in {metric} on {_traffic(comparison, [change.case])} is {shift_text(change.shift)}, "
        f"which is too uncertain to place against the limit of {change.limit:g}%"
    )


def on_both_sides(comparison: Comparison, *outcomes: str) -> list[CheckRecord]:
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
    old, new = comparison.old, comparison.new

    def count(items: int, noun: str, singular: str, plural: str) -> Iterator[str]:
        if items:
            yield f"{counted(items, noun)} {singular if items == 1 else plural}"

    failing = len(on_both_sides(comparison, "failed", "xfailed"))
    failing += len(set(old.other_failures) & set(new.other_failures))
    yield from count(failing, "check", "fails on both sides", "fail on both sides")
    yield from count(len(comparison.with_effect("accepted")), "change", "was accepted", "were accepted")
    waived = {one.name for one in comparison.unmade if one.accepted}
    yield from count(len(waived), "check", "was waived", "were waived")
    if unmade := [check for check in on_both_sides(comparison, "skipped") if check.blame == "kvconform"]:
        yield f"{counted(len(unmade), 'check')} could be made on neither side"
    if supposed := {check.case for check in new.checks if check.blame == "supposed rules"}:
        yield f"its caching rules are not those that kvconform knows in {counted(len(supposed), 'case')}"
    unestimated = {check.case for check in new.checks if check.blame == "no estimate"}
    yield from count(len(unestimated), "case", "has no estimate", "have no estimate")
    for name in dict.fromkeys(hook.name for hook in lost_hooks(comparison)):
        yield f'kvconform\'s hook "{name}" no longer applies'
    loads = [cost.load for cost in comparison.costs.values() if cost.load and cost.load.was_overloaded]
    overloaded = [load for load in loads if any(run.is_overloaded for run in load.new_runs)]
    yield from count(len(overloaded), "case", "is overloaded on both sides", "are overloaded on both sides")
    parts = uncovered_parts(old, new)
    parts += [f"the change of {name}" for name in uncovered_changes(old, new, comparison.deciding)]
    if parts:
        yield f"{in_words(parts)} {'is' if len(parts) == 1 else 'are'} not covered"
    yield from count(len(comparison.not_covered), "case", "is not covered", "are not covered")
