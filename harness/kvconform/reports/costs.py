"""The tables of what an upgrade costs."""

from collections import defaultdict
from collections.abc import Callable, Collection
from statistics import fmean

from kvconform.layout import tier_name
from kvconform.records.changes import FIRST_TOKEN, GPU_TIME, HITS
from kvconform.records.compare import Comparison
from kvconform.records.cost import Cost, percent_text, shift_text, total_cost
from kvconform.records.load import LoadMetrics
from kvconform.reports.load import OVERLOADED, seconds_text
from kvconform.reports.model import Table
from kvconform.reports.names import braced

_MOST_LOSERS = 10
_EFFECTS_SHOWN = ("blocks", "in doubt", "unresolved", "accepted", "advisory")

Rows = list[tuple[str, ...]]


def _effect(comparison: Comparison, case: str, kind: str) -> str:
    effects = (one.effect for one in comparison.changes if (one.case, one.kind) == (case, kind) and one.shift)
    return next((effect for effect in effects if effect in _EFFECTS_SHOWN), "")


def sequential_table(comparison: Comparison, cases: Collection[str], title: str) -> Table:
    """Return a row for each of these cases that has no load. Cases with equal numbers share a row."""
    costs = {name: cost for name, cost in comparison.costs.items() if name in cases and not cost.load}
    equal = defaultdict(list)
    for name, cost in sorted(costs.items(), key=lambda item: -item[1].percent):
        equal[cost, _effect(comparison, name, HITS)].append(name)
    rows = [(*_sequential_row(braced(names), cost), effect) for (cost, effect), names in equal.items()]
    if len(rows) > 1:
        rows.append((*_sequential_row(f"All {len(costs)} cases", total_cost(costs.values())), ""))
    return Table(title, ("Case", "Hit rate", "Tokens to prefill", "Change", ""), rows)


def _sequential_row(name: str, cost: Cost) -> tuple[str, ...]:
    old, new = cost.old, cost.new
    change = (
        f"{percent_text(cost.percent)} {'more' if cost.percent > 0 else 'less'}" if cost.percent else "same"
    )
    return name, f"{old.rate:.1%} -> {new.rate:.1%}", f"{old.prefill:,} -> {new.prefill:,}", change


def load_tables(comparison: Comparison, cases: list[str]) -> list[Table]:
    """Return a table for each of these cases that has a load. Equal tables are shown once."""
    equal = defaultdict(list)
    for name in cases:
        if comparison.costs[name].load:
            equal[tuple(_load_rows(comparison, name))].append(name)
    old, new = (side.engine_name.removeprefix("vLLM ") for side in (comparison.old, comparison.new))
    columns = ("", *((old, new) if old != new else ("Old", "New")), "", "")
    return [
        Table(f"Cost {load_label(comparison, names)}", columns, list(rows)) for rows, names in equal.items()
    ]


def load_label(comparison: Comparison, names: list[str]) -> str:
    """Say which loads a table or a chart is about, as in "on your traffic"."""
    own_loads = [name for name in comparison.costs if comparison.new.case(name).own]
    own = [one for name in names if (one := comparison.new.case(name).own)]
    is_one_guess = len(own_loads) == 2 and all(one.guess_end for one in own)
    if len(own) < len(names) or not (len(own_loads) == 1 or is_one_guess):
        return f"on {braced(names)}"
    traffic = "on your traffic" if own[0].is_logged else "on generated traffic"
    if not is_one_guess:
        return traffic
    return (
        f"{traffic}, at {'both ends' if own[1:] else f'the {own[0].guess_end} end'} of the guessed cache size"
    )


def _load_rows(comparison: Comparison, name: str) -> Rows:
    cost, case = comparison.costs[name], comparison.new.case(name)
    assert cost.load
    sides = cost.load.old_runs, cost.load.new_runs

    def means(metric: Callable[[LoadMetrics], float], text: Callable[[float], str]) -> list[str]:
        return [text(fmean(map(metric, runs))) for runs in sides]

    def rates(tokens: Callable[[LoadMetrics], int]) -> list[str]:
        return means(lambda run: tokens(run) / run.prompt_tokens, "{:.1%}".format)

    possible = (case.ideal_hit_tokens or 0) / sides[1][0].prompt_tokens
    rows: Rows = [("Hit rate", *rates(lambda run: run.hit_tokens), f"{possible:.1%} is possible", "")]
    tiers = [tier for side in (case, comparison.old.case(name)) if side.layout for tier in side.layout.tiers]
    if tiers:
        rows += [
            ("From the GPU's cache", *rates(lambda run: run.hit_tokens - run.tier_hit_tokens), "", ""),
            (f"From {tier_name(tiers[0].kind)}", *rates(lambda run: run.tier_hit_tokens), "", ""),
        ]
    prefills = means(lambda run: (run.prefill_tokens or 0) / run.requests, "{:,.0f}".format)
    rows.append(
        ("Prefill tokens per request", *prefills, shift_text(cost.prefill), _effect(comparison, name, HITS))
    )
    waits = [
        OVERLOADED if 2 * sum(run.is_overloaded for run in runs) > len(runs) else wait
        for runs, wait in zip(sides, means(lambda run: run.first_token_p90_s, seconds_text), strict=True)
    ]
    judged = shift_text(cost.load.first_token), _effect(comparison, name, FIRST_TOKEN)
    if cost.load.was_overloaded:
        rows.append(("TTFT p90, modelled", *waits, "", ""))
        rows.append(("Time to finish, modelled", *means(lambda run: run.seconds, seconds_text), *judged))
    else:
        rows.append(("TTFT p90, modelled", *waits, *judged))
    work = means(lambda run: (run.gpu_work_seconds or 0) / run.requests, seconds_text)
    judged = shift_text(cost.load.gpu_time), _effect(comparison, name, GPU_TIME)
    rows.append(("GPU time per request, modelled", *work, *judged))
    rows.append(("Preemptions", *means(lambda run: run.preemptions, "{:,.0f}".format), "", ""))
    return rows


def losers_table(comparison: Comparison, name: str) -> Table:
    """Return the requests that lost most in the first seed. Under load, chance has a part in any one hit."""
    sides = comparison.old.case(name), comparison.new.case(name)
    before, after = (
        dict(zip(case.load.sent.places, case.hits.observed, strict=False)) if case.hits and case.load else {}
        for case in sides
    )
    assert sides[1].load
    sent = sides[1].load.sent
    losses = [
        (before[place] - after[place], place, time, prompt)
        for place, time, prompt in zip(sent.places, sent.seconds, sent.prompts, strict=True)
        if before.get(place, 0) > after[place]
    ]
    rows: Rows = [
        (
            f"{place + 1:,}",
            f"{time:,.1f} s",
            *(f"{tokens:,}" for tokens in (prompt, before[place], after[place], lost)),
        )
        for lost, place, time, prompt in sorted(losses, key=lambda loss: (-loss[0], loss[1]))[:_MOST_LOSERS]
    ]
    columns = ("Request of the log", "Sent at", "Prompt tokens", "Old hit", "New hit", "Lost")
    title = f"The requests that lost most {load_label(comparison, [name])}"
    return Table(title, columns, rows, in_terminal=False)
