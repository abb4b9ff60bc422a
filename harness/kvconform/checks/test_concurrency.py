"""Requests that overlap and run out of room. Their order is unknown, so these rules hold for any."""

import pytest

from kvconform.cases.case import Case
from kvconform.checks import helpers
from kvconform.checks.helpers import applies_to, require
from kvconform.engines.engine import Engine
from kvconform.engines.runs import Run
from kvconform.estimates.bounds import hit_bounds
from kvconform.traces.trace import Trace

pytestmark = [pytest.mark.live, applies_to(lambda case: "concurrency" in case.spec and not case.lmcache)]


def test_concurrent_hits_stay_within_bounds(
    case: Case, trace: Trace, engine: Engine, crowded_run: Run
) -> None:
    """Each request hits what all of them share and at most what any other has; no block is new twice over."""
    hits, geometry = helpers.reported_hits(engine, crowded_run), engine.geometry
    bounds = hit_bounds(trace, geometry.block_size, geometry.prefix_caching)
    for index, (least, hit, most) in enumerate(zip(bounds.least, hits, bounds.most, strict=True)):
        if not least <= hit <= most:
            require(case.id, [f"request {index} reused {hit}, outside {least} to {most}"])
    if sum(hits) > bounds.total:
        require(case.id, [f"the hits add up to {sum(hits)}, and no order gives over {bounds.total}"])


def test_preempted_requests_complete(case: Case, trace: Trace, crowded_run: Run) -> None:
    """A request that was preempted still ends with its own prompt and completion lengths."""
    require(
        case.id,
        helpers.token_count_problems(
            crowded_run, trace.input_lengths.tolist(), trace.output_lengths.tolist()
        ),
    )


def test_usage_counts_only_first_starts(case: Case, engine: Engine, crowded_run: Run) -> None:
    """What a request finds cached when it starts again after a preemption is not in its cached_tokens."""
    require(case.id, helpers.first_start_problems(engine, crowded_run))


def test_counters_count_each_request_once(case: Case, engine: Engine, crowded_run: Run) -> None:
    """Neither waiting for room nor being preempted adds to the prefix-cache counters."""
    require(case.id, helpers.local_counter_problems(engine, crowded_run))
