"""The report of an upgrade: the verdict, what it costs, why, what was tested, and then every change."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvconform.records.causes import Diagnosis
from kvconform.records.changes import Change, Effect, checks_by_name, metric_name
from kvconform.records.compare import Comparison
from kvconform.records.cost import percent_text
from kvconform.records.metric_changes import FEWEST_SEEDS
from kvconform.records.verdict import missing_hook
from kvconform.reports import production
from kvconform.reports.causes import findings
from kvconform.reports.charts import cost_charts, latency_charts, load_charts
from kvconform.reports.costs import load_tables, losers_table, sequential_table
from kvconform.reports.headline import headline, lost_hooks, on_both_sides
from kvconform.reports.model import Report, Table
from kvconform.reports.names import alike, braced
from kvconform.reports.run import gaps_table, scope_notes
from kvconform.reports.scope import scope_lines

_MOST_FIXES_TOLD = 5
_MOST_NAMES_IN_AN_EXAMPLE = 2


def comparison_report(
    comparison: Comparison, diagnoses: Sequence[Diagnosis], command: Sequence[str] = ()
) -> Report:
    """`command` is the gate that a fix's flags are added to, to confirm it."""
    old, new = comparison.old, comparison.new
    costly = comparison.costly_cases
    by_cost = sorted(comparison.costs, key=lambda name: (name not in costly, -comparison.costs[name].percent))
    own = [name for name in by_cost if new.case(name).own]
    # Beside the user's own loads, a case is shown at the top only if it stands in the way.
    in_the_way = {
        one.case
        for one in comparison.changes
        if one.effect in ("blocks", "in doubt", "unresolved") and one.shift
    }
    shown = [*own, *(name for name in by_cost if name not in own and (name in in_the_way or not own))]
    others = [name for name in by_cost if name not in shown]
    other_tables = [
        *load_tables(comparison, others),
        sequential_table(comparison, others, "Cost on the other cases"),
        *_tables_of_lesser_changes(comparison),
    ]
    tables = [
        _failing_table(comparison),
        _changes_table("Accepted", comparison.with_effect("accepted")),
        _changes_table(
            "Changed behaviour, which your clients may depend on",
            [one for one in comparison.with_effect("noted") if one.kind == "behaviour"],
        ),
        _not_covered_table(comparison),
    ]
    return Report(
        headline(comparison),
        comparison.verdict == "OK",
        [*tables, losers_table(comparison, own[0])] if own else [*tables, *other_tables],
        [*comparison.notes, *_notes(comparison), *scope_notes(new)],
        {
            "The other cases, old against new": cost_charts(comparison, others),
            "Latency distributions": latency_charts({"old": old.cases, "new": new.cases}),
        },
        summary=[*production.lines(old, "On the old release"), *_fixed_lines(comparison)],
        lead=[
            *load_tables(comparison, shown),
            sequential_table(comparison, shown, "Cost on the other cases that block" if own else "Cost"),
            gaps_table(comparison.gaps),
            _unmade_table(comparison),
            _changes_table("What blocks", _without_load_costs(comparison, comparison.blocking)),
            _changes_table(
                "What would block, but may come from what could not be measured",
                _without_load_costs(comparison, comparison.with_effect("in doubt")),
            ),
        ],
        findings=[*findings(comparison, diagnoses, command), *_uncertainty_lines(comparison)],
        scope=list(scope_lines(comparison)),
        lead_charts={"Over time": load_charts(comparison, own)}
        if own
        else {"Old against new": cost_charts(comparison, shown)},
        folded=other_tables if own else (),
    )


