"""The rules under load. They hold for any release, whatever it chooses to keep, evict or preempt."""

from collections.abc import Iterator

import pytest

from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to
from kvconform.measuring.load import LoadEvidence
from kvconform.measuring.load_shrinking import Breach
from kvconform.measuring.needs import require_an_end, require_shadow_kv_under_load
from kvconform.models.shape import unusual_layers
from kvconform.targets.clocked import Run
from kvconform.traces.trace import Trace

_BLOCKS_THAT_ANY_CACHE_HITS = 3  # one may be recomputed for the last token, and one for a draft model
# What a request reused has no one meaning once it is aborted, or its cache is reset under it.
_undisturbed = applies_to(lambda case: case.load and not case.load.hostile)
_with_a_tier = applies_to(lambda case: case.deployment.tier)


@pytest.mark.compares_hits
def test_every_request_ends_under_load(kv_breach: Breach) -> None:
    """vLLM neither crashes nor stalls, and each request gets its tokens, unless we cut it short."""

    def problems(run: Run, trace: Trace) -> Iterator[str]:
        if run.fault:
            yield run.fault
            return
        for row in run.all_rows:
            may_fail = row.cut_short_by == "error" and any(core.failed_loads for core in run.cores)
            if row.output_tokens != row.asked_tokens and row.cut_short_by != "abort" and not may_fail:
                yield f"request {row.index} ended with {row.output_tokens} of its {row.asked_tokens} tokens"

    assert not (breach := kv_breach(problems)), breach


@pytest.mark.compares_hits
def test_no_hit_exceeds_what_was_computed(kv_load: LoadEvidence, kv_breach: Breach) -> None:
    """At each start, a request reuses only a prefix that its own engine has computed by that step."""

    def problems(run: Run, trace: Trace) -> Iterator[str]:
        for row in run.all_rows:
            if row.overreach:
                yield f"request {row.index} reused {row.overreach} tokens that nothing had computed"

    assert not (breach := kv_breach(problems)), breach
    require_an_end(kv_load.runs)


@_undisturbed
@applies_to(lambda case: not unusual_layers(case.profile.config))
def test_a_cache_with_room_hits_under_load(kv_load: LoadEvidence, kv_breach: Breach) -> None:
    """Before the cache first fills, some request reuses what was computed. With caching off, none does."""
    layout = kv_load.target.layout
    least = _BLOCKS_THAT_ANY_CACHE_HITS * layout.block_size

    def problems(run: Run, trace: Trace) -> Iterator[str]:
        offered = [row for row in run.all_rows if row.on_offer >= least]
        if layout.prefix_caching and offered and not any(row.hit for row in offered):
            yield f"request {offered[0].index} could reuse {offered[0].on_offer} tokens, and none such hit"
        if not (layout.prefix_caching or layout.tiers) and any(row.hit for row in run.all_rows):
            yield "requests hit, though caching is off"

    assert not (breach := kv_breach(problems)), breach
    require_an_end(kv_load.runs)


@_undisturbed
def test_usage_has_the_true_hits_under_load(kv_load: LoadEvidence, kv_breach: Breach) -> None:
    """Each request's `cached_tokens` is what the worker was spared at its first start."""
    require_an_end(kv_load.runs)

    def problems(run: Run, trace: Trace) -> Iterator[str]:
        for row in run.all_rows:
            if row.end_s is not None and (row.reported_hit or 0) != row.hit:
                yield f"request {row.index} reused {row.hit} tokens, and reports {row.reported_hit}"

    assert not (breach := kv_breach(problems)), breach


@_undisturbed
def test_counters_add_up_under_load(kv_load: LoadEvidence, kv_breach: Breach) -> None:
    """Each engine's counters of queries and of hits are the sums over the requests that it got."""
    require_an_end(kv_load.runs)
    is_counting = kv_load.target.layout.prefix_caching

    def problems(run: Run, trace: Trace) -> Iterator[str]:
        for number, core in enumerate([] if run.fault else run.cores):
            rows = [row for row in run.all_rows if row.core == number]
            sent, hit = sum(row.prompt_tokens for row in rows), sum(row.hit for row in rows)
            if is_counting and core.queried_tokens != sent:
                yield f"engine {number} counts {core.queried_tokens:,} tokens queried, and was sent {sent:,}"
            if core.hit_tokens != hit:
                yield f"engine {number} counts {core.hit_tokens:,} tokens hit, and its requests hit {hit:,}"

    assert not (breach := kv_breach(problems)), breach


def test_an_idle_engine_holds_no_block(kv_load: LoadEvidence, kv_breach: Breach) -> None:
    """Whenever an engine has no request, as at the end, all its blocks are free."""

    def problems(run: Run, trace: Trace) -> Iterator[str]:
        for number, core in enumerate(run.cores):
            if core.held_when_idle:
                yield f"engine {number} held {core.held_when_idle:.2%} of its blocks with no request"

    assert not (breach := kv_breach(problems)), breach
    require_an_end(kv_load.runs)


@_with_a_tier
def test_an_idle_tier_holds_no_lock(kv_load: LoadEvidence, kv_breach: Breach) -> None:
    """Once every request has ended and every copy is reported, the tier can evict all that it has."""

    def problems(run: Run, trace: Trace) -> Iterator[str]:
        for number, core in enumerate(run.cores):
            if core.locks:
                yield f"the tier of engine {number} has {core.locks} entries locked at the end"

    assert not (breach := kv_breach(problems)), breach
    require_an_end(kv_load.runs)


@_with_a_tier
def test_no_counter_goes_down(kv_load: LoadEvidence, kv_breach: Breach) -> None:
    """No step and no request adds a negative number to a counter, which would end the API server."""

    def problems(run: Run, trace: Trace) -> Iterator[str]:
        yield from filter(None, (core.negative_counter for core in run.cores))

    assert not (breach := kv_breach(problems)), breach
    require_an_end(kv_load.runs)


def test_kv_stays_true_under_load(kv_load: LoadEvidence, kv_breach: Breach) -> None:
    """Each slot that a request reads holds KV that was computed, and for its own prefix."""

    def problems(run: Run, trace: Trace) -> Iterator[str]:
        for row in run.all_rows:
            if row.wrong_kv:
                yield f"request {row.index} read missing or foreign KV for {row.wrong_kv} tokens"

    assert not (breach := kv_breach(problems)), breach
    require_shadow_kv_under_load(kv_load.target, kv_load.runs)


@applies_to(lambda case: case.expect.min_hit_rate is not None)
def test_hit_rate_under_load_is_at_least_the_minimum(kv_case: Case, kv_load: LoadEvidence) -> None:
    """The share of the prompt tokens that were reused is at least `expect.min_hit_rate`."""
    require_an_end(kv_load.runs)
    rows, least = kv_load.counted(kv_load.runs[0]), kv_case.expect.min_hit_rate or 0
    rate = sum(row.hit for row in rows) / sum(kv_load.trace.input_lengths[row.index] for row in rows)
    assert rate >= least, f"{kv_case.id}, its hit rate is {rate:.4f}, under the min_hit_rate of {least}."
