"""The report of an upgrade: the verdict, what it costs, why, what was tested, and then every change."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvconform.records.causes import Diagnosis
from kvconform.records.changes import Change, Effect, checks_by_name, metric_name
from kvconform.records.compare import Comparison
from kvconform.records.cost import percent_text
from kvconform.records.metric_changes import MIN_SEEDS_TO_PASS
from kvconform.records.verdict import describe_missing_hook
from kvconform.reports import production
from kvconform.reports.causes import findings
from kvconform.reports.charts import cost_charts, latency_charts, load_charts
from kvconform.reports.costs import largest_losses_table, load_tables, sequential_table
from kvconform.reports.headline import checks_on_both_sides, headline, lost_hooks
from kvconform.reports.misses import gate_far_below_line, growth_lines
from kvconform.reports.model import Report, Table
from kvconform.reports.names import group_similar_changes, join_with_braces
from kvconform.reports.run import gaps_table, scope_notes
from kvconform.reports.scope import scope_lines
from kvconform.support.wording import join_first

_MAX_FIXES_SHOWN = 5
_MAX_NAMES_IN_AN_EXAMPLE = 2


def comparison_report(
    comparison: Comparison, diagnoses: Sequence[Diagnosis], command: Sequence[str] = ()
) -> Report:
    """Build the report of a comparison.

    `command` is the gate's command line, to which a fix's flags are added so that the user can confirm the
    fix.
    """
    old, new = comparison.old, comparison.new
    costly = comparison.costly_cases
    by_cost = sorted(comparison.costs, key=lambda name: (name not in costly, -comparison.costs[name].percent))
    user_cases = [name for name in by_cost if new.case(name).own]
    # If the user's traffic was run, another case is shown at the top only if its cost prevents an OK.
    preventing_ok = {
        change.case
        for change in comparison.changes
        if change.effect in ("blocks", "in doubt", "unresolved") and change.metric_change
    }
    shown = [
        *user_cases,
        *(name for name in by_cost if name not in user_cases and (name in preventing_ok or not user_cases)),
    ]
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
            [change for change in comparison.with_effect("noted") if change.kind == "behaviour"],
        ),
        _not_covered_table(comparison),
    ]
    return Report(
        headline(comparison),
        comparison.verdict == "OK",
        [*tables, largest_losses_table(comparison, user_cases[0])]
        if user_cases
        else [*tables, *other_tables],
        [*comparison.notes, *_notes(comparison), *scope_notes(new)],
        {
            "The other cases, old against new": cost_charts(comparison, others),
            "Latency distributions": latency_charts({"old": old.cases, "new": new.cases}),
        },
        summary=[*production.summary_lines(old, "On the old release"), *_fixed_lines(comparison)],
        lead=[
            *load_tables(comparison, shown),
            sequential_table(
                comparison, shown, "Cost on the other cases that block" if user_cases else "Cost"
            ),
            gaps_table(comparison.gaps),
            _unsupported_checks_table(comparison),
            _changes_table("What blocks", _without_load_costs(comparison, comparison.blocking)),
            _changes_table(
                "In doubt: these would block, but may be due to what could not be measured",
                _without_load_costs(comparison, comparison.with_effect("in doubt")),
            ),
        ],
        findings=[
            *growth_lines(comparison),
            *findings(comparison, diagnoses, command),
            *_uncertainty_lines(comparison),
            *gate_far_below_line(comparison),
        ],
        scope=list(scope_lines(comparison)),
        lead_charts={"Over time": load_charts(comparison, user_cases)}
        if user_cases
        else {"Old against new": cost_charts(comparison, shown)},
        folded=other_tables if user_cases else (),
    )


def _fixed_lines(comparison: Comparison) -> list[str]:
    """Describe each check that failed only on the old side, and each behaviour that is now correct."""
    old_checks = checks_by_name(comparison.old)
    fixes = [
        change
        for change in comparison.with_effect("fixed")
        if change.kind in ("check", "behaviour", "rendering")
    ]
    lines = []
    for group in group_similar_changes(fixes).values():
        names = join_with_braces([change.name for change in group])
        if check := old_checks.get(group[0].name):
            line = f"{comparison.old.engine_name} fails {names}"
            if comparison.old.case(check.case).is_hostile:
                line += " under fault injection"
            if symptom := check.first_line.removeprefix(f"{check.case}, ").rstrip("."):
                line += f" ({symptom})"
            lines.append(line)
        elif group[0].kind == "behaviour":
            lines.append(f"the behaviour {names} ({group[0].detail})")
        else:
            lines.append(f"{names}, {group[0].detail}")
    if len(lines) > _MAX_FIXES_SHOWN:
        lines[_MAX_FIXES_SHOWN:] = [f"{len(lines) - _MAX_FIXES_SHOWN} more, which are listed below"]
    return [f"Fixed by this upgrade: {line}." for line in lines]


def _uncertainty_lines(comparison: Comparison) -> Iterator[str]:
    """Say where noise or a lack of prefix reuse limits the verdict, and what the user can do."""
    if comparison.verdict == "BLOCKED":
        return
    for change in comparison.changes:
        if not (
            change.metric_change and change.limit is not None and change.case in comparison.deciding_cases
        ):
            continue
        if change.metric_change.against(change.limit) == "bounded":
            metric = metric_name(change.kind, comparison.costs[change.case])
            seeds = len(change.metric_change.by_seed)
            _, bound = change.metric_change.interval()
            yield (
                f"On {change.case}, {seeds} seeds did not prove the change in {metric} to be within the "
                f"limit of {change.limit:g}%. It passes because its mean is within the limit, and it is at "
                f"most {percent_text(bound)}."
            )
    if comparison.with_effect("unresolved"):
        yield (
            "To resolve this, run more seeds: give `gate` a larger --seed-budget and no --repeats, or record "
            f"both sides with --repeats {4 * MIN_SEEDS_TO_PASS}. A longer load is less noisy too."
        )
    if comparison.lacks_reuse and not comparison.gaps:
        yield (
            "Select a case whose prompts share prefixes, in a cache that can hold them. "
            "`kvconform analyze -i LOG` shows how much a log reuses."
        )


def _without_load_costs(comparison: Comparison, changes: list[Change]) -> list[Change]:
    """Leave out the changes that a load's own table shows in full."""
    return [change for change in changes if not (change.metric_change and comparison.costs[change.case].load)]


