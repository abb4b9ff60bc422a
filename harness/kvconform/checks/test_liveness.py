"""The cache works at all. This needs neither an estimate nor a second release."""

from collections.abc import Iterator, Sequence

import numpy as np

from kvconform.cases.case import Case
from kvconform.cases.live import pinned_ranks
from kvconform.checks.marks import applies_to
from kvconform.checks.messages import problems_in
from kvconform.estimates.floor import own_floor, tier_floor
from kvconform.layout import Layout
from kvconform.measuring.needs import require, require_hits
from kvconform.measuring.observation import Observation
from kvconform.measuring.passes import send_in_turn
from kvconform.measuring.probes import longest_prompt
from kvconform.targets.bodies import probe_body
from kvconform.targets.target import Capability, Target
from kvconform.traces.trace import Request, Trace, build_trace

_LEAST_SHARE = 0.6  # docs/cache-models.md has what working releases reach
_PROBED_BLOCKS = (3, 5)
_FIRST_VARIANT = 50  # apart from other probes, which an engine that ignores salts would find cached


def shortfalls(what: str, trace: Trace, hits: Sequence[int], layout: Layout) -> Iterator[str]:
    own, in_tiers = own_floor(trace, layout), tier_floor(trace, layout)
    for cache, floor in (("the cache", own), ("only its second tier", in_tiers * (in_tiers > own))):
        given = np.minimum(hits, floor)
        if given.sum() < _LEAST_SHARE * floor.sum():
            yield (
                f"{what} reused {given.sum():,} of the {floor.sum():,} repeated tokens that {cache} has room "
                f"for. {np.count_nonzero((floor > 0) & (given == 0))} of {np.count_nonzero(floor)} repeats "
                "hit nothing."
            )


def _in_the_case(case: Case, trace: Trace, observed: Observation, target: Target) -> Iterator[str]:
    if case.is_balanced or (target.layout.unknowns and not target.is_ours):
        return  # which cache a request met, or how much that holds, is not known
    if any(
        seen < sent for (seen, _), (sent, _) in zip(observed.token_counts, trace.token_counts, strict=True)
    ):
        return  # the server rendered less than the case repeats, which other checks report
    hits, ranks = observed.per_request, pinned_ranks(case, trace)
    for rank in np.unique(ranks):
        sent = np.flatnonzero(ranks == rank)
        what = f"its requests to rank {rank}" if case.deployment.dp > 1 else "its requests"
        yield from shortfalls(what, trace.select(sent), [hits[index] for index in sent], target.layout)


def _in_a_probe(target: Target) -> Iterator[str]:
    """So that a dead cache also fails a case that has no repeats with room of its own."""
    size = target.layout.largest_unit
    lengths = [min(blocks * size + size // 2, longest_prompt(target, 1)) for blocks in _PROBED_BLOCKS]
    twice = [(variant, length) for variant, length in enumerate(lengths, _FIRST_VARIANT) for _ in range(2)]
    observed = send_in_turn(target, [probe_body(length, variant) for variant, length in twice])
    require_hits(target, observed)
    requests = [Request(0, length, 1, [variant] * -(-length // size)) for variant, length in twice]
    sent = build_trace(requests, size)
    yield from shortfalls("prompts that were sent twice", sent, observed.per_request, target.layout)


@applies_to(lambda case: case.deployment.prefix_caching or case.deployment.tier)
def test_repeats_that_have_room_hit(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_observed: Observation
) -> None:
    """A repeated prompt that has room hits about as much as the layout allows."""
    if not kv_target.tier:
        require(kv_target, Capability.PREFIX_CACHING)
    problems = [*_in_the_case(kv_case, kv_trace, kv_observed, kv_target), *_in_a_probe(kv_target)]
    assert not problems, problems_in(kv_case, problems)
