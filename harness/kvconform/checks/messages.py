"""Helpers that build the checks' failure messages. The checks themselves decide whether they fail.

A message starts with the case id and a comma, which reports strip. Verdicts show only its first line.
"""

from collections.abc import Callable, Iterable, Sequence

from kvconform.cases.case import Case
from kvconform.measuring.violations import format_problems
from kvconform.releases import VLLM_RULES, vllm_rules
from kvconform.traces.trace import Trace

REPORT_TO_KVCONFORM = "This is probably a bug in kvconform. Report it with the case file."


def describe_problems(case: Case, problems: Iterable[str | None], next_step: str = "") -> str:
    """Return a failure message with the first few problems, one on each line, and then what to do.

    A bug in the engine needs no `next_step`, because the run's report gives that advice once.
    """
    return f"{case.id}, {format_problems(list(filter(None, problems)))}\n{next_step}".rstrip()


def describe_unequal_hits(
    case: Case,
    trace: Trace,
    observed_phrase: str,
    observed: Sequence[int],
    expected: Sequence[int],
    expected_phrase: str = "the estimate is",
) -> str:
    """Describe the first request whose hit is not the expected one, and say how many requests differ.

    Each phrase is followed by a number of tokens, as in "vLLM reused 0 tokens, but the estimate is 64".
    """
    differing = [index for index, hit in enumerate(observed) if hit != expected[index]]
    first = differing[0]
    return (
        f"{case.id}, request {first} ({trace.input_lengths[first]} prompt tokens): "
        f"{observed_phrase} {observed[first]} tokens, but {expected_phrase} {expected[first]}\n"
        f"{len(differing)} of {len(observed)} requests differ."
    )


def describe_alternative_rules(
    observed: list[int], version: str, hits_under: Callable[[str], list[int]]
) -> str:
    """Say whether another vLLM release's rule for freeing blocks explains all the observed hits.

    `hits_under` returns the estimated hits under the rules of the release that it is given.
    """
    other_rules = {rules.freeing_rule: rules.since for rules in VLLM_RULES}
    del other_rules[vllm_rules(version).freeing_rule]
    for rule, since in other_rules.items():
        if hits_under(since) == observed:
            return (
                f'All {len(observed)} hits fit the rule "{rule}", which other vLLM releases follow. '
                "If this build is meant to follow it, name such a release with --assume-rules."
            )
    return "No other known rule set fits these hits."
