"""These checks send a case to a server, one request at a time.

For a miss, older releases leave `prompt_tokens_details` null, and so does a server that never reports hits.
Null counts as a miss only if another reply has details, or if the counters saw no hit either.
"""

from collections.abc import Callable

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.request_bodies import pinned_ranks
from kvconform.checks.marks import applies_to
from kvconform.checks.messages import (
    other_rules_that_fit,
    problems_in,
    unequal_hits,
)
from kvconform.engines.target import Target
from kvconform.estimates.estimate import Estimate, estimate_ranks
from kvconform.measuring import invariants
from kvconform.measuring.observation import Observation
from kvconform.measuring.served import ServedEvidence
from kvconform.measuring.violations import violation
from kvconform.models.tokenizer import Tokens
from kvconform.records.rendering import Rendering


@applies_to(lambda case: not case.is_fixed)
def test_server_tokenizes_as_we_do(
    kv_case: Case, kv_folder: CaseFolder, kv_encoded: list[Tokens], kv_target: Target
) -> None:
    """`/tokenize` gives the same ids as kvconform's tokenizer, for every text prompt."""
    first_with: dict[tuple[str, bool], int] = {}
    for index, row in enumerate(kv_folder.rows):
        if isinstance(row.body["prompt"], str):
            first_with.setdefault((row.body["prompt"], row.adds_special_tokens), index)
    for index, theirs in zip(first_with.values(), kv_target.tokenize(list(first_with)), strict=True):
        ours = kv_encoded[index].tolist()
        assert theirs == ours, (
            f"{kv_case.id}, request {index}: the server's {len(theirs)} tokens are not our {len(ours)}"
        )


@applies_to(lambda case: case.api != "completions")
def test_server_renders_as_we_do(kv_case: Case, kv_rendering: Rendering) -> None:
    """From each request's messages and tools, the server makes the same tokens as kvconform."""
    problems = [f"the server's tokens part from ours in {departure}" for departure in kv_rendering.departures]
    assert not problems, problems_in(kv_case, problems)


def test_token_counts_equal_the_case(kv_case: Case, kv_pass: Observation) -> None:
    """Each request has the case's prompt and completion lengths."""
    assert not (found := violation(kv_case, kv_pass, *invariants.LENGTHS)), found


@applies_to(lambda case: not (case.deployment.tier or case.is_balanced))
def test_hits_equal_the_estimate(
    kv_case: Case,
    kv_evidence: ServedEvidence,
    kv_observed: Observation,
    kv_expected: Estimate,
    kv_shrink: Callable[[], str],
) -> None:
    """Each request's `cached_tokens` equals the estimate, with no tolerance."""
    observed, expected = kv_observed.per_request, kv_expected.per_request
    trace, target = kv_evidence.prepared.trace, kv_evidence.target

    def hits_under(rules: str) -> list[int]:
        layout, ranks = target.layout, pinned_ranks(kv_case, trace)
        # Other layouts differ in more than this one rule.
        return estimate_ranks(trace, ranks, layout, rules).per_request if layout.is_plain else []

    assert observed == expected, (
        f"{unequal_hits(kv_case, trace, f'{target.name} reused', observed, expected)} "
        f"{other_rules_that_fit(observed, kv_evidence.rules, hits_under)}\n{kv_shrink()}"
    )


@applies_to(lambda case: case.expect.min_hit_rate is not None)
def test_hit_rate_is_at_least_the_minimum(kv_case: Case, kv_observed: Observation) -> None:
    """The share of the prompt tokens that the engine reused is at least `expect.min_hit_rate`."""
    minimum = invariants.hit_rate_is_at_least(kv_case.expect.min_hit_rate or 0)
    assert not (found := violation(kv_case, kv_observed, minimum)), found


@applies_to(lambda case: not case.deployment.tier and (case.is_fixed or not case.deployment.prefix_caching))
def test_nothing_hits(kv_case: Case, kv_observed: Observation) -> None:
    """A fixed case, and any case with caching off, reuses no token at all."""
    assert not (found := violation(kv_case, kv_observed, invariants.no_hit_exceeds_what_was_computed)), found


def test_log_agrees_with_usage(kv_case: Case, kv_observed: Observation) -> None:
    """Each request's first start in the scheduler's log has the prompt length and the hit of its usage."""
    assert not (found := violation(kv_case, kv_observed, invariants.usage_is_true)), found


@applies_to(lambda case: not case.deployment.tier)
def test_counters_agree_with_usage(kv_case: Case, kv_observed: Observation) -> None:
    """The prefix-cache counters grow by the sums of the prompt lengths and of the hits."""
    assert not (found := violation(kv_case, kv_observed, *invariants.COUNTERS)), found
