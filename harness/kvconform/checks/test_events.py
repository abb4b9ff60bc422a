"""These checks read the KV events, as a router that places requests by them does."""

from collections import defaultdict
from collections.abc import Iterator

import pytest

from kvconform.cases.case import Case
from kvconform.cases.request_bodies import pinned_ranks
from kvconform.checks.marks import applies_to, has_a_tier_in_the_engine
from kvconform.checks.messages import problems_in, unequal_hits
from kvconform.engines.events.wire import BlockStored
from kvconform.engines.target import Target
from kvconform.errors import BeyondLimit, SetupFailure
from kvconform.measuring.event_mirror import EventMirror, why_no_mirror
from kvconform.measuring.events import ObservedEvents
from kvconform.models.tokenizer import Tokens
from kvconform.releases import ONCE_FOR_ALL_COPIES, ONCE_FOR_EACH_COPY, removal_rule
from kvconform.traces.trace import Trace

pytestmark = applies_to(lambda case: case.deployment.publishes_events and case.deployment.prefix_caching)


def _prompts(published: ObservedEvents, encoded: list[Tokens]) -> list[list[int]]:
    """A chat's are the server's own, which test_server_renders_as_we_do judges."""
    served = published.observed.prompt_ids
    return [tokens or ours.tolist() for tokens, ours in zip(served, encoded, strict=True)]


def _stores(published: ObservedEvents) -> Iterator[tuple[int, BlockStored, EventMirror]]:
    """Each with its request, and with its rank's mirror as it was just before."""
    mirrors: dict[int, EventMirror] = defaultdict(EventMirror)
    has_stored = False
    for index, batches in enumerate(published.batches):
        for batch in batches:
            for event in batch.events:
                if isinstance(event, BlockStored):
                    has_stored = True
                    yield index, event, mirrors[batch.rank]
                mirrors[batch.rank].hear(event)
    if not has_stored:
        raise SetupFailure("no block of the whole case was announced")


def _predicted(
    case: Case, trace: Trace, encoded: list[Tokens], target: Target, published: ObservedEvents
) -> tuple[list[int], list[int]]:
    """Each hit, by the events before it: for a router that counts a hash's copies, and one that does not."""
    if reason := why_no_mirror(target.layout):
        raise BeyondLimit(f"kvconform cannot mirror this cache, as {reason}")
    prompts, ranks = _prompts(published, encoded), pinned_ranks(case, trace).tolist()

    def hits(counts_copies: bool) -> Iterator[int]:
        mirrors: dict[int, EventMirror] = defaultdict(lambda: EventMirror(counts_copies))
        for prompt, rank, batches in zip(prompts, ranks, published.batches, strict=True):
            yield mirrors[rank].hit(prompt, target.layout)
            for batch in batches:
                for event in batch.events:
                    mirrors[batch.rank].hear(event)

    return list(hits(counts_copies=True)), list(hits(counts_copies=False))


@pytest.mark.compares_hits
@applies_to(lambda case: not case.is_balanced)
def test_events_predict_each_hit(
    kv_case: Case, kv_trace: Trace, kv_encoded: list[Tokens], kv_target: Target, kv_published: ObservedEvents
) -> None:
    """A mirror of the GPU's cache that is built from the events alone predicts each hit.

    The mirror follows the release's rule for announcing the removal of a block that is cached twice.
    """
    counted, uncounted = _predicted(kv_case, kv_trace, kv_encoded, kv_target, kv_published)
    found, rule = kv_published.observed.local, removal_rule(kv_target.version)
    # A release that is newer than kvconform may follow either rule. The gate reports it if that changed.
    by_rule = {ONCE_FOR_EACH_COPY: counted, ONCE_FOR_ALL_COPIES: uncounted}
    expected = by_rule[rule] if rule else uncounted if found == uncounted else counted
    other = next((f" All fit the rule that {name}." for name, hits in by_rule.items() if hits == found), "")
    assert found == expected, (
        unequal_hits(kv_case, kv_trace, "against its events, vLLM found", found, expected) + other
    )


@applies_to(lambda case: case.expect.final_removals and not case.is_balanced)
def test_a_removed_block_is_gone(
    kv_case: Case, kv_trace: Trace, kv_encoded: list[Tokens], kv_target: Target, kv_published: ObservedEvents
) -> None:
    """No request hits a block after its removal was announced. The case needs `expect.final_removals`."""
    counted, uncounted = _predicted(kv_case, kv_trace, kv_encoded, kv_target, kv_published)
    problems = [
        f"request {index} hit {counted[index] - uncounted[index]} tokens whose removal had been announced"
        for index, hit in enumerate(kv_published.observed.local)
        if hit == counted[index] > uncounted[index]
    ]
    assert not problems, problems_in(kv_case, problems)


def _asks_for_a_tiers_events(case: Case) -> bool:
    """LMCache in process has a switch of its own."""
    is_off = dict(case.deployment.env).get("LMCACHE_ENABLE_KV_EVENTS", "0").lower() in ("0", "false")
    return has_a_tier_in_the_engine(case) and not (case.deployment.needs_lmcache and is_off)


@applies_to(_asks_for_a_tiers_events)
def test_a_tier_announces_its_blocks(kv_case: Case, kv_published: ObservedEvents) -> None:
    """A tier in the engine's process announces blocks before it gives a hit.

    LMCache is asked only with `LMCACHE_ENABLE_KV_EVENTS`.
    """
    loaded = [request.index for request in kv_published.observed.requests if request.external_hit]
    if not loaded:
        raise BeyondLimit(f"{kv_case.id} loaded nothing from its tier")
    earlier = [batch for batches in kv_published.batches[: loaded[0] + 1] for batch in batches]
    assert any(batch.stored_in_a_tier for batch in earlier), (
        f"{kv_case.id}, request {loaded[0]} hit in the tier, which had announced no block"
    )


def test_event_parents_were_announced(kv_case: Case, kv_published: ObservedEvents) -> None:
    """The parent that an event names is a block of an earlier event."""
    orphans = [
        f"request {index}: {len(event.block_hashes)} blocks follow one that was never announced"
        for index, event, mirror in _stores(kv_published)
        if event.parent_block_hash is not None and not mirror.was_announced(event.parent_block_hash)
    ]
    assert not orphans, problems_in(kv_case, orphans)


def test_event_tokens_are_the_requests(
    kv_case: Case, kv_encoded: list[Tokens], kv_published: ObservedEvents
) -> None:
    """An event has the tokens of each of its blocks, and they are the request's, just after the parent."""
    prompts, problems = _prompts(kv_published, kv_encoded), []
    for index, event, mirror in _stores(kv_published):
        start, tokens = mirror.end_of(event.parent_block_hash), event.token_ids
        if not event.has_tokens_for_each_block:
            blocks = f"{len(event.block_hashes)} blocks of {event.block_size}"
            problems.append(f"request {index}: an event has {len(tokens)} tokens for {blocks}")
        elif (
            start is not None and (sent := prompts[index][start : start + len(tokens)]) != tokens[: len(sent)]
        ):
            problems.append(f"request {index}: an event's tokens are not those of the prompt from {start}")
    assert not problems, problems_in(kv_case, problems)
