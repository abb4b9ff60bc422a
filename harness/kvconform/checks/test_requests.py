"""These checks send a case to a server, one request at a time.

Older vLLM releases return a null `prompt_tokens_details` for a miss, but so does a server that never reports
hits. So a null counts as a miss only if another reply has the details, or if the counters show no hit either.
"""

from collections.abc import Callable

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.request_bodies import pinned_ranks
from kvconform.checks.marks import applies_to
from kvconform.checks.messages import (
    describe_alternative_rules,
    describe_problems,
    describe_unequal_hits,
)
from kvconform.engines.replies import token_digest
from kvconform.engines.target import Target
from kvconform.errors import CheckFailure, ReleaseFailure
from kvconform.estimates.estimate import Estimate, estimate_ranks
from kvconform.measuring import invariants
from kvconform.measuring.observation import Observation
from kvconform.measuring.served import ServedEvidence
from kvconform.measuring.violations import describe_violation
from kvconform.models.tokenizer import Tokens
from kvconform.records.rendering import Rendering


@applies_to(lambda case: not case.is_fixed)
def test_server_tokenizes_as_we_do(
    kv_case: Case,
    kv_folder: CaseFolder,
    kv_encoded: list[Tokens],
    kv_target: Target,
    kv_evidence: ServedEvidence,
) -> None:
    """The server gives every text prompt the same token ids as kvconform's tokenizer.

    A prompt goes to `/tokenize` unless the server has already reported those ids in a reply.
    """
    reported = dict(enumerate(kv_evidence.observations[0].prompt_digests)) if kv_evidence.observations else {}
    first_index: dict[tuple[str, bool], int] = {}
    for index, row in enumerate(kv_folder.rows):
        if not isinstance(row.body["prompt"], str):
            continue
        if (digest := reported.get(index)) is not None:
            assert digest == token_digest(kv_encoded[index].tolist()), _describe_other_tokens(
                kv_case, index, kv_evidence.observations[0].requests[index].reported_prompt_tokens, kv_encoded
            )
        else:
            first_index.setdefault((row.body["prompt"], row.adds_special_tokens), index)
    for index, server_tokens in zip(first_index.values(), kv_target.tokenize(list(first_index)), strict=True):
        assert server_tokens == kv_encoded[index].tolist(), _describe_other_tokens(
            kv_case, index, len(server_tokens), kv_encoded
        )


def _describe_other_tokens(case: Case, index: int, server_length: int | None, encoded: list[Tokens]) -> str:
    return (
        f"{case.id}, request {index}: the server tokenizes the prompt differently from kvconform "
        f"({server_length} tokens on the server, {len(encoded[index])} in kvconform)\n"
        "Check that the server uses the tokenizer of the case's model profile."
    )


@applies_to(lambda case: case.api != "completions")
def test_server_renders_as_we_do(kv_case: Case, kv_rendering: Rendering) -> None:
    """The server renders each request's messages and tools to the same tokens as kvconform does."""
    problems = [
        f"the server's tokens diverge from kvconform's in {departure}"
        for departure in kv_rendering.departures
    ]
    assert not problems, describe_problems(
        kv_case,
        problems,
        "Check that the server uses the same chat template as the case. If it does, this release renders "
        "these requests differently, which can change their hits.",
    )


def test_token_counts_equal_the_case(kv_case: Case, kv_pass_or_crash: Observation | ReleaseFailure) -> None:
    """vLLM does not crash, and each request's prompt and completion token counts equal those in the case."""
    if isinstance(kv_pass_or_crash, ReleaseFailure):
        raise CheckFailure(f"{kv_case.id}, {str(kv_pass_or_crash).splitlines()[0]}")
    failure = describe_violation(kv_case, kv_pass_or_crash, *invariants.LENGTHS)
    assert not failure, failure


@applies_to(lambda case: not (case.deployment.connector or case.uses_dp_balancer))
def test_hits_equal_the_estimate(
    kv_case: Case,
    kv_evidence: ServedEvidence,
    kv_observed: Observation,
    kv_expected: Estimate,
    kv_shrink: Callable[[], str],
) -> None:
    """Each request's `cached_tokens` equals the estimate, with no tolerance."""
    observed, expected = kv_observed.per_request, kv_expected.per_request
    trace = kv_evidence.prepared.trace
    target = kv_evidence.target

    def hits_under(rules: str) -> list[int]:
        layout = target.layout
        ranks = pinned_ranks(kv_case, trace)
        # For layouts other than plain full attention, releases differ in more than the freeing rule.
        return estimate_ranks(trace, ranks, layout, rules).per_request if layout.is_plain_attention else []

    assert observed == expected, (
        f"{describe_unequal_hits(kv_case, trace, f'{target.name} reused', observed, expected)} "
        f"{describe_alternative_rules(observed, kv_evidence.rules, hits_under)}\n{kv_shrink()}"
    )


@applies_to(lambda case: case.expect.min_hit_rate is not None)
def test_hit_rate_is_at_least_the_minimum(kv_case: Case, kv_observed: Observation) -> None:
    """The share of prompt tokens that the engine reused is at least `expect.min_hit_rate`."""
    minimum = invariants.hit_rate_is_at_least(kv_case.expect.min_hit_rate or 0)
    failure = describe_violation(kv_case, kv_observed, minimum)
    assert not failure, failure


@applies_to(
    lambda case: not case.deployment.connector and (case.is_fixed or not case.deployment.prefix_caching)
)
def test_nothing_hits(kv_case: Case, kv_observed: Observation) -> None:
    """No token is reused in a fixed case, whose prompts share nothing, or in a case with caching off."""
    failure = describe_violation(kv_case, kv_observed, invariants.no_hit_exceeds_what_was_computed)
    assert not failure, failure


def test_log_agrees_with_usage(kv_case: Case, kv_observed: Observation) -> None:
    """Each request's `usage` has the prompt length and the hit that the scheduler first logged for it."""
    failure = describe_violation(kv_case, kv_observed, invariants.usage_is_true)
    assert not failure, failure


@applies_to(lambda case: not case.deployment.connector)
def test_counters_agree_with_usage(kv_case: Case, kv_observed: Observation) -> None:
    """The prefix cache query and hit counters grow by the total prompt tokens and the total hits."""
    failure = describe_violation(kv_case, kv_observed, *invariants.COUNTERS)
    assert not failure, failure
