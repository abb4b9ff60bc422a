"""The part of a verdict that is about a team's own deployment, under its own load."""

from collections.abc import Iterator

from kvconform.records.changes import FIRST_TOKEN, GPU_TIME
from kvconform.records.compare import Comparison
from kvconform.records.cost import percent_text
from kvconform.records.load import LoadRecord
from kvconform.records.record import CaseRecord, RunRecord
from kvconform.reports import production
from kvconform.reports.load import first_token_text, shift_text
from kvconform.reports.model import Table

_MOST_LOSERS = 10


def own_cases(comparison: Comparison) -> list[str]:
    """Those that both sides measured, the worst first."""
    costs = {
        name: cost.gpu_time.percent
        for name, cost in comparison.costs.items()
        if cost.gpu_time and comparison.new.case(name).own
    }
    return sorted(costs, key=lambda name: (name not in comparison.costly_cases, -costs[name], name))


def side_names(comparison: Comparison) -> tuple[str, str]:
    old, new = comparison.old.engine_name, comparison.new.engine_name
    return (old, new) if old != new else ("the old one", f"the new deployment of {new}")


def own_cost(comparison: Comparison, name: str) -> str:
    """As the headline has it."""
    (old, new), case, moved = (
        side_names(comparison),
        comparison.new.case(name),
        comparison.costs[name].gpu_time,
    )
    assert moved
    assert case.own
    assert case.load
    blocking = {one.kind: one.percent or 0 for one in comparison.blocking if one.case == name}
    if FIRST_TOKEN in blocking and GPU_TIME not in blocking:
        later = f"has its p90 first token {percent_text(blocking[FIRST_TOKEN])} later than {old}"
        cost = f"is overloaded, unlike {old}" if case.load.is_overloaded else later
    else:
        cost = f"needs {shift_text(moved) if moved.is_beyond_noise else 'no more'} GPU time than {old}"
    return f"on {'your' if case.own.is_logged else 'generated'} traffic, {new} {cost}"


def only_blocking_end(comparison: Comparison) -> str | None:
    """Of a guessed cache, where the verdict on the team's traffic is another at its other end."""
    ends = {name: own.guess_end for name in own_cases(comparison) if (own := comparison.new.case(name).own)}
    blocking = {end for name, end in ends.items() if name in comparison.costly_cases}
    return blocking.pop() if len(blocking) == 1 and len(set(ends.values()) - {None}) == 2 else None


def uncovered(*records: RunRecord) -> list[str]:
    cases = (case for record in records for case in record.cases.values())
    return list(
        dict.fromkeys(part for case in cases if case.deployment for part in case.deployment.uncovered)
    )


def uncovered_lines(*records: RunRecord) -> list[str]:
    return [f"Not covered: {part}. The figures are without it." for part in uncovered(*records)]


def summary(comparison: Comparison) -> Iterator[str]:
    old, new = (
        [case for _, case in sorted(side.cases.items(), reverse=True) if case.own]
        for side in (comparison.old, comparison.new)
    )
    was, now = _tested(old), _tested(new or old)
    yield from production.lines(comparison.old, "On the old release")
    yield from (f"Tested: {text}." for text in now)
    yield from (f"The old side: {text}." for text in was if text not in now and _is_other_hardware(old, new))
    if old and new and (changes := _changes(old[0], new[0])):
        yield f"Changed: {changes}."
    yield from dict.fromkeys(f"Traffic: {_traffic(case)}." for case in new or old if case.load)
    if end := only_blocking_end(comparison):
        yield (
            f"The verdict depends on the cache's size: it blocks only at the {end} end of a guess. "
            "Give `init` a --startup-log."
        )
    elif any(
        own and own.guess_end for own in (comparison.new.case(one).own for one in own_cases(comparison))
    ):
        yield "The cache's size is a guess, and the verdict on this traffic is the same at both of its ends."
    yield from uncovered_lines(comparison.old, comparison.new)


def _is_other_hardware(old: list[CaseRecord], new: list[CaseRecord]) -> bool:
    """Block sizes alone move a cache by a few tokens."""
    was, now = ({(case.own, case.load and case.load.settings) for case in side} for side in (old, new))
    return bool(new) and was != now


def _tested(cases: list[CaseRecord]) -> list[str]:
    """The two ends of a guess are told as one."""
    told: dict[tuple[str, str], list[CaseRecord]] = {}
    for case in cases:
        if case.own and case.layout:
            origin = "a guess" if case.own.guess_end else case.own.cache_origin or "kvconform's default"
            told.setdefault((_engines(case), origin), []).append(case)
    return [
        f"{engines}, {' to '.join(dict.fromkeys(map(_cache, group)))} tokens of cache each "
        f"({origin}){_tiers(group[0])}"
        for (engines, origin), group in told.items()
    ]


