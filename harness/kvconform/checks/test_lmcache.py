"""These checks are for a case with a CPU tier. Those that name LMCache need its server.

Those that compare hits with the estimate skip where the release has none.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.cases.rows import exact_output
from kvconform.checks.marks import applies_to, has_an_lmcache_server, needs
from kvconform.checks.messages import problems_in, unequal_hits
from kvconform.clients.metrics import counter_problems
from kvconform.datasets.formats import DATASET_FORMATS
from kvconform.datasets.writing import sample_of, write_dataset
from kvconform.engines.bodies import new_salt, probe_body
from kvconform.engines.target import Capability, Target
from kvconform.errors import BeyondLimit
from kvconform.estimates.estimate import Estimate
from kvconform.measuring import invariants
from kvconform.measuring.isolation import cacheable_body
from kvconform.measuring.observation import Observation, ObservationPart
from kvconform.measuring.passes import send_in_turn, send_together
from kvconform.measuring.violations import violation
from kvconform.models.tokenizer import Tokenizer
from kvconform.prompt_generation.structure import PrefixIndex
from kvconform.releases import lmcache_rules
from kvconform.traces.trace import Trace

pytestmark = applies_to(lambda case: case.deployment.tier)
only_lmcache = applies_to(has_an_lmcache_server)
has_ample_room = applies_to(lambda case: case.deployment.tier and case.deployment.tier.is_ample)
has_an_estimate = applies_to(lambda case: not case.is_balanced)


@has_an_estimate
def test_external_hits_equal_the_estimate(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_observed: Observation, kv_expected: Estimate
) -> None:
    """Each request's lookup in the CPU tier finds the estimated tokens."""
    kv_observed.require(ObservationPart.HITS_BY_TIER)
    found, expected = kv_observed.found_in_tier, kv_expected.external or []
    assert kv_target.tier
    assert found == expected, unequal_hits(kv_case, kv_trace, f"{kv_target.tier.name} found", found, expected)


@has_an_estimate
def test_local_hits_equal_the_estimate(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_observed: Observation, kv_expected: Estimate
) -> None:
    """The GPU's cache finds the estimated blocks, or nothing where prefix caching is off."""
    kv_observed.require(ObservationPart.HITS_BY_TIER)
    found, expected = kv_observed.local, kv_expected.local or []
    assert found == expected, unequal_hits(kv_case, kv_trace, "vLLM's own cache found", found, expected)


@has_an_estimate
def test_cached_tokens_equal_the_estimate(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_observed: Observation, kv_expected: Estimate
) -> None:
    """`cached_tokens` is the larger of the local and the external hit, but for LMCache's last token."""
    reused, expected = kv_observed.per_request, kv_expected.per_request
    assert reused == expected, unequal_hits(kv_case, kv_trace, f"{kv_target.name} reused", reused, expected)


def test_vllm_counters_agree_with_both_tiers(kv_case: Case, kv_observed: Observation) -> None:
    """vLLM counts the GPU's hits as local, and as external only what the CPU tier added to them."""
    assert not (found := violation(kv_case, kv_observed, *invariants.COUNTERS)), found


@pytest.mark.disturbs_server
@applies_to(lambda case: case.asks_for_logprobs and case.deployment.prefix_caching)
def test_a_tier_counts_only_what_the_cache_missed(kv_case: Case, kv_target: Target) -> None:
    """The tier is asked for no more than the GPU's cache missed, even with a request for prompt logprobs.

    The case needs `never_shared: [logprobs]`.
    """
    body = cacheable_body(kv_target)
    observed = send_in_turn(kv_target, [body, body | {"prompt_logprobs": 1}])
    observed.require(ObservationPart.COUNTERS)
    counters = observed.counters
    missed, asked = counters["queries"] - counters["hits"], counters.get("external_queries", 0)
    assert asked <= missed, (
        f"{kv_case.id}, the tier counts {asked} tokens queried, and vLLM's own cache missed only {missed}"
    )


