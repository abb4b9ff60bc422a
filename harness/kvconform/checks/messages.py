"""Saying what differs. These decide nothing: each check does that itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from kvconform.cases.case import Case
from kvconform.releases import VLLM_RULES, vllm_rules
from kvconform.servers.metrics import COUNTERS
from kvconform.traces.trace import Trace

_PROBLEMS_SHOWN = 5


def problems_in(case: Case, problems: Iterable[str | None]) -> str:
    found = list(filter(None, problems))
    more = [f"and {len(found) - _PROBLEMS_SHOWN} more"] if len(found) > _PROBLEMS_SHOWN else []
    return f"{case.id}, " + "\n".join(found[:_PROBLEMS_SHOWN] + more)


def unequal_requests(case: Case, what: str, found: Iterable[object], expected: Iterable[object]) -> str:
    pairs = enumerate(zip(found, expected, strict=True))
    return problems_in(
        case,
        (
            f"request {index}: {what}: {one}, expected {other}"
            for index, (one, other) in pairs
            if one != other
        ),
    )


def unequal_hits(
    case: Case, trace: Trace, reused: str, observed: Sequence[int], expected: Sequence[int]
) -> str:
    """The first request that differs, and how many do."""
    differing = [index for index, hit in enumerate(observed) if hit != expected[index]]
    first = differing[0]
    return (
        f"{case.id}, request {first} ({trace.input_lengths[first]} prompt tokens): "
        f"{reused} {observed[first]}, expected {expected[first]}\n"
        f"{len(differing)} of {len(observed)} requests differ."
    )


def unequal_counters(case: Case, grown: Mapping[str, int | None], expected: Mapping[str, int]) -> str:
    def told(key: str) -> str:
        name = COUNTERS[key][0]
        return (
            f"there is no metric {name}"
            if grown[key] is None
            else f"{name} grew by {grown[key]}, expected {expected[key]}"
        )

    return problems_in(case, (told(key) for key in expected if grown[key] != expected[key]))


def other_rules_that_fit(observed: list[int], version: str, hits_under: Callable[[str], list[int]]) -> str:
    others = {rules.freeing_rule: rules.since for rules in VLLM_RULES}
    del others[vllm_rules(version).freeing_rule]
    fitting = next((rule for rule, since in others.items() if hits_under(since) == observed), None)
    return f'All {len(observed)} fit the rule "{fitting}".' if fitting else "No other known rule set fits."


def wrong_kv(case: Case, checks: Sequence[tuple[int, int] | None]) -> str:
    def told(index: int, check: tuple[int, int] | None) -> str | None:
        if check is None:
            return f"request {index}: its KV was never checked"
        reused, wrong = check
        return (
            f"request {index} reused {reused} tokens, and read missing or foreign KV for {wrong}"
            if wrong
            else None
        )

    return problems_in(case, (told(index, check) for index, check in enumerate(checks)))