def _tables_of_lesser_changes(comparison: Comparison) -> list[Table]:
    """Return the tables of the changes that do not affect the verdict."""
    titles: dict[Effect, str] = {
        "advisory": "Advisory",
        "fixed": "Fixed or better",
        "tolerated": "Within the policy's limits",
    }
    noted = [change for change in comparison.with_effect("noted") if change.kind != "behaviour"]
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
    return [
        (join_with_braces([change.name for change in group]), detail)
        for (_, detail), group in group_similar_changes(changes).items()
    ]


def _not_covered_table(comparison: Comparison) -> Table:
    reasons = defaultdict(list)
    for name, reason in comparison.not_covered.items():
        reasons[reason].append(name)
    return Table(
        "Cases not covered",
        ("Case", "Reason"),
        [(join_with_braces(names), why) for why, names in reasons.items()],
    )


def _unsupported_checks_table(comparison: Comparison) -> Table:
    """Return the checks that kvconform could not run, grouped by cause, since one can affect many."""
    by_cause = defaultdict(list)
    for change in comparison.unsupported_checks:
        by_cause[change.detail + (f" Waived: {change.accepted}" if change.accepted else "")].append(
            change.name
        )
    rows: list[tuple[str, ...]] = [(join_first(names, 1), cause) for cause, names in by_cause.items()]
    return Table("Could not be checked", ("Check", "Cause"), rows)


def _failing_table(comparison: Comparison) -> Table:
    failing = [
        Change("check", check.name, check.first_line, True, check.case)
        for check in checks_on_both_sides(comparison, "failed", "xfailed")
    ]
    user_tests = sorted(set(comparison.old.other_failures) & set(comparison.new.other_failures))
    rows = [*_rows(failing), *((name, "one of your tests") for name in user_tests)]
    return Table("Failing on both sides, so not caused by the upgrade", ("Check", "On the new side"), rows)


def _notes(comparison: Comparison) -> Iterator[str]:
    yield from map(describe_missing_hook, lost_hooks(comparison))
    if comparison.unwaived_checks and not (comparison.gaps or comparison.blocking):
        names = dict.fromkeys(change.name.partition("[")[0] for change in comparison.unwaived_checks)
        yield f"The hits were measured. To get a verdict on them alone, give --accept {' '.join(names)}"
    acceptable = [change.name for change in comparison.blocking if not change.is_final]
    if comparison.verdict == "BLOCKED" and acceptable:
        example = shlex.join(["--accept", *acceptable[:_MAX_NAMES_IN_AN_EXAMPLE]])
        yield f"To let a change through, name it in the policy or on the command line, as in {example}"
