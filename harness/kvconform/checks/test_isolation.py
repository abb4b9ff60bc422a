"""What must never be shared, in vLLM's own cache or in a tier behind it. What is the same must hit."""

import pytest

from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to, needs
from kvconform.checks.messages import problems_in
from kvconform.errors import SetupFailure, Unsupported
from kvconform.support.documents import Document
from kvconform.targets.isolation import (
    Requests,
    Sent,
    cacheable_body,
    image_body,
    last_hit_by_cache,
    last_reply_by_cache,
)
from kvconform.targets.observation import Reply
from kvconform.targets.passes import new_salt
from kvconform.targets.target import Capability, Target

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


def _require_a_repeat_to_hit(target: Target, body: Document) -> None:
    for cache, hit in last_hit_by_cache(target, _in_turn(body, body)).items():
        if not hit:
            raise SetupFailure(f"{cache} did not serve a repeated prompt, so a miss would prove nothing")


@with_adapters
@needs(Capability.ADAPTERS)
def test_the_same_adapter_hits(kv_case: Case, kv_target: Target) -> None:
    """A prompt that is sent twice to one adapter is reused."""
    with kv_target.adapter(name := new_salt(), "first"):
        body = cacheable_body(kv_target, name)
        hits = last_hit_by_cache(kv_target, _in_turn(body, body))
    missed = [f"{cache} has nothing for an adapter's repeat" for cache, hit in hits.items() if not hit]
    assert not missed, problems_in(kv_case, missed)


@with_adapters
@needs(Capability.ADAPTERS)
def test_adapters_share_nothing(kv_case: Case, kv_target: Target) -> None:
    """What one adapter computed is reused by no other, and not by the base model."""
    one, other = new_salt(), new_salt()
    with kv_target.adapter(one, "first"), kv_target.adapter(other, "second"):
        first = cacheable_body(kv_target, one)
        by_another = last_hit_by_cache(kv_target, _in_turn(first, cacheable_body(kv_target, other)))
        by_the_base = last_hit_by_cache(kv_target, _in_turn(first, cacheable_body(kv_target)))
    assert not any(by_another.values()), _reused(kv_case, by_another, "one adapter another's")
    assert not any(by_the_base.values()), _reused(kv_case, by_the_base, "the base model an adapter's")


@with_adapters
@needs(Capability.ADAPTERS)
def test_a_reloaded_adapter_starts_cold(kv_case: Case, kv_target: Target) -> None:
    """An adapter that is loaded from other files, under a name that was in use, reuses nothing."""

    def requests() -> Sent:
        name, salt = new_salt(), new_salt()
        for weights in ("first", "second"):
            with kv_target.adapter(name, weights):
                yield cacheable_body(kv_target, name), salt

    hits = last_hit_by_cache(kv_target, requests)
    assert not any(hits.values()), _reused(kv_case, hits, "a reloaded adapter the old one's")


@with_adapters
@needs(Capability.ADAPTERS)
def test_a_salt_is_not_an_adapter(kv_case: Case, kv_target: Target) -> None:
    """A request whose cache_salt is an adapter's name does not reuse what that adapter computed."""

    def requests() -> Sent:
        with kv_target.adapter(name := new_salt(), "first"):
            yield cacheable_body(kv_target, name), None
            yield cacheable_body(kv_target), name

    hits = last_hit_by_cache(kv_target, requests)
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
    for cache, (hit, reply) in last_reply_by_cache(kv_target, _in_turn(body, body)).items():
        assert hit > _image_start(kv_case, reply), f"{kv_case.id}, {cache} has nothing of a repeated image"


@with_images
def test_different_images_share_nothing(kv_case: Case, kv_target: Target) -> None:
    """Two prompts whose images differ in one pixel share at most the text before them."""
    requests = _in_turn(image_body(kv_target, corner=0), image_body(kv_target, corner=255))
    for cache, (hit, reply) in last_reply_by_cache(kv_target, requests).items():
        start = _image_start(kv_case, reply)
        assert hit <= start, f"{kv_case.id}, {cache} gave {hit} tokens, though the images differ from {start}"


@applies_to(lambda case: case.asks_for_logprobs)
def test_prompt_logprobs_reuse_nothing(kv_case: Case, kv_target: Target) -> None:
    """A request for its prompt's logprobs computes every token, since no cache holds those."""
    _require_a_repeat_to_hit(kv_target, body := cacheable_body(kv_target))
    hits = last_hit_by_cache(kv_target, _in_turn(body, body | {"prompt_logprobs": 1}))
    assert not any(hits.values()), _reused(kv_case, hits, "a request for prompt logprobs")


@applies_to(
    lambda case: case.deployment.offload or (case.api != "completions" and case.deployment.prefix_caching)
)
def test_salts_isolate_in_every_cache(kv_case: Case, kv_target: Target, kv_requests: list[Document]) -> None:
    """What is cached under one cache_salt is cold under another, also in the CPU tier and over a chat API."""
    body = cacheable_body(kv_target) if kv_case.api == "completions" else kv_requests[0]
    hits = last_hit_by_cache(kv_target, lambda: ((body, new_salt()) for _ in range(2)))
    assert not any(hits.values()), _reused(kv_case, hits, "one salt another's")


@needs(Capability.RESET)
@applies_to(lambda case: case.deployment.offload)
def test_a_full_reset_empties_the_cpu_tier(kv_case: Case, kv_target: Target) -> None:
    """A plain reset empties only vLLM's own cache. With reset_external=true, the CPU tier is cold too."""
    _require_a_repeat_to_hit(kv_target, body := cacheable_body(kv_target))

    def requests() -> Sent:
        yield body, (salt := new_salt())
        kv_target.reset(with_tiers=True)
        yield body, salt

    hits = last_hit_by_cache(kv_target, requests)
    assert not any(hits.values()), _reused(kv_case, hits, "a request after a full reset")
