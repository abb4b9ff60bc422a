"""A case sent to a real engine, one request at a time."""

from collections.abc import Callable

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.live import pinned_ranks
from kvconform.checks.marks import applies_to
from kvconform.checks.messages import (
    other_rules_that_fit,
    problems_in,
    unequal_counters,
    unequal_hits,
    unequal_requests,
)
from kvconform.estimates.estimate import Estimate, estimate_ranks
from kvconform.measuring.evidence import Evidence
from kvconform.measuring.needs import require_log, require_quiet
from kvconform.measuring.observation import Observation
from kvconform.models.tokenizer import Tokens
from kvconform.records.rendering import Rendering
from kvconform.targets.target import Target
from kvconform.traces.trace import Trace


@applies_to(lambda case: not case.is_fixed)
def test_server_tokenizes_as_we_do(
    kv_case: Case, kv_folder: CaseFolder, kv_encoded: list[Tokens], kv_target: Target
) -> None:
    """/tokenize gives the same ids as our tokenizer, for every text prompt."""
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
    """From each request's messages and tools, the server makes the tokens that we make."""
    problems = [f"the server's tokens part from ours in {departure}" for departure in kv_rendering.departures]
    assert not problems, problems_in(kv_case, problems)


def test_token_counts_equal_the_case(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_pass: Observation
) -> None:
    """The usage has each request's prompt and completion lengths."""
    counted, lengths = kv_pass.token_counts, kv_trace.token_counts
    if kv_case.api == "messages" and not kv_target.weightless:  # this API cannot make a model go on
        lengths = [
            (prompt, min(output, given))
            for (prompt, output), (_, given) in zip(lengths, counted, strict=True)
        ]
    assert counted == lengths, unequal_requests(kv_case, "prompt and completion tokens", counted, lengths)


@applies_to(lambda case: not (case.deployment.tier or case.is_balanced))
def test_hits_equal_the_estimate(
    kv_case: Case,
    kv_evidence: Evidence,
    kv_observed: Observation,
    kv_expected: Estimate,
    kv_shrink: Callable[[], str],
) -> None:
    """Each request's cached_tokens is the estimate, with no tolerance."""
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
def test_hit_rate_is_at_least_the_minimum(kv_case: Case, kv_target: Target, kv_observed: Observation) -> None:
    """The share of the prompt tokens that the engine reused is at least `expect.min_hit_rate`."""
    rate, least = kv_observed.hit_tokens / kv_observed.prompt_tokens, kv_case.expect.min_hit_rate or 0
    assert rate >= least, (
        f"{kv_case.id}, {kv_target.name} reused {kv_observed.hit_tokens:,} of {kv_observed.prompt_tokens:,} "
        f"prompt tokens. That is {rate:.4f}, under the min_hit_rate of {least}."
    )


@applies_to(lambda case: not case.deployment.tier and (case.is_fixed or not case.deployment.prefix_caching))
def test_nothing_hits(kv_case: Case, kv_target: Target, kv_observed: Observation) -> None:
    """A fixed case, and any case with caching off, reuses no token at all."""
    for index, hit in enumerate(kv_observed.per_request):
        assert hit == 0, f"{kv_case.id}, request {index}: {kv_target.name} reused {hit} tokens"


def test_log_agrees_with_usage(kv_case: Case, kv_target: Target, kv_observed: Observation) -> None:
    """Each request's first start in the scheduler's log has the prompt length and the hit of its usage."""
    require_log(kv_target, kv_observed)
    logged, usage = kv_observed.first_starts, kv_observed.prompts_and_hits
    if kv_target.tier and kv_target.tier.rules.counts_the_last_token:
        usage = [(prompt, min(hit, prompt - 1)) for prompt, hit in usage]
    assert logged == usage, unequal_requests(
        kv_case, "prompt and hit at its first start in the log", logged, usage
    )


@applies_to(lambda case: not case.deployment.tier)
def test_counters_agree_with_usage(kv_case: Case, kv_target: Target, kv_observed: Observation) -> None:
    """The prefix-cache counters grow by the sums of the prompt lengths and of the hits."""
    require_quiet(kv_target, kv_observed)
    expected = kv_observed.usage_as_counters(kv_target.layout.prefix_caching)
    grown = {key: kv_observed.counters.get(key) for key in expected}
    assert grown == expected, unequal_counters(kv_case, grown, expected)
