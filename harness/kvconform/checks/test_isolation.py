"""These checks look for KV that leaks between requests, in the GPU's cache or through a KV connector.

Before the request that must miss, each check sends a control: its first request again, with the same salt,
adapter or image. If only that control misses, the check fails, and no known deviation excuses the failure. If
a plain repeat misses too, the check is skipped, because the boundary sweep reports such a cache.
"""

from functools import partial

import pytest

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.checks.marks import applies_to, has_in_process_connector, needs
from kvconform.checks.messages import describe_problems
from kvconform.engines.bodies import new_salt
from kvconform.engines.replies import Reply
from kvconform.engines.target import Capability, Target
from kvconform.errors import Unsupported
from kvconform.measuring.isolation import (
    RequestFactory,
    SaltedBodies,
    cacheable_body,
    case_chat_body,
    hits_after_a_control,
    image_body,
    replies_by_cache,
)
from kvconform.support.documents import Document

# These checks disturb a server, because they cache blocks without a salt and they empty its caches.
pytestmark = [pytest.mark.compares_hits, pytest.mark.disturbs_server]
_with_adapters = applies_to(lambda case: case.deployment.takes_adapters)
_with_images = applies_to(lambda case: case.deployment.takes_images)


def _describe_leak(case: Case, hits: dict[str, int], template: str) -> str:
    """Return a failure message with a line for each cache that hit. `template` has {cache} and {tokens}."""
    leaks = (template.format(cache=cache, tokens=tokens) for cache, tokens in hits.items() if tokens)
    return describe_problems(case, leaks)


def _under_one_salt(*bodies: Document) -> RequestFactory:
    """Return a function that yields these bodies in order, under a new cache_salt for each call."""

    def requests() -> SaltedBodies:
        salt = new_salt()
        yield from ((body, salt) for body in bodies)

    return requests


@_with_adapters
@needs(Capability.ADAPTERS)
def test_the_same_adapter_hits(kv_case: Case, kv_target: Target) -> None:
    """A prompt that is sent twice to the same LoRA adapter hits the second time."""
    name = new_salt()
    with kv_target.adapter(name, "first"):
        body = cacheable_body(kv_target, name)
        for cache, (_, (hit, _)) in replies_by_cache(kv_target, _under_one_salt(body, body)).items():
            assert hit, (
                f"{kv_case.id}, a prompt that was sent twice to the same LoRA adapter got no hit in {cache}"
            )


@_with_adapters
@needs(Capability.ADAPTERS)
def test_adapters_share_nothing(kv_case: Case, kv_target: Target) -> None:
    """KV that one LoRA adapter computed is reused neither by another adapter nor by the base model."""
    first_name, second_name = new_salt(), new_salt()
    with kv_target.adapter(first_name, "first"), kv_target.adapter(second_name, "second"):
        first, second, base = (
            cacheable_body(kv_target, adapter) for adapter in (first_name, second_name, None)
        )
        second_adapter_hits = hits_after_a_control(kv_target, _under_one_salt(first, first, second))
        base_model_hits = hits_after_a_control(kv_target, _under_one_salt(first, first, base))
    assert not any(second_adapter_hits.values()), _describe_leak(
        kv_case,
        second_adapter_hits,
        "KV leaked between LoRA adapters in {cache}: a request for one adapter reused {tokens} tokens "
        "that were cached for another.",
    )
    assert not any(base_model_hits.values()), _describe_leak(
        kv_case,
        base_model_hits,
        "KV leaked from a LoRA adapter to the base model in {cache}: a request for the base model reused "
        "{tokens} tokens that were cached for an adapter.",
    )


@_with_adapters
@needs(Capability.ADAPTERS)
def test_a_reloaded_adapter_starts_cold(kv_case: Case, kv_target: Target) -> None:
    """A LoRA adapter that is reloaded with other weights under the same name reuses none of the old KV."""

    def requests() -> SaltedBodies:
        name, salt = new_salt(), new_salt()
        for weights, times in (("first", 2), ("second", 1)):
            with kv_target.adapter(name, weights):
                yield from [(cacheable_body(kv_target, name), salt)] * times

    hits = hits_after_a_control(kv_target, requests)
    assert not any(hits.values()), _describe_leak(
        kv_case,
        hits,
        "stale KV survived an adapter reload in {cache}: a LoRA adapter with new weights reused {tokens} "
        "tokens that were cached for the old weights of the same name.",
    )


