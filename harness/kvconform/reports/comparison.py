"""The report of an upgrade: the verdict, what it costs, why, and then every change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvconform.records.causes import Diagnosis
from kvconform.records.changes import Change
from kvconform.records.compare import Comparison
from kvconform.records.cost import Cost, percent_text, total_cost
from kvconform.records.verdict import listed
from kvconform.reports.causes import findings
from kvconform.reports.charts import cost_charts, latency_charts
from kvconform.reports.model import Report, Table
from kvconform.reports.names import braced
from kvconform.reports.run import gaps_table, scope_notes

_TITLES = {"blocks": "Blocking", "accepted": "Accepted", "fixed": "Fixed or better", "harmless": "Harmless"}


def comparison_report(comparison: Comparison, diagnoses: Sequence[Diagnosis]) -> Report:
    old, new = comparison.old, comparison.new
    reasons = defaultdict(list)
    for name, reason in comparison.not_covered.items():
        reasons[reason].append(name)
    tables = [
        gaps_table(comparison.gaps),
        *(Table(title, ("Name", "Change"), _rows(comparison, effect)) for effect, title in _TITLES.items()),
        Table(
            "Not covered", ("Case", "Reason"), [(braced(names), reason) for reason, names in reasons.items()]
        ),
    ]
    return Report(
        f"{comparison.verdict}: {old.engine_name} -> {new.engine_name}{_summary(comparison)}",
        comparison.verdict == "OK",
        tables,
        [*comparison.notes, *_notes(comparison), *scope_notes(new)],
        {"Latency distributions": latency_charts({"old": old.cases, "new": new.cases})},
        lead=_cost_table(comparison),
        findings=list(findings(comparison, diagnoses)),
        lead_charts=cost_charts(comparison),
    )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _summary(comparison: Comparison) -> str:
    if comparison.gaps:
        return ": the runs did not measure enough to tell"
    costly, costs = comparison.costly_cases, comparison.costs
    others = len(_alike([one for one in comparison.blocking if one.kind != "hits" or one.case not in costly]))
    parts = []
    if costly:
        more = f", and more on {_counted(len(costly) - 1, 'other case')}" if costly[1:] else ""
        parts.append(f"prefills {percent_text(costs[costly[0]].percent)} more tokens on {costly[0]}{more}")
    if others:
        parts.append(f"{_counted(others, 'other change' if costly else 'change')} block{'s' * (others == 1)}")
    if not costly:
        parts.append(_what_the_hits_did(comparison))
    if comparison.not_covered:
        parts.append(f"{_counted(len(comparison.not_covered), 'case')} not covered")
    return (" " if costly else ": ") + "; ".join(parts)


def _what_the_hits_did(comparison: Comparison) -> str:
    changed = {one.case for one in comparison.changes if one.percent is not None}
    if not comparison.costs:
        return "no hits were compared, as no engine ran"
    if not changed:
        return f"the hits did not change in {_counted(len(comparison.costs), 'case')}"
    worst = max(changed, key=lambda name: comparison.costs[name].percent)
    percent = comparison.costs[worst].percent
    return (
        f"it prefills at most {percent_text(percent)} more, on {worst}"
        if percent > 0
        else "no case prefills more"
    )


def _change_text(cost: Cost) -> str:
    text = percent_text(cost.percent)
    return "same" if not cost.percent else f"{text} {'more' if cost.percent > 0 else 'less'}"


def _cost_table(comparison: Comparison) -> Table:
    effects = {one.case: one.effect for one in comparison.changes if one.percent is not None and one.blocks}
    alike = defaultdict(list)
    for name, cost in sorted(comparison.costs.items(), key=lambda item: -item[1].percent):
        alike[cost, effects.get(name, "")].append(name)
    rows = [_cost_row(braced(names), cost, effect) for (cost, effect), names in alike.items()]
    if len(rows) > 1:
        rows.append(
            _cost_row(f"All {len(comparison.costs)} cases", total_cost(comparison.costs.values()), "")
        )
    return Table("Cost", ("Case", "Hit rate", "Tokens to prefill", "Change", ""), rows)


def _cost_row(name: str, cost: Cost, effect: str) -> tuple[str, ...]:
    old, new = cost.old, cost.new
    return (
        name,
        f"{old.rate:.1%} -> {new.rate:.1%}",
        f"{old.prefill:,} -> {new.prefill:,}",
        _change_text(cost),
        effect,
    )


def _alike(changes: list[Change]) -> dict[tuple[str, str], list[Change]]:
    """The same change in several cases, as in those of a matrix."""
    alike = defaultdict(list)
    for change in changes:
        detail = change.detail.replace(f"{change.case}, ", "") if change.case else change.detail
        detail += f". Accepted: {change.accepted}" if change.effect == "accepted" else ""
        alike[change.name.replace(change.case, ""), detail].append(change)
    return alike


def _rows(comparison: Comparison, effect: str) -> list[tuple[str, ...]]:
    alike = _alike([change for change in comparison.changes if change.effect == effect])
    return [(braced([one.name for one in changes]), detail) for (_, detail), changes in alike.items()]


def _notes(comparison: Comparison) -> Iterator[str]:
    changed, new = {change.name for change in comparison.changes}, comparison.new
    failing = {check.name for check in new.checks if check.outcome == "failed"} | set(new.other_failures)
    if failing - changed:
        yield f"These fail in both runs, and so are no change: {listed(failing - changed)}."
    if comparison.verdict == "BLOCKED":
        yield "--accept NAME, or an entry in the policy, lets a blocking change through."
