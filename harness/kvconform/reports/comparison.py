"""The report of an upgrade: the verdict, what it costs, why, and then every change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvconform.records.causes import Diagnosis
from kvconform.records.changes import Change
from kvconform.records.compare import Comparison
from kvconform.records.cost import Cost, percent_text, total_cost
from kvconform.records.verdict import missing_hook
from kvconform.reports.causes import findings
from kvconform.reports.charts import charts_of_a_load, cost_charts, latency_charts
from kvconform.reports.headline import headline, lost_hooks, on_both_sides
from kvconform.reports.load import first_token_text, shift_text
from kvconform.reports.model import Report, Table
from kvconform.reports.names import alike, braced
from kvconform.reports.own import losers_table, own_cases, own_table, summary
from kvconform.reports.run import gaps_table, scope_notes

_TITLES = {"blocks": "Blocking", "accepted": "Accepted", "fixed": "Fixed or better", "harmless": "Harmless"}


def comparison_report(
    comparison: Comparison, diagnoses: Sequence[Diagnosis], command: Sequence[str] = ()
) -> Report:
    """`command` is the gate that a remedy's flags are added to, to confirm it."""
    old, new = comparison.old, comparison.new
    reasons = defaultdict(list)
    for name, reason in comparison.not_covered.items():
        reasons[reason].append(name)
    changes = {
        effect: Table(title, ("Name", "Change"), _rows(comparison.changes, effect))
        for effect, title in _TITLES.items()
    }
    amiss = [
        gaps_table(comparison.gaps),
        _unmade_table(comparison),
        _failing_table(comparison),
        changes.pop("blocks"),
        changes.pop("accepted"),
    ]
    not_covered = Table(
        "Not covered", ("Case", "Reason"), [(braced(names), reason) for reason, names in reasons.items()]
    )
    report = Report(
        headline(comparison),
        comparison.verdict == "OK",
        [*amiss, *changes.values(), not_covered],
        [*comparison.notes, *_notes(comparison), *scope_notes(new)],
        {"Latency distributions": latency_charts({"old": old.cases, "new": new.cases})},
        summary=list(summary(comparison)),
        lead=[_cost_table(comparison)],
        findings=list(findings(comparison, diagnoses, command)),
        lead_charts={"Old against new": cost_charts(comparison, comparison.costs)},
    )
    if not (own := own_cases(comparison)):
        return report
    return replace(
        report,
        lead=[own_table(comparison, name) for name in own],
        lead_charts={"Over time": [chart for name in own for chart in charts_of_a_load(comparison, [name])]},
        tables=[losers_table(comparison, own[0]), *amiss, not_covered],
        folded=[replace(report.lead[0], title="Cost of each case"), *changes.values()],
        charts={"Old against new": cost_charts(comparison, comparison.costs.keys() - own)} | report.charts,
    )


def _change_text(cost: Cost) -> str:
    text = percent_text(cost.percent)
    return "same" if not cost.percent else f"{text} {'more' if cost.percent > 0 else 'less'}"


def _cost_table(comparison: Comparison) -> Table:
    costly = [one for one in comparison.changes if one.percent is not None and one.blocks]
    effects = {one.case: one.effect for one in sorted(costly, key=lambda one: one.effect == "blocks")}
    equal = defaultdict(list)
    for name, cost in sorted(comparison.costs.items(), key=lambda item: -item[1].percent):
        equal[cost, effects.get(name, "")].append(name)
    rows = [
        (*_cost_row(braced(names), cost), *_load_cells(comparison, names[0]), effect)
        for (cost, effect), names in equal.items()
    ]
    if len(rows) > 1:
        total = _cost_row(f"All {len(comparison.costs)} cases", total_cost(comparison.costs.values()))
        rows.append((*total, *_load_cells(comparison, ""), ""))
    under_load = ("GPU time (modelled)", "First token, p90 (modelled)") if _has_loads(comparison) else ()
    return Table("Cost", ("Case", "Hit rate", "Tokens to prefill", "Change", *under_load, ""), rows)


def _has_loads(comparison: Comparison) -> bool:
    return any(cost.gpu_time for cost in comparison.costs.values())


def _load_cells(comparison: Comparison, name: str) -> tuple[str, ...]:
    was, now = comparison.old.case(name).load, comparison.new.case(name).load
    if was and now and (gpu_time := comparison.costs[name].gpu_time):
        return shift_text(gpu_time), f"{first_token_text(was)} -> {first_token_text(now)}"
    return ("", "") if _has_loads(comparison) else ()


def _cost_row(name: str, cost: Cost) -> tuple[str, ...]:
    old, new = cost.old, cost.new
    return (
        name,
        f"{old.rate:.1%} -> {new.rate:.1%}",
        f"{old.prefill:,} -> {new.prefill:,}",
        _change_text(cost),
    )


def _rows(changes: list[Change], effect: str) -> list[tuple[str, ...]]:
    groups = alike([change for change in changes if change.effect == effect])
    return [(braced([one.name for one in group]), detail) for (_, detail), group in groups.items()]


def _unmade_table(comparison: Comparison) -> Table:
    """By cause, since one can strike every check of a case."""
    by_cause = defaultdict(list)
    for one in comparison.unmade:
        by_cause[one.detail + (f" Waived: {one.accepted}" if one.accepted else "")].append(one.name)
    rows: list[tuple[str, ...]] = [
        (names[0] + (f" and {len(names) - 1} more" if names[1:] else ""), cause)
        for cause, names in by_cause.items()
    ]
    return Table("Could not be checked", ("Check", "Cause"), rows)


def _failing_table(comparison: Comparison) -> Table:
    failing = [
        Change("check", check.name, check.first_line, True, check.case)
        for check in on_both_sides(comparison, "failed", "xfailed")
    ]
    own = sorted(set(comparison.old.other_failures) & set(comparison.new.other_failures))
    rows = [*_rows(failing, "blocks"), *((name, "a test of your own") for name in own)]
    return Table("Failing on both sides, and so no change", ("Check", "On the new side"), rows)


def _notes(comparison: Comparison) -> Iterator[str]:
    yield from map(missing_hook, lost_hooks(comparison))
    if comparison.unwaived and not comparison.gaps:
        names = dict.fromkeys(one.name.partition("[")[0] for one in comparison.unwaived)
        yield f"The hits were measured. To get a verdict on them alone, give --accept {' '.join(names)}"
    if comparison.verdict == "BLOCKED" and not all(one.is_final for one in comparison.blocking):
        yield "--accept NAME, or an entry in the policy, lets a blocking change through."
