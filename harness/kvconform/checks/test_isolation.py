"""These checks show that requests which must not share KV do not, in the GPU's cache or in a tier.

Before a request that must miss, each check repeats the first with the same salt, adapter or image. If that
control does not hit, the check fails, and no known deviation excuses it.
"""

from functools import partial

import pytest

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.checks.marks import applies_to, has_a_tier_in_the_engine, needs
from kvconform.checks.messages import problems_in
from kvconform.engines.bodies import new_salt
from kvconform.engines.replies import Reply
from kvconform.engines.target import Capability, Target
from kvconform.errors import Unsupported
from kvconform.measuring.isolation import (
    Requests,
    Sent,
    cacheable_body,
    hits_after_a_control,
    image_body,
    own_chat_body,
    replies_by_cache,
)
from kvconform.support.documents import Document

# They leave blocks without a salt, and empty caches.
pytestmark = [pytest.mark.compares_hits, pytest.mark.disturbs_server]
with_adapters = applies_to(lambda case: case.deployment.takes_adapters)
with_images = applies_to(lambda case: case.deployment.takes_images)


def _reused(case: Case, hits: dict[str, int], what: str) -> str:
    return problems_in(case, (f"{cache} gave {what} {hit} tokens" for cache, hit in hits.items() if hit))


def _in_turn(*bodies: Document) -> Requests:
    def requests() -> Sent:
        salt = new_salt()
        yield from ((body, salt) for body in bodies)

    return requests


@with_adapters
@needs(Capability.ADAPTERS)
def test_the_same_adapter_hits(kv_case: Case, kv_target: Target) -> None:
    """A prompt that is sent twice to one adapter is reused."""
    with kv_target.adapter(name := new_salt(), "first"):
        body = cacheable_body(kv_target, name)
        for cache, (_, (hit, _)) in replies_by_cache(kv_target, _in_turn(body, body)).items():
            assert hit, f"{kv_case.id}, {cache} has nothing for an adapter's repeat"


@with_adapters
@needs(Capability.ADAPTERS)
def test_adapters_share_nothing(kv_case: Case, kv_target: Target) -> None:
    """What one adapter computed is reused by no other, and not by the base model."""
    one, other = new_salt(), new_salt()
    with kv_target.adapter(one, "first"), kv_target.adapter(other, "second"):
        first, second, base = (cacheable_body(kv_target, adapter) for adapter in (one, other, None))
        by_another = hits_after_a_control(kv_target, _in_turn(first, first, second))
        by_the_base = hits_after_a_control(kv_target, _in_turn(first, first, base))
    assert not any(by_another.values()), _reused(kv_case, by_another, "one adapter another's")
    assert not any(by_the_base.values()), _reused(kv_case, by_the_base, "the base model an adapter's")


@with_adapters
@needs(Capability.ADAPTERS)
def test_a_reloaded_adapter_starts_cold(kv_case: Case, kv_target: Target) -> None:
    """An adapter that is loaded from other files, under a name that was in use, reuses nothing."""

    def requests() -> Sent:
        name, salt = new_salt(), new_salt()
        for weights, times in (("first", 2), ("second", 1)):
            with kv_target.adapter(name, weights):
                yield from [(cacheable_body(kv_target, name), salt)] * times

    hits = hits_after_a_control(kv_target, requests)
    assert not any(hits.values()), _reused(kv_case, hits, "a reloaded adapter the old one's")


@with_adapters
@needs(Capability.ADAPTERS)
def test_a_salt_is_not_an_adapter(kv_case: Case, kv_target: Target) -> None:
    """A request whose cache_salt is an adapter's name does not reuse what that adapter computed."""

    def requests() -> Sent:
        with kv_target.adapter(name := new_salt(), "first"):
            yield from [(cacheable_body(kv_target, name), None)] * 2
            yield cacheable_body(kv_target), name

    hits = hits_after_a_control(kv_target, requests)
    assert not any(hits.values()), _reused(kv_case, hits, "a salt, from the adapter of that name,")


def _image_start(case: Case, reply: Reply) -> int:
    config = case.profile.config
    placeholder = config.get("image_token_id", config.get("image_token_index"))
    if not reply.prompt_ids or placeholder not in reply.prompt_ids:
        raise Unsupported("the reply does not show where the image is. Give the profile an image_token_id.")
    return reply.prompt_ids.index(placeholder)


@with_images
def test_the_same_image_hits(kv_case: Case, kv_target: Target) -> None:
    """A prompt with an image that is sent twice is reused, the image too."""
    body = image_body(kv_target, corner=0)
    for cache, (_, (hit, reply)) in replies_by_cache(kv_target, _in_turn(body, body)).items():
        assert hit > _image_start(kv_case, reply), f"{kv_case.id}, {cache} has nothing of a repeated image"


@with_images
def test_different_images_share_nothing(kv_case: Case, kv_target: Target) -> None:
    """Two prompts whose images differ in one pixel share at most the text before them."""
    one, other = image_body(kv_target, corner=0), image_body(kv_target, corner=255)
    hits = hits_after_a_control(kv_target, _in_turn(one, one, other), partial(_image_start, kv_case))
    assert not any(hits.values()), _reused(kv_case, hits, "one image, from where it begins, another's")


@applies_to(lambda case: case.asks_for_logprobs)
def test_prompt_logprobs_reuse_nothing(kv_case: Case, kv_target: Target) -> None:
    """A request for its prompt's logprobs computes every token, since no cache holds those."""
    body = cacheable_body(kv_target)
    hits = hits_after_a_control(kv_target, _in_turn(body, body, body | {"prompt_logprobs": 1}))
    assert not any(hits.values()), _reused(kv_case, hits, "a request for prompt logprobs")


@applies_to(
    lambda case: (
        has_a_tier_in_the_engine(case) or (case.api != "completions" and case.deployment.prefix_caching)
    )
)
def test_salts_isolate_in_every_cache(kv_case: Case, kv_target: Target, kv_prepared: PreparedCase) -> None:
    """What is cached under one cache_salt is cold under another, also in the CPU tier and over a chat API."""
    body = (
        cacheable_body(kv_target) if kv_case.api == "completions" else own_chat_body(kv_target, kv_prepared)
    )

    def requests() -> Sent:
        yield from [(body, new_salt())] * 2
        yield body, new_salt()

    hits = hits_after_a_control(kv_target, requests)
    assert not any(hits.values()), _reused(kv_case, hits, "one salt another's")


@needs(Capability.RESET)
@applies_to(lambda case: case.deployment.tier and not case.deployment.needs_lmcache)
def test_a_full_reset_empties_the_cpu_tier(kv_case: Case, kv_target: Target) -> None:
    """A plain reset empties only vLLM's own cache. With reset_external=true, the CPU tier is cold too."""

    def requests() -> Sent:
        request = cacheable_body(kv_target), new_salt()
        yield from [request] * 2
        kv_target.reset(with_tiers=True)
        yield request

    hits = hits_after_a_control(kv_target, requests)
    assert not any(hits.values()), _reused(kv_case, hits, "a request after a full reset")
