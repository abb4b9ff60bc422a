"""A verdict's first line. It counts all that is amiss, so that a bare OK means a healthy cache."""

from collections.abc import Iterator

from kvconform.records.changes import FIRST_TOKEN, GPU_TIME, HITS, checks_by_name
from kvconform.records.compare import Comparison
from kvconform.records.cost import percent_text
from kvconform.records.record import Check, Hook, RunRecord
from kvconform.reports import production
from kvconform.reports.names import alike
from kvconform.reports.own import only_blocking_end, own_cases, own_cost, uncovered


def headline(comparison: Comparison) -> str:
    return f"{comparison.verdict}: {production.doubt(comparison.old)}{_account(comparison)}"


def _account(comparison: Comparison) -> str:
    old, new = comparison.old, comparison.new
    if (own := own_cases(comparison)) and comparison.verdict != "INCONCLUSIVE" and not comparison.refusals:
        end = only_blocking_end(comparison)
        cost = own_cost(comparison, own[0]) + (
            f", at the {end} end of the cache's guessed size" if end else ""
        )
        parts = [cost, *_beside_the_own(comparison, own), *_reservations(comparison)]
        return "; ".join(parts)
    sides = f"{_side(old, new)} -> {_side(new, old)}"
    starts_with_a_cost = (
        comparison.verdict == "BLOCKED" and comparison.costly_cases and not comparison.refusals
    )
    start = f"{sides} " if starts_with_a_cost else f"{sides}: "
    parts = [*_why_open(comparison), *_findings(comparison), *_reservations(comparison)]
    return f"{start}{'; '.join(parts)}{_whose_cases(new)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _side(record: RunRecord, other: RunRecord) -> str:
    """With the flags that it has in every case, and the other side in none."""
    own, others = (
        [case.deployment.flags for case in side.cases.values() if case.deployment] for side in (record, other)
    )
    if not (own and others) or "url" in (record.target, other.target):
        return record.engine_name
    flags = [
        flag for flag in own[0] if all(flag in one for one in own) and not all(flag in one for one in others)
    ]
    return f"{record.engine_name} with {' '.join(flags)}" if flags else record.engine_name


def _why_open(comparison: Comparison) -> Iterator[str]:
    causes = dict.fromkeys(one.detail.partition(": ")[2].rstrip(".") for one in comparison.unwaived)
    if causes:
        more = f", and {counted(len(causes) - 1, 'more such cause')}" if len(causes) > 1 else ""
        yield f"the fault is ours, and not vLLM's: {next(iter(causes))}{more}"
    elif comparison.gaps:
        died = [
            check for check in (*comparison.old.checks, *comparison.new.checks) if check.blame == "release"
        ]
        reason = "".join(f" ({check.first_line.rstrip('.')})" for check in died[:1])
        yield f"the runs did not measure enough to tell{'' if comparison.refusals else reason}"


def _findings(comparison: Comparison) -> Iterator[str]:
    costly, costs, refusals = comparison.costly_cases, comparison.costs, comparison.refusals
    if refusals:
        more = f" and {counted(len(refusals) - 1, 'other case')}" if refusals[1:] else ""
        yield f"on {refusals[0].case}{more}, {refusals[0].detail.rstrip('.')}"
    if costly:
        more = f", and more on {counted(len(costly) - 1, 'other case')}" if costly[1:] else ""
        yield f"{_worst_cost(comparison, costly[0])} on {costly[0]}{more}"
    yield from _other_blocks(comparison)
    if not costly and (costs or not (refusals or comparison.gaps or comparison.unwaived)):
        yield from _what_it_cost(comparison)


def _beside_the_own(comparison: Comparison, own: list[str]) -> Iterator[str]:
    if costly := [name for name in comparison.costly_cases if name not in own]:
        if own[0] in comparison.costly_cases:
            yield f"it costs more on {counted(len(costly), 'other case')} too"
        else:
            yield f"but it {_worst_cost(comparison, costly[0])} on {costly[0]}"
    yield from _other_blocks(comparison)


def _other_blocks(comparison: Comparison) -> Iterator[str]:
    told = {f"{kind}:{name}" for name in comparison.costly_cases for kind in (HITS, GPU_TIME, FIRST_TOKEN)}
    told |= {one.name for one in comparison.refusals}
    if others := len(alike([one for one in comparison.blocking if one.name not in told])):
        yield f"{counted(others, 'other change' if told else 'change')} block{'s' * (others == 1)}"


