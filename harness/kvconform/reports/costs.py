"""The tables of what an upgrade costs."""

from collections import defaultdict
from collections.abc import Callable, Collection
from statistics import fmean

from kvconform.layout import connector_name
from kvconform.records.changes import GPU_TIME, HITS, TTFT
from kvconform.records.compare import Comparison
from kvconform.records.cost import Cost, metric_change_text, percent_text, total_cost
from kvconform.records.load import LoadMetrics
from kvconform.reports.load import OVERLOADED, seconds_text
from kvconform.reports.model import Table
from kvconform.reports.names import join_with_braces

_MAX_LOSSES_SHOWN = 10
_EFFECTS_SHOWN = ("blocks", "in doubt", "unresolved", "accepted", "advisory")

Rows = list[tuple[str, ...]]


def _effect(comparison: Comparison, case: str, kind: str) -> str:
    """Return the effect of a metric's change on the verdict, or "" if it is not worth showing."""
    effects = (
        change.effect
        for change in comparison.changes
        if (change.case, change.kind) == (case, kind) and change.metric_change
    )
    shown = next((effect for effect in effects if effect in _EFFECTS_SHOWN), "")
    # Beside a number, "blocks" would be read as KV blocks.
    return "BLOCKING" if shown == "blocks" else shown


def sequential_table(comparison: Comparison, cases: Collection[str], title: str) -> Table:
    """Return the cost table for those of the cases that have no load. Equal costs share a row."""
    costs = {name: cost for name, cost in comparison.costs.items() if name in cases and not cost.load}
    cases_by_cost = defaultdict(list)
    for name, cost in sorted(costs.items(), key=lambda item: -item[1].percent):
        cases_by_cost[cost, _effect(comparison, name, HITS)].append(name)
    rows = [
        (*_sequential_row(join_with_braces(names), cost), effect)
        for (cost, effect), names in cases_by_cost.items()
    ]
    if len(rows) > 1:
        rows.append((*_sequential_row(f"All {len(costs)} cases", total_cost(costs.values())), ""))
    return Table(title, ("Case", "Hit rate", "Tokens to prefill", "Change", ""), rows)


def _sequential_row(name: str, cost: Cost) -> tuple[str, ...]:
    old, new = cost.old, cost.new
    change = "same"
    if cost.percent:
        change = f"{percent_text(cost.percent)} {'more' if cost.percent > 0 else 'less'}"
    return name, f"{old.rate:.1%} -> {new.rate:.1%}", f"{old.prefill:,} -> {new.prefill:,}", change


def load_tables(comparison: Comparison, cases: list[str]) -> list[Table]:
    """Return a table for each of these cases that has a load. Equal tables are shown once."""
    cases_by_rows = defaultdict(list)
    for name in cases:
        if comparison.costs[name].load:
            cases_by_rows[tuple(_load_rows(comparison, name))].append(name)
    old, new = (side.engine_name.removeprefix("vLLM ") for side in (comparison.old, comparison.new))
    columns = ("", *((old, new) if old != new else ("Old", "New")), "", "")
    return [
        Table(f"Cost {load_label(comparison, names)}", columns, list(rows))
        for rows, names in cases_by_rows.items()
    ]


def load_label(comparison: Comparison, names: list[str]) -> str:
    """Say which loads a table or a chart is about, as in "on your traffic"."""
    user_case_count = sum(comparison.new.case(name).own is not None for name in comparison.costs)
    user_loads = [load for name in names if (load := comparison.new.case(name).own)]
    # A guessed cache size is run as two cases, one for each end of its range.
    is_one_guess = user_case_count == 2 and all(load.guess_end for load in user_loads)
    if len(user_loads) < len(names) or not (user_case_count == 1 or is_one_guess):
        return f"on {join_with_braces(names)}"
    traffic = "on your traffic" if user_loads[0].is_logged else "on generated traffic"
    if not is_one_guess:
        return traffic
    ends = "both ends" if len(user_loads) > 1 else f"the {user_loads[0].guess_end} end"
    return f"{traffic}, at {ends} of the guessed cache size"


