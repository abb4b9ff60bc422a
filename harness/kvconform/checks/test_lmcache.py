"""These checks apply to a case with a CPU tier. The checks that name LMCache need an LMCache server.

The checks that compare hits with the estimate are skipped if kvconform has no estimate for the release.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.cases.rows import exact_output
from kvconform.checks.marks import applies_to, has_lmcache_server, needs
from kvconform.checks.messages import describe_problems, describe_unequal_hits
from kvconform.clients.metrics import counter_problems
from kvconform.datasets.formats import DATASET_FORMATS
from kvconform.datasets.writing import sample_request_indices, write_dataset
from kvconform.engines.bodies import new_salt, probe_body
from kvconform.engines.target import Capability, Target
from kvconform.errors import BeyondLimit
from kvconform.estimates.estimate import Estimate
from kvconform.measuring import invariants
from kvconform.measuring.isolation import cacheable_body
from kvconform.measuring.observation import Observation, ObservationPart
from kvconform.measuring.passes import send_concurrently, send_sequentially
from kvconform.measuring.violations import describe_violation
from kvconform.models.tokenizer import Tokenizer
from kvconform.prompt_generation.structure import PrefixIndex
from kvconform.releases import lmcache_rules
from kvconform.traces.trace import Trace

pytestmark = applies_to(lambda case: case.deployment.connector)
_with_lmcache_server = applies_to(has_lmcache_server)
_with_unbounded_tier = applies_to(
    lambda case: case.deployment.connector and case.deployment.connector.is_unbounded
)
# There is no estimate when vLLM's balancer chooses the ranks.
_with_pinned_ranks = applies_to(lambda case: not case.uses_dp_balancer)


@_with_pinned_ranks
def test_external_hits_equal_the_estimate(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_observed: Observation, kv_expected: Estimate
) -> None:
    """Each request's lookup in the CPU tier finds exactly the estimated number of tokens."""
    kv_observed.require(ObservationPart.HITS_BY_SOURCE)
    found, expected = kv_observed.found_in_tier, kv_expected.external or []
    assert kv_target.connector
    assert found == expected, describe_unequal_hits(
        kv_case, kv_trace, f"{kv_target.connector.name} found", found, expected
    )


@_with_pinned_ranks
def test_local_hits_equal_the_estimate(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_observed: Observation, kv_expected: Estimate
) -> None:
    """Each request's hit in the GPU's cache equals the estimate, which is 0 if prefix caching is off."""
    kv_observed.require(ObservationPart.HITS_BY_SOURCE)
    found, expected = kv_observed.local, kv_expected.local or []
    assert found == expected, describe_unequal_hits(
        kv_case, kv_trace, "vLLM's own cache found", found, expected
    )


@_with_pinned_ranks
def test_cached_tokens_equal_the_estimate(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_observed: Observation, kv_expected: Estimate
) -> None:
    """Each request's `cached_tokens` equals the estimate: the larger of the local and the external hit.

    If LMCache has the whole prompt, the last token is still computed and does not count.
    """
    reused, expected = kv_observed.per_request, kv_expected.per_request
    assert reused == expected, describe_unequal_hits(
        kv_case, kv_trace, f"{kv_target.name} reused", reused, expected
    )


def test_vllm_counters_agree_with_both_tiers(kv_case: Case, kv_observed: Observation) -> None:
    """vLLM counts hits in the GPU's cache as local, and only the CPU tier's additional tokens as external."""
    failure = describe_violation(kv_case, kv_observed, *invariants.COUNTERS)
    assert not failure, failure


@pytest.mark.disturbs_server
def test_a_tier_counts_only_what_the_cache_missed(
    kv_case: Case, kv_target: Target, kv_pass: Observation
) -> None:
    """The external query counter grows by no more than the tokens that the GPU's cache missed.

    This applies to the case's requests and, with `never_shared: [logprobs]`, to one for prompt logprobs.
    """
    passes = [kv_pass]
    if kv_case.asks_for_logprobs:
        body = cacheable_body(kv_target)
        passes.append(send_sequentially(kv_target, [body, body | {"prompt_logprobs": 1}]))
    for observed in passes:
        failure = describe_violation(kv_case, observed, invariants.the_tier_is_asked_only_for_misses)
        assert not failure, failure