def _worst_cost(comparison: Comparison, case: str) -> str:
    percents = {one.kind: one.percent for one in comparison.blocking if one.case == case and one.percent}
    if GPU_TIME in percents:
        return f"needs {percent_text(percents[GPU_TIME])} more modelled GPU time"
    if FIRST_TOKEN in percents and (load := comparison.new.case(case).load):
        later = f"has its modelled p90 first token {percent_text(percents[FIRST_TOKEN])} later"
        return "is overloaded" if load.is_overloaded else later
    return f"prefills {percent_text(comparison.costs[case].percent)} more tokens"


def _what_it_cost(comparison: Comparison) -> Iterator[str]:
    if not comparison.costs:
        yield "no hits were compared" + ", as no engine ran" * (comparison.new.target == "none")
    if served := [name for name, cost in comparison.costs.items() if not cost.gpu_time]:
        yield _what_the_hits_did(comparison, len(served))
    if loads := {name: cost.gpu_time for name, cost in comparison.costs.items() if cost.gpu_time}:
        dearer = [name for name, moved in loads.items() if moved.percent > 0 and moved.is_beyond_noise]
        if worst := max(dearer, key=lambda name: loads[name].percent, default=None):
            yield f"it needs at most {percent_text(loads[worst].percent)} more modelled GPU time, on {worst}"
        else:
            yield f"the modelled GPU time did not grow beyond the noise in {counted(len(loads), 'load')}"


def _what_the_hits_did(comparison: Comparison, cases: int) -> str:
    changed = {one.case for one in comparison.changes if one.kind == HITS and one.percent is not None}
    if not changed:
        return f"the hits did not change in {counted(cases, 'case')}"
    worst = max(changed, key=lambda name: comparison.costs[name].percent)
    percent = comparison.costs[worst].percent
    return (
        f"it prefills at most {percent_text(percent)} more, on {worst}"
        if percent > 0
        else "no case prefills more"
    )


def on_both_sides(comparison: Comparison, *outcomes: str) -> list[Check]:
    before = checks_by_name(comparison.old)
    return [
        check
        for name, check in checks_by_name(comparison.new).items()
        if check.outcome in outcomes and name in before and before[name].outcome in outcomes
    ]


def lost_hooks(comparison: Comparison) -> list[Hook]:
    """Those that the old release had use of. One that changes hits leaves the verdict open instead."""
    missing_before = {hook.name for hook in comparison.old.missing_hooks}
    return [
        hook
        for hook in comparison.new.missing_hooks
        if not (hook.changes_hits or hook.name in missing_before)
    ]


def _reservations(comparison: Comparison) -> Iterator[str]:
    old, new = comparison.old, comparison.new
    failing = on_both_sides(comparison, "failed", "xfailed")
    if count := len(failing) + len(set(old.other_failures) & set(new.other_failures)):
        yield f"{counted(count, 'check')} fail{'s' * (count == 1)} on both sides"
    if accepted := [one for one in comparison.changes if one.effect == "accepted"]:
        yield f"{counted(len(accepted), 'change')} accepted"
    if waived := {one.name for one in comparison.unmade if one.accepted}:
        yield f"{counted(len(waived), 'check')} waived"
    if unmade := [check for check in on_both_sides(comparison, "skipped") if check.blame == "kvconform"]:
        yield f"{counted(len(unmade), 'check')} could be made on neither side"
    if supposed := {check.case for check in new.checks if check.blame == "supposed rules"}:
        yield f"its rules are not those that kvconform knows, in {counted(len(supposed), 'case')}"
    if unestimated := {check.case for check in new.checks if check.blame == "no estimate"}:
        yield f"no estimate for {counted(len(unestimated), 'case')}"
    for name in dict.fromkeys(hook.name for hook in lost_hooks(comparison)):
        yield f'kvconform\'s hook "{name}" no longer applies'
    if overloaded := [cost for cost in comparison.costs.values() if cost.gpu_time and not cost.first_token]:
        yield f"{counted(len(overloaded), 'case')} overloaded on both sides"
    yield from (f"{part} is not covered" for part in uncovered(old, new))
    if comparison.not_covered:
        yield f"{counted(len(comparison.not_covered), 'case')} not covered"


def _whose_cases(record: RunRecord) -> str:
    built_in = set(record.built_in_cases)
    if not built_in:
        return ""
    return (
        " (built-in cases)"
        if built_in >= record.case_ids
        else f" ({counted(len(built_in), 'built-in case')})"
    )