def _engines(case: CaseRecord) -> str:
    assert case.own
    assert case.layout
    own, ranks, load = case.own, case.layout.ranks, case.load
    replicas = load.settings.replicas if load else 1
    routing = f" ({load.settings.routing or 'round_robin'})" if load and replicas > 1 else ""
    gpus = f"{own.tp} {(case.layout.hardware or 'GPU').upper()}{'s' * (own.tp > 1)}"
    shape = f"{replicas} replica{'s' * (replicas > 1)}{routing} of {f'{ranks} ranks of ' * (ranks > 1)}{gpus}"
    shape += (
        f", and {load.settings.prefill_replicas} for prefill"
        if load and load.settings.prefill_replicas
        else ""
    )
    return f"{own.model}, {shape}" + (f", {own.kv_type} KV" if own.kv_type != "auto" else "")


def _cache(case: CaseRecord) -> str:
    assert case.layout
    return f"{case.layout.capacity_tokens or case.layout.usable_tokens:,}"


def _tiers(case: CaseRecord) -> str:
    return f", and {case.own.tier}" if case.own and case.own.tier else ""


def _changes(old: CaseRecord, new: CaseRecord) -> str:
    was, now = (
        [*served.flags, *(f"{name}={value}" for name, value in served.env.items())] if served else []
        for served in (old.deployment, new.deployment)
    )
    gone, added = [word for word in was if word not in now], [word for word in now if word not in was]
    return ", ".join(
        f"{how} {' '.join(words)}" for how, words in (("without", gone), ("with", added)) if words
    )


def _traffic(case: CaseRecord) -> str:
    assert case.own
    assert case.load
    assert case.dataset
    load, count, dropped = case.load.settings, case.dataset.requests, case.dataset.dropped
    if not case.own.is_logged:
        which = f"{count:,} generated requests"
    elif case.own.stretch:
        which = "requests {:,} to {:,} of your log".format(*case.own.stretch)
    else:
        which = f"all {count + dropped:,} requests of your log"
    pace = "at their own times" if load.speedup == 1 else f"at {load.speedup:g} times their own pace"
    parts = [f"{which}, {f'from {load.users:,} users' if load.users else pace}"]
    parts += [f"{dropped:,} are over the length, and left out"] if dropped else []
    parts += [f"The first {load.warmup:,} are a warm-up"] if load.warmup else []
    return ". ".join(parts)


def _loads(comparison: Comparison, name: str) -> tuple[LoadRecord, LoadRecord]:
    was, now = comparison.old.case(name).load, comparison.new.case(name).load
    assert was
    assert now
    return was, now


def _label(comparison: Comparison, name: str) -> str:
    own, count = comparison.new.case(name).own, len(own_cases(comparison))
    end = own.guess_end if own and count == 2 else None
    return f", at the {end} end of the guess" if end else f": {name}" * (count > 1)


def own_table(comparison: Comparison, name: str) -> Table:
    cost, loads, case = comparison.costs[name], _loads(comparison, name), comparison.new.case(name)
    assert cost.gpu_time
    possible = (case.ideal_hit_tokens or 0) / loads[1].runs[0].prompt_tokens
    prefills = (load.mean(lambda run: (run.prompt_tokens - run.hit_tokens) / run.requests) for load in loads)
    times = (load.mean(lambda run: run.gpu_seconds / run.requests) for load in loads)
    rows: list[tuple[str, ...]] = [
        ("Hit rate", f"{cost.old.rate:.1%}", f"{cost.new.rate:.1%}", f"of {possible:.1%} possible"),
        ("Prefill a request", *(f"{tokens:,.0f}" for tokens in prefills), "tokens"),
        (
            "GPU time a request",
            *(f"{time:.3g} s" for time in times),
            f"modelled: {shift_text(cost.gpu_time)}",
        ),
        ("First token, p90", *map(first_token_text, loads), "modelled"),
        ("Preemptions", *(f"{load.mean(lambda run: run.preemptions):,.0f}" for load in loads), ""),
    ]
    old, new = (side.engine_name.removeprefix("vLLM ") for side in (comparison.old, comparison.new))
    return Table(
        f"Cost{_label(comparison, name)}", ("", *((old, new) if old != new else ("Old", "New")), ""), rows
    )


def losers_table(comparison: Comparison, name: str) -> Table:
    """Of the first seed. Under load, chance has a part in any single request's hit."""
    (was, now), sides = _loads(comparison, name), (comparison.old.case(name), comparison.new.case(name))
    before, after = (
        dict(zip(load.sent.places, case.hits.observed, strict=False)) if case.hits else {}
        for load, case in zip((was, now), sides, strict=True)
    )
    sent = zip(now.sent.places, now.sent.seconds, now.sent.prompts, strict=True)
    losses = [
        (before[place] - after[place], place, time, prompt) for place, time, prompt in sent if place in before
    ]
    rows: list[tuple[str, ...]] = [
        (
            f"{place + 1:,}",
            f"{time:,.1f} s",
            f"{prompt:,}",
            f"{before[place]:,}",
            f"{after[place]:,}",
            f"{lost:,}",
        )
        for lost, place, time, prompt in sorted(losses, key=lambda loss: (-loss[0], loss[1]))[:_MOST_LOSERS]
        if lost > 0
    ]
    columns = ("Request of the log", "Sent at", "Prompt tokens", "Old hit", "New hit", "Lost")
    return Table(f"The requests that lost most{_label(comparison, name)}", columns, rows, in_terminal=False)
