"""These checks read the engine's KV events, as a KV-aware router does."""

from collections import defaultdict
from collections.abc import Iterator

import pytest

from kvconform.cases.case import Case
from kvconform.cases.request_bodies import pinned_ranks
from kvconform.checks.marks import applies_to, has_in_process_connector
from kvconform.checks.messages import describe_problems, describe_unequal_hits
from kvconform.engines.events.wire import BlockStored
from kvconform.engines.target import Target
from kvconform.errors import BeyondLimit, SetupFailure
from kvconform.measuring.event_mirror import EventMirror, why_no_mirror
from kvconform.measuring.events import ObservedEvents
from kvconform.models.tokenizer import Tokens
from kvconform.releases import ONCE_FOR_ALL_COPIES, ONCE_FOR_EACH_COPY, removal_rule
from kvconform.support.wording import count_text
from kvconform.traces.trace import Trace

pytestmark = applies_to(lambda case: case.deployment.publishes_events and case.deployment.prefix_caching)


def _prompt_tokens(published: ObservedEvents, encoded: list[Tokens]) -> list[list[int]]:
    """Return each prompt's tokens, as the server reported them or else as kvconform tokenized them.

    A server reports the tokens of chat requests. test_server_renders_as_we_do checks those.
    """
    pairs = zip(published.observed.prompt_ids, encoded, strict=True)
    return [reported or tokenized.tolist() for reported, tokenized in pairs]


def _stored_events(published: ObservedEvents) -> Iterator[tuple[int, BlockStored, EventMirror]]:
    """Yield each BlockStored event with its request's index, and its rank's cache mirror just before it."""
    mirrors: dict[int, EventMirror] = defaultdict(EventMirror)
    has_stored = False
    for index, batches in enumerate(published.batches):
        for batch in batches:
            for event in batch.events:
                if isinstance(event, BlockStored):
                    has_stored = True
                    yield index, event, mirrors[batch.rank]
                mirrors[batch.rank].apply(event)
    if not has_stored:
        raise SetupFailure(
            "the engine published no BlockStored event during the whole case. "
            "Check that the case has prompts of at least one block."
        )


def _predicted_hits(
    case: Case, trace: Trace, encoded: list[Tokens], target: Target, published: ObservedEvents
) -> tuple[list[int], list[int]]:
    """Predict each request's hit from the KV events that came before it.

    The first list is for a router that counts the copies of each block hash. The second is for a router that
    forgets a hash at its first removal.
    """
    if reason := why_no_mirror(target.layout):
        raise BeyondLimit(f"kvconform cannot mirror this cache from its KV events, because {reason}")
    prompts = _prompt_tokens(published, encoded)
    ranks = pinned_ranks(case, trace).tolist()

    def hits(counts_copies: bool) -> Iterator[int]:
        mirrors: dict[int, EventMirror] = defaultdict(lambda: EventMirror(counts_copies))
        for prompt, rank, batches in zip(prompts, ranks, published.batches, strict=True):
            yield mirrors[rank].predict_hit(prompt, target.layout)
            for batch in batches:
                for event in batch.events:
                    mirrors[batch.rank].apply(event)

    return list(hits(counts_copies=True)), list(hits(counts_copies=False))


@pytest.mark.compares_hits
@applies_to(lambda case: not case.uses_dp_balancer)
def test_events_predict_each_hit(
    kv_case: Case, kv_trace: Trace, kv_encoded: list[Tokens], kv_target: Target, kv_published: ObservedEvents
) -> None:
    """A mirror of the GPU's cache, built only from the KV events, predicts each request's hit.

    The mirror follows the release's rule for reporting the removal of a block that is cached twice.
    """
    hits_counting_copies, hits_ignoring_copies = _predicted_hits(
        kv_case, kv_trace, kv_encoded, kv_target, kv_published
    )
    found = kv_published.observed.local
    by_rule = {ONCE_FOR_EACH_COPY: hits_counting_copies, ONCE_FOR_ALL_COPIES: hits_ignoring_copies}
    rule = removal_rule(kv_target.version)
    if not rule:
        # A release that is newer than kvconform may follow either rule. The gate reports a change of rule.
        rule = ONCE_FOR_ALL_COPIES if found == hits_ignoring_copies else ONCE_FOR_EACH_COPY
    expected = by_rule[rule]
    hint = next((f" All fit the rule that {name}." for name, hits in by_rule.items() if hits == found), "")
    assert found == expected, (
        describe_unequal_hits(kv_case, kv_trace, "vLLM reused", found, expected, "its KV events predict")
        + hint
    )


