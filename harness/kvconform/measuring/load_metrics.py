"""From the runs of a load to its figures."""

from pathlib import Path

import numpy as np

from kvconform.cases.keys import FileSource, TraceKeys, WindowKey
from kvconform.cases.prepared import PreparedCase
from kvconform.deployments.deployment import Deployment, GuessedCache
from kvconform.engines.simulator import SimulatedRun, Simulator
from kvconform.flags.masking import masked
from kvconform.records.load import DecodePool, LoadMetrics, LoadRecord, SentRequests, Timeline, UserLoad
from kvconform.traces.trace import Floats, Trace
from kvconform.weightless.protocol import RequestResult, RunResult

_FEWEST_FOR_A_TREND = 8
_LEAST_GROWTH_S, _LEAST_GROWTH_SHARE = 1.0, 0.01
_HIT_WINDOWS = 20
_FULL_SHARE = 0.95  # the worker never sees some blocks, such as those of an aborted fetch


def load_record(prepared: PreparedCase, target: Simulator, runs: list[SimulatedRun]) -> LoadRecord:
    served, load, trace = target.started_as, prepared.case.load, prepared.trace
    assert load
    gpus = served.gpus * served.dp * (load.replicas + load.prefill_replicas)
    counted = sorted(runs[0].result.requests[load.warmup :], key=lambda one: one.index)
    sent = SentRequests(
        places=[prepared.workload.source_indices[one.index] for one in counted],
        seconds=[round(one.sent_s, 1) for one in counted],
        prompts=trace.input_lengths[[one.index for one in counted]].tolist(),
    )
    metrics = [figures(run, trace, target) for run in runs]
    return LoadRecord(load, runs[0].request.speed, gpus, metrics, timeline(runs[0].result, trace), sent)


def own_load(prepared: PreparedCase, served: Deployment) -> UserLoad | None:
    """Describe a load that has the user's log or deployment file. Return None for any other."""
    case = prepared.case
    assert case.load
    is_logged = isinstance(case.source, FileSource) and not case.source.url
    if not (is_logged or case.deployment_file):
        return None
    assert isinstance(case.requests, TraceKeys)
    places, profile, cache = prepared.workload.source_indices, case.profile, case.deployment.cache
    is_whole = case.requests.window == WindowKey() and not case.load.max_requests
    is_on_the_hub = not (profile.borrows_tokenizer or Path(profile.tokenizer).is_dir())
    return UserLoad(
        model=profile.tokenizer.rpartition("/")[2] if is_on_the_hub else profile.name,
        tp=served.gpus,
        kv_type=masked("kv_cache_dtype", served.kv_type),
        cache_origin=served.cache_origin,
        guess_end=cache.end if isinstance(cache, GuessedCache) else None,
        tier=served.tier.name if served.tier else None,
        is_logged=is_logged and not case.requests.synthesize,
        stretch=None if is_whole else (places[0] + 1, places[: case.load.max_requests][-1] + 1),
    )


def figures(run: SimulatedRun, trace: Trace, target: Simulator) -> LoadMetrics:
    result, warmup, gpus_of_an_engine = run.result, run.request.warmup, target.started_as.gpus
    rows, in_the_prefill_pool = result.requests[warmup:], result.prefill_requests[warmup:]
    prefilled, in_all_pools = in_the_prefill_pool or rows, [*rows, *in_the_prefill_pool]
    sent = np.array([row.sent_s for row in rows])
    waits = np.array([row.first_token_s or row.end_s for row in rows]) - sent
    # A last token is never computed.
    needed = sum(
        int(trace.input_lengths[row.index]) - row.hit + row.output_tokens - 1
        for row in (*result.prefill_requests, *result.requests)
    )
    usable_blocks = (target.layout.num_blocks or 0) - 1
    p50, p90 = np.percentile(waits, [50, 90]).tolist()
    return LoadMetrics(
        seed=run.request.seed,
        requests=len(rows),
        prompt_tokens=int(trace.input_lengths[[row.index for row in rows]].sum()),
        hit_tokens=sum(row.hit for row in prefilled),
        output_tokens=sum(row.output_tokens for row in rows),
        recomputed_tokens=max(sum(engine.computed_tokens for engine in result.engines) - needed, 0),
        preemptions=sum(max(row.starts - 1, 0) for row in in_all_pools),
        tier_hit_tokens=sum(row.external_hit or 0 for row in prefilled),
        disk_tokens=sum(engine.disk_tokens for engine in result.engines),
        decode_pool=_decode_pool(rows) if result.prefill_requests else None,
        seconds=max(row.end_s or 0 for row in rows) - (rows[0].sent_s if warmup else 0),
        gpu_seconds=result.busy_s * gpus_of_an_engine,
        gpu_work_seconds=result.work_s * gpus_of_an_engine,
        prefill_tokens=sum(row.prompt_tokens - row.hit + row.recomputed_tokens for row in in_all_pools),
        has_filled_a_cache=any(one.blocks_used >= _FULL_SHARE * usable_blocks for one in result.engines),
        first_token_p50_s=p50,
        first_token_p90_s=p90,
        is_overloaded=not run.request.users and keeps_growing(sent, waits),
    )


def _decode_pool(rows: list[RequestResult]) -> DecodePool:
    reported, pulled = sum(row.reported_hit or 0 for row in rows), sum(row.external_hit or 0 for row in rows)
    return DecodePool(reported - pulled, pulled, reported)


def keeps_growing(sent: Floats, waits: Floats) -> bool:
    """Whether the wait was still growing when the last requests came. A peak that drains is no overload."""
    if len(waits) < _FEWEST_FOR_A_TREND:
        return False
    first, second, third, last = (float(np.median(part)) for part in np.array_split(waits, 4))
    early, least = min(first, second), max(_LEAST_GROWTH_S, _LEAST_GROWTH_SHARE * float(np.ptp(sent)))
    return last > max(third, second, 2 * early, early + least)


def timeline(result: RunResult, trace: Trace) -> Timeline:
    seconds, usage, running, waiting = map(list, zip(*result.samples, strict=True))
    sent = np.array([row.sent_s for row in result.requests])
    hits = np.cumsum([0, *(row.hit for row in result.prefill_requests or result.requests)])
    prompts = np.cumsum([0, *trace.input_lengths[[row.index for row in result.requests]]])
    high = sent.searchsorted(seconds, "right")
    low = sent.searchsorted(np.subtract(seconds, seconds[-1] / _HIT_WINDOWS))
    windows = zip((hits[high] - hits[low]).tolist(), (prompts[high] - prompts[low]).tolist(), strict=True)
    return Timeline(
        seconds=[round(time, 3) for time in seconds],
        hit_percent=[round(100 * hit / tokens, 1) if tokens else None for hit, tokens in windows],
        cache_percent=[round(100 * share, 1) for share in usage],
        running=running,
        waiting=waiting,
    )