@only_lmcache
@needs(Capability.TIER_COUNTERS)
def test_lmcache_counters_agree_with_its_hits(kv_case: Case, kv_target: Target, kv_pass: Observation) -> None:
    """LMCache counts the whole chunks that it was asked for, and those that it found."""
    kv_pass.require(ObservationPart.COUNTERS, ObservationPart.HITS_BY_TIER)
    if kv_target.is_ours and kv_target.layout.unknowns:
        raise BeyondLimit(f"kvconform has no rules for these counters, as {kv_target.layout.unknowns[0]}")
    lmcache = kv_target.layout.tiers[0]
    chunk, skips_local = lmcache.chunk_size, lmcache_rules(lmcache.version).lookup_skips_local
    not_asked = sum(hit // chunk * chunk for hit in kv_pass.local) if skips_local else 0
    whole = sum((one.reported_prompt_tokens or 0) // chunk * chunk for one in kv_pass.requests)
    expected = {"lmcache_queries": whole - not_asked, "lmcache_hits": sum(kv_pass.found_in_tier) - not_asked}
    grown = {key: kv_pass.counters.get(key, 0) for key in expected}  # they appear only once they have grown
    assert grown == expected, problems_in(kv_case, counter_problems(grown, expected))


def test_loaded_kv_is_the_stored_kv(kv_case: Case, kv_pass: Observation) -> None:
    """The KV that a request fetches from the tier is the KV that was stored for its prefix."""
    assert not (found := violation(kv_case, kv_pass, invariants.kv_is_true)), found
    kv_pass.require(ObservationPart.STARTS, ObservationPart.HITS_BY_TIER)
    if [request.hit for request in kv_pass.requests] == kv_pass.local:
        raise BeyondLimit(
            f"{kv_case.id} loaded nothing from its second tier. "
            "Give it repeats that vLLM's own cache cannot serve."
        )


@only_lmcache
def test_lookup_log_has_the_cases_sharing(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_lookups: Trace
) -> None:
    """Read back as a trace, LMCache's lookup log has the lengths and shared chunks of the case."""
    chunk, logged, stated = kv_target.layout.tiers[0].chunk_size, PrefixIndex(), PrefixIndex()
    indices = np.flatnonzero(kv_trace.input_lengths >= chunk).tolist()  # shorter prompts are not logged
    assert len(kv_lookups) == len(indices), (
        f"{kv_case.id}, {len(kv_lookups)} lookups are logged, not {len(indices)}"
    )

    def described(source: Trace, position: int, seen: PrefixIndex, index: int) -> str:
        shared = seen.add(index, source.block_keys(position, chunk))
        return f"{source.input_lengths[position]} tokens, sharing {shared.describe('chunks')}"

    for position, index in enumerate(indices):
        found = described(kv_lookups, position, logged, index)
        sent = described(kv_trace, index, stated, index)
        assert found == sent, f"{kv_case.id}, request {index} in the log: {found}, expected {sent}"


@only_lmcache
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
    assert len(kv_lookups) == len(logged), (
        f"{kv_case.id}, {len(kv_lookups)} lookups are logged, not {len(logged)}"
    )
    dataset = tmp_path / "dataset.jsonl"
    write_dataset(dataset, kv_lookups, kv_tokenizer, DATASET_FORMATS["vllm"], sample_of(kv_lookups))
    rows = zip(dataset.read_text().splitlines(), kv_trace.output_lengths[logged].tolist(), strict=True)
    bodies = [
        {"prompt": json.loads(line)["prompt"], "add_special_tokens": False} | exact_output(output)
        for line, output in rows
    ]
    first = np.array(kv_observed.per_request)[logged].tolist()
    replayed = send_in_turn(kv_target, bodies).per_request
    assert replayed == first, unequal_hits(kv_case, kv_lookups, "the replay reused", replayed, first)


@only_lmcache
@pytest.mark.compares_hits
def test_salts_isolate_in_lmcache(kv_case: Case, kv_target: Target) -> None:
    """A chunk that is stored under one cache_salt is not found under another."""
    chunk = kv_target.layout.tiers[0].chunk_size
    # Mamba has a state for some chunks only, so there the size of the hit is open.
    body = probe_body(chunk * (3 if kv_target.layout.has_states else 1) + 1)
    own, other = send_in_turn(kv_target, [body, body]), send_in_turn(kv_target, [body], new_salt())
    own.require(ObservationPart.HITS_BY_TIER)
    found = own.found_in_tier + other.found_in_tier
    expected = [0, max(found[1], chunk) if kv_target.layout.has_states else chunk, 0]
    assert found == expected, (
        f"{kv_case.id}, hits for one salt twice and then another: {found}, expected {expected}"
    )


@pytest.mark.compares_hits
@pytest.mark.disturbs_server
@needs(Capability.RESTART)
@only_lmcache
@has_ample_room
def test_hits_survive_a_vllm_restart(
    kv_case: Case, kv_trace: Trace, kv_prepared: PreparedCase, kv_target: Target
) -> None:
    """A new vLLM under another `PYTHONHASHSEED` finds every chunk in an unbounded LMCache."""
    salt = send_in_turn(kv_target, kv_prepared.bodies).salt
    stored = _whole_chunks(kv_trace, kv_target)
    if kv_target.layout.has_states:  # it stores only those that vLLM has kept, so ask which
        kv_target.reset()
        stored = send_in_turn(kv_target, kv_prepared.bodies, salt).found_in_tier
    kv_target.restart()
    after = send_in_turn(kv_target, kv_prepared.bodies, salt)
    after.require(ObservationPart.HITS_BY_TIER)
    found = (
        np.minimum(after.found_in_tier, stored).tolist()
        if kv_target.layout.has_states
        else after.found_in_tier
    )
    assert found == stored, unequal_hits(kv_case, kv_trace, "after the restart LMCache found", found, stored)


@pytest.mark.compares_hits
@pytest.mark.disturbs_server
@needs(Capability.RESET)
@only_lmcache
@has_ample_room
@applies_to(lambda case: case.concurrency)
def test_overlapping_requests_store_every_chunk(
    kv_case: Case, kv_trace: Trace, kv_prepared: PreparedCase, kv_target: Target
) -> None:
    """Requests that waited or were preempted store as much in an unbounded LMCache as sequential ones."""
    assert kv_case.concurrency
    if kv_target.layout.has_states:
        raise BeyondLimit("which of Mamba's states are stored depends on where the steps end")
    salt = send_together(kv_target, kv_prepared.bodies, kv_case.concurrency).salt
    kv_target.reset()
    after, stored = send_in_turn(kv_target, kv_prepared.bodies, salt), _whole_chunks(kv_trace, kv_target)
    after.require(ObservationPart.HITS_BY_TIER)
    assert after.found_in_tier == stored, unequal_hits(
        kv_case, kv_trace, "afterwards LMCache found", after.found_in_tier, stored
    )


def _whole_chunks(trace: Trace, target: Target) -> list[int]:
    chunk = target.layout.tiers[0].chunk_size
    return [length // chunk * chunk for length in trace.input_lengths.tolist()]