@applies_to(lambda case: not case.uses_dp_balancer)
def test_a_removed_block_is_gone(
    kv_case: Case, kv_trace: Trace, kv_encoded: list[Tokens], kv_target: Target, kv_published: ObservedEvents
) -> None:
    """No request hits a full-attention block after the KV events have reported the removal of all its copies.

    With `expect.final_removals`, which is for a router that does not count copies, the first removal counts.
    """
    layout = kv_target.layout
    is_final = kv_case.expect.final_removals
    mirrors: dict[int, EventMirror] = defaultdict(lambda: EventMirror(counts_copies=not is_final))
    ranks = pinned_ranks(kv_case, kv_trace).tolist()
    requests = zip(_prompt_tokens(kv_published, kv_encoded), ranks, kv_published.observed.local, strict=True)
    problems = []
    for index, (prompt, rank, hit) in enumerate(requests):
        if removed := mirrors[rank].removed_tokens(prompt[:hit], layout):
            problems.append(
                f"request {index} hit {removed} tokens whose removal had been announced in a KV event"
            )
        for batch in kv_published.batches[index]:
            for event in batch.events:
                mirrors[batch.rank].apply(event)
    second_copy = (
        "If the engine had a second copy of those blocks, make your router count the copies of each block "
        "hash, and then remove `expect.final_removals` from the case."
    )
    assert not problems, describe_problems(kv_case, problems, second_copy if is_final else "")


def _expects_connector_events(case: Case) -> bool:
    """Return whether the case's KV connector should publish KV events.

    LMCache has a separate switch for them.
    """
    is_off = dict(case.deployment.env).get("LMCACHE_ENABLE_KV_EVENTS", "0").lower() in ("0", "false")
    return has_in_process_connector(case) and not (case.deployment.needs_lmcache and is_off)


@applies_to(_expects_connector_events)
def test_a_tier_announces_its_blocks(kv_case: Case, kv_published: ObservedEvents) -> None:
    """A KV connector in the engine's process publishes KV events for stored blocks before it supplies a hit.

    LMCache is checked only if `LMCACHE_ENABLE_KV_EVENTS` is set.
    """
    fetching_requests = [request.index for request in kv_published.observed.requests if request.external_hit]
    if not fetching_requests:
        raise BeyondLimit(
            f"{kv_case.id} fetched nothing through its KV connector. "
            "Give it repeated prompts that no longer fit in the GPU's cache."
        )
    earlier = [batch for batches in kv_published.batches[: fetching_requests[0] + 1] for batch in batches]
    assert any(batch.blocks_stored_in_tiers for batch in earlier), (
        f"{kv_case.id}, request {fetching_requests[0]} got a hit through the KV connector, which had "
        f"announced no block in the KV events"
    )


def test_event_parents_were_announced(kv_case: Case, kv_published: ObservedEvents) -> None:
    """The parent block that a BlockStored event names was stored by an earlier event."""
    orphans = [
        f"request {index}: a BlockStored event for {count_text(len(event.block_hashes), 'block')} "
        "names a parent block "
        "that was never announced before it"
        for index, event, mirror in _stored_events(kv_published)
        if event.parent_block_hash is not None and not mirror.was_announced(event.parent_block_hash)
    ]
    assert not orphans, describe_problems(kv_case, orphans)


def test_event_tokens_are_the_requests(
    kv_case: Case, kv_encoded: list[Tokens], kv_published: ObservedEvents
) -> None:
    """A BlockStored event has tokens for all its blocks, which match the prompt after the parent block."""
    prompts = _prompt_tokens(kv_published, kv_encoded)
    problems = []
    for index, event, mirror in _stored_events(kv_published):
        start = mirror.end_of(event.parent_block_hash)
        tokens = event.token_ids
        if not event.has_tokens_for_each_block:
            problems.append(
                f"request {index}: an event has {len(tokens)} tokens "
                f"for {count_text(len(event.block_hashes), 'block')} of "
                f"{event.block_size}, so a router cannot match its token_ids to its block_hashes"
            )
        elif start is not None:
            sent = prompts[index][start : start + len(tokens)]
            if sent != tokens[: len(sent)]:
                problems.append(
                    f"request {index}: a BlockStored event's token_ids differ from the prompt's tokens "
                    f"that start at position {start}"
                )
    assert not problems, describe_problems(kv_case, problems)
