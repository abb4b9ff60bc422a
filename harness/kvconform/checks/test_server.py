"""These checks run once for each model, and send a few prompts of their own."""

import pytest

from kvconform.checks.marks import needs
from kvconform.engines.bodies import probe_body
from kvconform.engines.target import Capability, Target
from kvconform.errors import SetupFailure
from kvconform.measuring.observation import Observation, ObservationPart
from kvconform.measuring.passes import send_in_turn
from kvconform.measuring.probes import Behaviours
from kvconform.support.documents import Document


def _sent_twice(target: Target) -> tuple[Document, Observation]:
    """A prompt of two blocks and one token."""
    body = probe_body(2 * target.layout.block_size + 1)
    observed = send_in_turn(target, [body, body])
    observed.require(ObservationPart.HITS)
    return body, observed


def _cached_prompt(target: Target) -> tuple[Document, str]:
    """A prompt and its salt. A later miss proves nothing unless it has been seen to hit."""
    body, observed = _sent_twice(target)
    if not observed.per_request[1]:
        raise SetupFailure(f"{target.name} did not reuse a repeated prompt, so a miss would prove nothing")
    return body, observed.salt


@pytest.mark.compares_hits
@needs(Capability.PREFIX_CACHING)
def test_usage_reports_a_repeat(kv_probe_target: Target) -> None:
    """A cold prompt reports no cached tokens, and the same prompt again reports its complete blocks."""
    layout, hits = kv_probe_target.layout, _sent_twice(kv_probe_target)[1].per_request
    expected = [0, 2 * layout.block_size]
    # With draft layers, older releases give up the last block.
    is_one_short = (layout.speculation or layout.unknowns) and hits == [0, layout.block_size]
    assert hits == expected or is_one_short, (
        f"{kv_probe_target.name}, the hits of one prompt sent twice: {hits}, expected {expected}"
    )


@pytest.mark.compares_hits
@needs(Capability.PREFIX_CACHING)
def test_salts_isolate(kv_probe_target: Target) -> None:
    """A prompt that is cached under one cache_salt is cold under another."""
    body, salt = _cached_prompt(kv_probe_target)
    hit = kv_probe_target.complete(body, f"{salt}other").hit
    assert hit == 0, f"{kv_probe_target.name}, the hit under another salt: {hit}, expected 0"


@pytest.mark.compares_hits
@needs(Capability.RESET, Capability.PREFIX_CACHING)
def test_reset_empties_the_cache(kv_probe_target: Target) -> None:
    """After POST /reset_prefix_cache, a prompt that was cached is cold. The reply is not taken on trust."""
    body, salt = _cached_prompt(kv_probe_target)
    kv_probe_target.reset()
    hit = kv_probe_target.complete(body, salt).hit
    assert hit == 0, f"{kv_probe_target.name}, the hit after a reset: {hit}, expected 0"


@pytest.mark.disturbs_server
@pytest.mark.judges_kvconform
def test_behaviours_are_observed(kv_probe_target: Target, kv_behaviours: Behaviours) -> None:
    """Every behaviour that the gate compares can be observed on a weightless server."""
    unseen = {name for name, value in kv_behaviours.items() if value is None and kv_probe_target.is_ours}
    if Capability.DEFAULT_BLOCK_SIZE not in kv_probe_target.capabilities:
        unseen.discard("default_block_size")
    if Capability.EVENTS not in kv_probe_target.capabilities:
        unseen -= {"event_format", "removal_events"}
    if not kv_probe_target.layout.is_plain:  # these probes count on full attention's rules
        unseen -= {"freeing_rule", "last_token_rule", "counters_recount_waiting", "removal_events"}
    assert not unseen, f"{kv_probe_target.name}, {' and '.join(sorted(unseen))} could not be observed"