def _fixed_lines(comparison: Comparison) -> list[str]:
    """Describe each check that failed only on the old side, and each behaviour that is now right."""
    before, lines = checks_by_name(comparison.old), []
    fixes = [
        one for one in comparison.with_effect("fixed") if one.kind in ("check", "behaviour", "rendering")
    ]
    for group in alike(fixes).values():
        names = braced([one.name for one in group])
        if check := before.get(group[0].name):
            is_injected = comparison.old.case(check.case).is_hostile
            symptom = check.first_line.removeprefix(f"{check.case}, ").rstrip(".")
            when = " under fault injection" if is_injected else ""
            lines.append(
                f"{comparison.old.engine_name} fails {names}{when}" + (f" ({symptom})" if symptom else "")
            )
        else:
            lines.append(f"{names}, {group[0].detail}")
    if len(lines) > _MOST_FIXES_TOLD:
        lines[_MOST_FIXES_TOLD:] = [f"{len(lines) - _MOST_FIXES_TOLD} more, which are listed below"]
    return [f"Fixed by this upgrade: {line}." for line in lines]


def _uncertainty_lines(comparison: Comparison) -> Iterator[str]:
    if comparison.verdict == "BLOCKED":
        return
    for one in comparison.changes:
        if not (one.shift and one.limit is not None and one.case in comparison.deciding):
            continue
        if one.shift.against(one.limit) == "bounded":
            metric, bound = metric_name(one.kind, comparison.costs[one.case]), one.shift.interval()[1]
            yield (
                f"On {one.case}, {len(one.shift.by_seed)} seeds did not prove the change in {metric} to be "
                f"within the limit of {one.limit:g}%. It passes because its mean is within the limit, and it "
                f"is at most {percent_text(bound)}."
            )
    if comparison.with_effect("unresolved"):
        yield (
            "To resolve this, run more seeds: give `gate` a larger --seed-budget and no --repeats, or record "
            f"both sides with --repeats {4 * FEWEST_SEEDS}. A longer load is less noisy too."
        )
    if comparison.lacks_reuse and not comparison.gaps:
        yield (
            "Select a case whose prompts share prefixes, in a cache that can hold them. "
            "`kvconform analyze -i LOG` shows how much a log reuses."
        )


def _without_load_costs(comparison: Comparison, changes: list[Change]) -> list[Change]:
    """Leave out the changes that a load's own table shows in full."""
    return [one for one in changes if not (one.shift and comparison.costs[one.case].load)]


def _tables_of_lesser_changes(comparison: Comparison) -> list[Table]:
    titles: dict[Effect, str] = {
        "advisory": "Advisory",
        "fixed": "Fixed or better",
        "tolerated": "Within the policy's limits",
    }
    noted = [one for one in comparison.with_effect("noted") if one.kind != "behaviour"]
    return [
        *(
            _changes_table(title, _without_load_costs(comparison, comparison.with_effect(effect)))
            for effect, title in titles.items()
        ),
        _changes_table("Other changes", noted),
    ]


def _changes_table(title: str, changes: list[Change]) -> Table:
    return Table(title, ("Name", "Change"), _rows(changes))


def _rows(changes: list[Change]) -> list[tuple[str, ...]]:
    return [(braced([one.name for one in group]), detail) for (_, detail), group in alike(changes).items()]


def _not_covered_table(comparison: Comparison) -> Table:
    reasons = defaultdict(list)
    for name, reason in comparison.not_covered.items():
        reasons[reason].append(name)
    return Table(
        "Cases not covered", ("Case", "Reason"), [(braced(names), why) for why, names in reasons.items()]
    )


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
    rows = [*_rows(failing), *((name, "a test of your own") for name in own)]
    return Table("Failing on both sides, and so no change", ("Check", "On the new side"), rows)


def _notes(comparison: Comparison) -> Iterator[str]:
    yield from map(missing_hook, lost_hooks(comparison))
    if comparison.unwaived and not (comparison.gaps or comparison.blocking):
        names = dict.fromkeys(one.name.partition("[")[0] for one in comparison.unwaived)
        yield f"The hits were measured. To get a verdict on them alone, give --accept {' '.join(names)}"
    acceptable = [one.name for one in comparison.blocking if not one.is_final]
    if comparison.verdict == "BLOCKED" and acceptable:
        example = shlex.join(["--accept", *acceptable[:_MOST_NAMES_IN_AN_EXAMPLE]])
        yield f"To let a change through, name it in the policy or on the command line, as in {example}"