@_with_lmcache_server
@needs(Capability.CONNECTOR_COUNTERS)
def test_lmcache_counters_agree_with_its_hits(kv_case: Case, kv_target: Target, kv_pass: Observation) -> None:
    """LMCache's counters grow by the tokens in the whole chunks that were looked up, and that were found."""
    kv_pass.require(ObservationPart.COUNTERS, ObservationPart.HITS_BY_SOURCE)
    if kv_target.started_by_kvconform and kv_target.layout.unknowns:
        raise BeyondLimit(
            f"kvconform has no rules for LMCache's counters, because {kv_target.layout.unknowns[0]}"
        )
    lmcache = kv_target.layout.tiers[0]
    chunk = lmcache.chunk_size
    skips_local = lmcache_rules(lmcache.version).lookup_skips_local
    skipped = sum(hit // chunk * chunk for hit in kv_pass.local) if skips_local else 0
    in_whole_chunks = sum(
        (request.reported_prompt_tokens or 0) // chunk * chunk for request in kv_pass.requests
    )
    expected = {
        "lmcache_queries": in_whole_chunks - skipped,
        "lmcache_hits": sum(kv_pass.found_in_tier) - skipped,
    }
    # LMCache exposes a counter only once it is above 0.
    increases = {key: kv_pass.counters.get(key, 0) for key in expected}
    assert increases == expected, describe_problems(kv_case, counter_problems(increases, expected))


def test_loaded_kv_is_the_stored_kv(kv_case: Case, kv_pass: Observation) -> None:
    """The KV that a request fetches through the KV connector is the KV that was stored for its prefix."""
    failure = describe_violation(kv_case, kv_pass, invariants.kv_is_true)
    assert not failure, failure
    kv_pass.require(ObservationPart.STARTS, ObservationPart.HITS_BY_SOURCE)
    if [request.hit for request in kv_pass.requests] == kv_pass.local:
        raise BeyondLimit(
            f"{kv_case.id} fetched nothing through its KV connector. "
            "Give it repeated prompts that no longer fit in the GPU's cache."
        )


def _describe_lookup_count(case: Case, logged: int, expected: int) -> str:
    return (
        f"{case.id}, LMCache's lookup log has {logged} lookups, but the case has {expected} prompts of at "
        f"least one chunk"
    )


@_with_lmcache_server
def test_lookup_log_has_the_cases_sharing(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_lookups: Trace
) -> None:
    """LMCache's lookup log, read back as a trace, has the prompt lengths and shared chunks of the case."""
    chunk = kv_target.layout.tiers[0].chunk_size
    logged_prefixes, sent_prefixes = PrefixIndex(), PrefixIndex()
    # LMCache does not log a prompt that is shorter than one chunk.
    indices = np.flatnonzero(kv_trace.input_lengths >= chunk).tolist()
    assert len(kv_lookups) == len(indices), _describe_lookup_count(kv_case, len(kv_lookups), len(indices))

    def describe_request(source: Trace, position: int, seen: PrefixIndex, index: int) -> str:
        shared = seen.add(index, source.block_keys(position, chunk))
        return f"{source.input_lengths[position]} tokens, sharing {shared.describe('chunk')}"

    for position, index in enumerate(indices):
        logged = describe_request(kv_lookups, position, logged_prefixes, index)
        sent = describe_request(kv_trace, index, sent_prefixes, index)
        assert logged == sent, (
            f"{kv_case.id}, request {index} in LMCache's lookup log has {logged}, but it was sent with {sent}"
        )


@_with_lmcache_server
@applies_to(lambda case: not case.deployment.prefix_caching)
def test_dataset_from_the_lookup_log_hits_the_same(
    kv_case: Case,
    kv_trace: Trace,
    kv_target: Target,
    kv_observed: Observation,
    kv_lookups: Trace,
    kv_tokenizer: Tokenizer,
    tmp_path: Path,
) -> None:
    """With vLLM's prefix caching off, a dataset made from LMCache's lookup log gets the same hits."""
    logged = np.flatnonzero(kv_trace.input_lengths >= kv_target.layout.tiers[0].chunk_size)
    assert len(kv_lookups) == len(logged), _describe_lookup_count(kv_case, len(kv_lookups), len(logged))
    dataset = tmp_path / "dataset.jsonl"
    write_dataset(
        dataset, kv_lookups, kv_tokenizer, DATASET_FORMATS["vllm"], sample_request_indices(kv_lookups)
    )
    rows = zip(dataset.read_text().splitlines(), kv_trace.output_lengths[logged].tolist(), strict=True)
    bodies = [
        {"prompt": json.loads(line)["prompt"], "add_special_tokens": False} | exact_output(output)
        for line, output in rows
    ]
    original = np.array(kv_observed.per_request)[logged].tolist()
    replayed = send_sequentially(kv_target, bodies).per_request
    assert replayed == original, describe_unequal_hits(
        kv_case,
        kv_lookups,
        "the replay of the lookup log reused",
        replayed,
        original,
        "the original request reused",
    )


@_with_lmcache_server
@pytest.mark.compares_hits
def test_salts_isolate_in_lmcache(kv_case: Case, kv_target: Target) -> None:
    """A chunk that LMCache stores under one `cache_salt` is not found under another."""
    chunk = kv_target.layout.tiers[0].chunk_size
    # Only some chunks have a Mamba state, so for a Mamba model any hit of at least one chunk is accepted.
    body = probe_body(chunk * (3 if kv_target.layout.has_mamba_state else 1) + 1)
    same_salt = send_sequentially(kv_target, [body, body])
    other_salt = send_sequentially(kv_target, [body], new_salt())
    same_salt.require(ObservationPart.HITS_BY_SOURCE)
    found = same_salt.found_in_tier + other_salt.found_in_tier
    expected = [0, max(found[1], chunk) if kv_target.layout.has_mamba_state else chunk, 0]
    assert found == expected, (
        f"{kv_case.id}, a prompt was sent twice under one cache_salt and then under another. LMCache found "
        f"{found} tokens, expected {expected}: only the second request should hit."
    )


@pytest.mark.compares_hits
@pytest.mark.disturbs_server
@needs(Capability.RESTART)
@_with_lmcache_server
@_with_unbounded_tier
def test_hits_survive_a_vllm_restart(
    kv_case: Case, kv_trace: Trace, kv_prepared: PreparedCase, kv_target: Target
) -> None:
    """After a restart with another `PYTHONHASHSEED`, vLLM still finds every chunk in an unbounded LMCache."""
    salt = send_sequentially(kv_target, kv_prepared.bodies).salt
    stored = _tokens_in_whole_chunks(kv_trace, kv_target)
    if kv_target.layout.has_mamba_state:
        # LMCache stores only the Mamba states that vLLM kept, so a second pass finds out which those are.
        kv_target.reset()
        stored = send_sequentially(kv_target, kv_prepared.bodies, salt).found_in_tier
    kv_target.restart()
    after = send_sequentially(kv_target, kv_prepared.bodies, salt)
    after.require(ObservationPart.HITS_BY_SOURCE)
    found = (
        np.minimum(after.found_in_tier, stored).tolist()
        if kv_target.layout.has_mamba_state
        else after.found_in_tier
    )
    assert found == stored, describe_unequal_hits(
        kv_case, kv_trace, "after vLLM restarted, LMCache found", found, stored, "it should still hold"
    )


@pytest.mark.compares_hits
@pytest.mark.disturbs_server
@needs(Capability.RESET)
@_with_lmcache_server
@_with_unbounded_tier
@applies_to(lambda case: case.concurrency)
def test_overlapping_requests_store_every_chunk(
    kv_case: Case, kv_trace: Trace, kv_prepared: PreparedCase, kv_target: Target
) -> None:
    """Requests that waited or were preempted still store all their chunks in an unbounded LMCache."""
    assert kv_case.concurrency
    if kv_target.layout.has_mamba_state:
        raise BeyondLimit(
            "kvconform cannot predict which Mamba states concurrent requests store, "
            "because that depends on where the scheduler's steps end"
        )
    salt = send_concurrently(kv_target, kv_prepared.bodies, kv_case.concurrency).salt
    kv_target.reset()
    after = send_sequentially(kv_target, kv_prepared.bodies, salt)
    stored = _tokens_in_whole_chunks(kv_trace, kv_target)
    after.require(ObservationPart.HITS_BY_SOURCE)
    assert after.found_in_tier == stored, describe_unequal_hits(
        kv_case,
        kv_trace,
        "after the concurrent requests, LMCache found",
        after.found_in_tier,
        stored,
        "it should have stored",
    )


def _tokens_in_whole_chunks(trace: Trace, target: Target) -> list[int]:
    chunk = target.layout.tiers[0].chunk_size
    return [length // chunk * chunk for length in trace.input_lengths.tolist()]