def _load_rows(comparison: Comparison, name: str) -> Rows:
    cost = comparison.costs[name]
    case = comparison.new.case(name)
    assert cost.load
    sides = cost.load.old_runs, cost.load.new_runs

    def means(metric: Callable[[LoadMetrics], float], text: Callable[[float], str]) -> list[str]:
        return [text(fmean(map(metric, runs))) for runs in sides]

    def rates(tokens: Callable[[LoadMetrics], int]) -> list[str]:
        return means(lambda run: tokens(run) / run.prompt_tokens, "{:.1%}".format)

    ideal_rate = (case.ideal_hit_tokens or 0) / sides[1][0].prompt_tokens
    rows: Rows = [
        ("Hit rate", *rates(lambda run: run.hit_tokens), f"{ideal_rate:.1%} with an unbounded cache", "")
    ]
    tiers = [tier for side in (case, comparison.old.case(name)) if side.layout for tier in side.layout.tiers]
    if tiers:
        rows += [
            ("From the GPU's cache", *rates(lambda run: run.hit_tokens - run.tier_hit_tokens), "", ""),
            (f"From {connector_name(tiers[0].kind)}", *rates(lambda run: run.tier_hit_tokens), "", ""),
        ]
    prefills = means(lambda run: (run.prefill_tokens or 0) / run.requests, "{:,.0f}".format)
    rows.append(
        (
            "Prefill tokens per request",
            *prefills,
            metric_change_text(cost.prefill),
            _effect(comparison, name, HITS),
        )
    )
    ttfts = [
        OVERLOADED if 2 * sum(run.is_overloaded for run in runs) > len(runs) else ttft
        for runs, ttft in zip(sides, means(lambda run: run.first_token_p90_s, seconds_text), strict=True)
    ]
    ttft_change = metric_change_text(cost.load.ttft), _effect(comparison, name, TTFT)
    if cost.load.was_overloaded:
        rows.append(("TTFT p90, modelled", *ttfts, "", ""))
        rows.append(("Time to finish, modelled", *means(lambda run: run.seconds, seconds_text), *ttft_change))
    else:
        rows.append(("TTFT p90, modelled", *ttfts, *ttft_change))
    gpu_times = means(lambda run: (run.gpu_work_seconds or 0) / run.requests, seconds_text)
    gpu_change = metric_change_text(cost.load.gpu_time), _effect(comparison, name, GPU_TIME)
    rows.append(("GPU time per request, modelled", *gpu_times, *gpu_change))
    rows.append(("Preemptions", *means(lambda run: run.preemptions, "{:,.0f}".format), "", ""))
    return rows


def largest_losses_table(comparison: Comparison, name: str) -> Table:
    """Return a table of the requests that lost the most hit tokens in a load's first seed.

    Under load, any single request's hit depends partly on chance.
    """
    sides = comparison.old.case(name), comparison.new.case(name)
    before, after = (
        dict(zip(case.load.sent.origins, case.hits.observed, strict=False)) if case.hits and case.load else {}
        for case in sides
    )
    assert sides[1].load
    sent = sides[1].load.sent
    losses = [
        (before[origin] - after[origin], origin, time, prompt)
        for origin, time, prompt in zip(sent.origins, sent.seconds, sent.prompts, strict=True)
        if before.get(origin, 0) > after[origin]
    ]
    rows: Rows = [
        (
            f"{index + 1:,} (copy {copy})" if copy else f"{index + 1:,}",
            f"{time:,.1f} s",
            *(f"{tokens:,}" for tokens in (prompt, before[index, copy], after[index, copy], lost)),
        )
        for lost, (index, copy), time, prompt in sorted(losses, key=lambda loss: (-loss[0], loss[1]))[
            :_MAX_LOSSES_SHOWN
        ]
    ]
    columns = ("Request in the log", "Sent at", "Prompt tokens", "Old hit", "New hit", "Lost")
    title = f"The requests that lost most {load_label(comparison, [name])}"
    return Table(title, columns, rows, in_terminal=False)