@_with_adapters
@needs(Capability.ADAPTERS)
def test_a_salt_is_not_an_adapter(kv_case: Case, kv_target: Target) -> None:
    """A request whose `cache_salt` equals a LoRA adapter's name does not reuse that adapter's KV."""

    def requests() -> SaltedBodies:
        name = new_salt()
        with kv_target.adapter(name, "first"):
            yield from [(cacheable_body(kv_target, name), None)] * 2
            yield cacheable_body(kv_target), name

    hits = hits_after_a_control(kv_target, requests)
    assert not any(hits.values()), _describe_leak(
        kv_case,
        hits,
        "a cache_salt collided with an adapter name in {cache}: a request for the base model reused {tokens} "
        "tokens that were cached for the LoRA adapter whose name equals its cache_salt.",
    )


def _image_start(case: Case, reply: Reply) -> int:
    """Return the position of the first image token in the prompt that a reply reports."""
    config = case.profile.config
    placeholder = config.get("image_token_id", config.get("image_token_index"))
    if not reply.prompt_ids or placeholder not in reply.prompt_ids:
        raise Unsupported(
            "the reply does not show where the image is in the prompt. "
            "Add image_token_id to the profile's config."
        )
    return reply.prompt_ids.index(placeholder)


@_with_images
def test_the_same_image_hits(kv_case: Case, kv_target: Target) -> None:
    """A prompt with an image that is sent twice hits the second time, and the hit includes image tokens."""
    body = image_body(kv_target, corner=0)
    for cache, (_, (hit, reply)) in replies_by_cache(kv_target, _under_one_salt(body, body)).items():
        assert hit > _image_start(kv_case, reply), (
            f"{kv_case.id}, a prompt with an image was sent twice, but no image token hit in {cache}"
        )


@_with_images
def test_different_images_share_nothing(kv_case: Case, kv_target: Target) -> None:
    """Two prompts whose images differ in one pixel share at most the text before the image."""
    first, second = image_body(kv_target, corner=0), image_body(kv_target, corner=255)
    hits = hits_after_a_control(
        kv_target, _under_one_salt(first, first, second), partial(_image_start, kv_case)
    )
    assert not any(hits.values()), _describe_leak(
        kv_case,
        hits,
        "KV leaked between images in {cache}: from the start of its image on, a request reused {tokens} "
        "tokens that were cached for a different image.",
    )


@applies_to(lambda case: case.asks_for_logprobs)
def test_prompt_logprobs_reuse_nothing(kv_case: Case, kv_target: Target) -> None:
    """A request for prompt logprobs computes every prompt token, since no cache stores logprobs."""
    body = cacheable_body(kv_target)
    hits = hits_after_a_control(kv_target, _under_one_salt(body, body, body | {"prompt_logprobs": 1}))
    assert not any(hits.values()), _describe_leak(
        kv_case,
        hits,
        "a request for prompt logprobs hit in {cache}: it reused {tokens} tokens, but it must compute every "
        "token to get their logprobs.",
    )


@applies_to(
    lambda case: (
        has_in_process_connector(case) or (case.api != "completions" and case.deployment.prefix_caching)
    )
)
def test_salts_isolate_in_every_cache(kv_case: Case, kv_target: Target, kv_prepared: PreparedCase) -> None:
    """A prompt cached under one `cache_salt` misses under another, also in a CPU tier or over a chat API."""
    body = (
        cacheable_body(kv_target) if kv_case.api == "completions" else case_chat_body(kv_target, kv_prepared)
    )

    def requests() -> SaltedBodies:
        yield from [(body, new_salt())] * 2
        yield body, new_salt()

    hits = hits_after_a_control(kv_target, requests)
    assert not any(hits.values()), _describe_leak(
        kv_case,
        hits,
        "KV leaked between tenants in {cache}: a request with one cache_salt reused {tokens} tokens "
        "that were cached under another.",
    )


@needs(Capability.RESET)
@applies_to(lambda case: case.deployment.connector and not case.deployment.needs_lmcache)
def test_a_full_reset_empties_the_cpu_tier(kv_case: Case, kv_target: Target) -> None:
    """A reset with `reset_external=true` empties the CPU tier too, and not only the GPU's cache."""
    if (connector := kv_case.deployment.connector) and connector.has_filesystem:
        raise Unsupported("vLLM keeps a filesystem tier's files at a reset, and they refill the CPU tier")

    def requests() -> SaltedBodies:
        request = cacheable_body(kv_target), new_salt()
        yield from [request] * 2
        kv_target.reset(with_tiers=True)
        yield request

    hits = hits_after_a_control(kv_target, requests)
    assert not any(hits.values()), _describe_leak(
        kv_case,
        hits,
        "KV survived a full reset in {cache}: after POST /reset_prefix_cache with reset_external=true, "
        "a request still reused {tokens} tokens.",
    )
