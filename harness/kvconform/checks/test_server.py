"""These checks run once for each model. They send a few probe prompts instead of a case's requests."""

import pytest

from kvconform.checks.marks import needs
from kvconform.engines.bodies import probe_body
from kvconform.engines.target import Capability, Target
from kvconform.errors import SetupFailure
from kvconform.measuring.observation import Observation, ObservationPart
from kvconform.measuring.passes import send_sequentially
from kvconform.measuring.probes import Behaviours
from kvconform.support.documents import Document


def _send_prompt_twice(target: Target) -> tuple[Document, Observation]:
    """Send a prompt of two blocks and one token twice, and return its body and what was observed."""
    body = probe_body(2 * target.layout.block_size + 1)
    observed = send_sequentially(target, [body, body])
    observed.require(ObservationPart.HITS)
    return body, observed


def _cache_a_prompt(target: Target) -> tuple[Document, str]:
    """Cache a prompt, and return its body and salt.

    The prompt must be seen to hit first, since otherwise a later miss would prove nothing.
    """
    body, observed = _send_prompt_twice(target)
    if not observed.per_request[1]:
        raise SetupFailure(
            f"{target.name} did not reuse a repeated prompt, so a miss would prove nothing. "
            "Check that its prefix caching works."
        )
    return body, observed.salt


@pytest.mark.compares_hits
@needs(Capability.PREFIX_CACHING)
def test_usage_reports_a_repeat(kv_probe_target: Target) -> None:
    """A new prompt reports 0 `cached_tokens`, and a repeat of it reports all its complete blocks."""
    layout = kv_probe_target.layout
    hits = _send_prompt_twice(kv_probe_target)[1].per_request
    expected = [0, 2 * layout.block_size]
    # With speculative decoding, older releases do not reuse the last block.
    is_one_block_short = (layout.speculation or layout.unknowns) and hits == [0, layout.block_size]
    assert hits == expected or is_one_block_short, (
        f"{kv_probe_target.name} reported {hits} cached tokens for one prompt sent twice, expected {expected}"
    )


@pytest.mark.compares_hits
@needs(Capability.PREFIX_CACHING)
def test_salts_isolate(kv_probe_target: Target) -> None:
    """A prompt that is cached under one `cache_salt` misses under another."""
    body, salt = _cache_a_prompt(kv_probe_target)
    hit = kv_probe_target.complete(body, f"{salt}other").hit
    assert hit == 0, (
        f"KV leaked between tenants on {kv_probe_target.name}: a request with one cache_salt reused {hit} "
        f"tokens that were cached under another."
    )


@pytest.mark.compares_hits
@needs(Capability.RESET, Capability.PREFIX_CACHING)
def test_reset_empties_the_cache(kv_probe_target: Target) -> None:
    """After `POST /reset_prefix_cache`, a cached prompt misses. A successful reply alone is not trusted."""
    body, salt = _cache_a_prompt(kv_probe_target)
    kv_probe_target.reset()
    hit = kv_probe_target.complete(body, salt).hit
    assert hit == 0, (
        f"KV survived a reset on {kv_probe_target.name}: after POST /reset_prefix_cache, a request still "
        f"reused {hit} tokens."
    )


@pytest.mark.disturbs_server
@pytest.mark.checks_kvconform
def test_behaviours_are_observed(kv_probe_target: Target, kv_behaviours: Behaviours) -> None:
    """On a weightless server, the probes can observe every engine behaviour that the gate compares."""
    unobserved = {
        name
        for name, value in kv_behaviours.items()
        if value is None and kv_probe_target.started_by_kvconform
    }
    if Capability.DEFAULT_BLOCK_SIZE not in kv_probe_target.capabilities:
        unobserved.discard("default_block_size")
    if Capability.EVENTS not in kv_probe_target.capabilities:
        unobserved -= {"event_format", "removal_events"}
    if not kv_probe_target.layout.is_plain_attention:
        # These probes rely on the rules of full attention.
        unobserved -= {"freeing_rule", "last_token_rule", "counters_recount_waiting", "removal_events"}
    assert not unobserved, (
        f"{' and '.join(sorted(unobserved))} could not be observed on {kv_probe_target.name}\n"
        "kvconform's behaviour probes may not support this release yet. Upgrade kvconform, or report this."
    )
