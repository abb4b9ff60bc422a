"""Saying what differs. These decide nothing: each check does that itself."""

from collections.abc import Callable, Iterable, Sequence

from kvconform.cases.case import Case
from kvconform.measuring.violations import shortened
from kvconform.releases import VLLM_RULES, vllm_rules
from kvconform.traces.trace import Trace


def problems_in(case: Case, problems: Iterable[str | None]) -> str:
    return f"{case.id}, {shortened(list(filter(None, problems)))}"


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


def other_rules_that_fit(observed: list[int], version: str, hits_under: Callable[[str], list[int]]) -> str:
    others = {rules.freeing_rule: rules.since for rules in VLLM_RULES}
    del others[vllm_rules(version).freeing_rule]
    fitting = next((rule for rule, since in others.items() if hits_under(since) == observed), None)
    return f'All {len(observed)} fit the rule "{fitting}".' if fitting else "No other known rule set fits."
