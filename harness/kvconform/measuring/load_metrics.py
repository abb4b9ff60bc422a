"""Computes the metrics of a simulated load, such as hits, TTFT and preemptions, from its runs."""

from pathlib import Path

import numpy as np

from kvconform.cases.keys import TraceKeys, WindowKey
from kvconform.cases.prepared import PreparedCase
from kvconform.deployments.deployment import Deployment
from kvconform.engines.simulator import SimulatedRun, Simulator
from kvconform.flags.masking import mask_value
from kvconform.measuring.demand import ends_with_a_growing_queue, offered_rate, users_that_ran
from kvconform.measuring.pools import total_gpus
from kvconform.records.load import DecodePool, LoadMetrics, LoadRecord, SentRequests, Timeline, UserLoad
from kvconform.traces.trace import Floats, Trace
from kvconform.weightless.protocol import RequestResult, RunResult

_MIN_REQUESTS_FOR_A_TREND = 8
_MIN_GROWTH_S = 1.0
_MIN_GROWTH_SHARE = 0.01
# The timeline's hit rate is averaged over a moving time window of 1/20 of the run.
_TIME_WINDOWS_PER_RUN = 20
# A cache counts as full at this share, because the worker never sees some blocks, such as an aborted fetch's.
_FULL_SHARE = 0.95


def load_record(prepared: PreparedCase, target: Simulator, runs: list[SimulatedRun]) -> LoadRecord:
    """Return the stored record of a load: each run's metrics, and the first run's timeline and requests."""
    deployment = target.started_as
    load = prepared.case.load
    trace, copies = prepared.trace, prepared.workload.copies
    assert load
    gpus = total_gpus(deployment, load)
    first = runs[0].result
    prefilled = first.prefill_requests or first.requests
    counted = sorted(prefilled[runs[0].request.warmup :], key=lambda request: request.index)
    sent = SentRequests(
        places=[prepared.workload.source_indices[request.index] for request in counted],
        seconds=[round(request.sent_s, 1) for request in counted],
        prompts=trace.input_lengths[[request.index for request in counted]].tolist(),
        copies=[copies[request.index] for request in counted] if copies else [],
        engines=[request.engine or 0 for request in counted] if len(first.engines) > 1 else [],
    )
    metrics = [run_metrics(run, trace, target) for run in runs]
    return LoadRecord(load, runs[0].request.pool.speed, gpus, metrics, timeline(runs[0].result, trace), sent)


def describe_user_load(prepared: PreparedCase, deployment: Deployment) -> UserLoad | None:
    """Describe a load that is based on the user's log or deployment file. Return None for any other load."""
    case = prepared.case
    assert case.load
    if not case.is_user_load:
        return None
    assert isinstance(case.requests, TraceKeys)
    source_indices = prepared.workload.source_indices
    profile = case.profile
    uses_all_requests = case.requests.window == WindowKey() and not case.load.max_requests
    request_range = None
    if not uses_all_requests:
        sent_indices = source_indices[: case.load.at_scale().max_requests]
        request_range = (min(sent_indices) + 1, max(sent_indices) + 1)
    is_on_the_hub = not (profile.borrows_tokenizer or Path(profile.tokenizer).is_dir())
    return UserLoad(
        model=profile.tokenizer.rpartition("/")[2] if is_on_the_hub else profile.name,
        tp=deployment.gpus,
        kv_type=mask_value("kv_cache_dtype", deployment.kv_type),
        cache_origin=deployment.cache_origin,
        guess_end=case.deployment.guess_end,
        tier=deployment.connector.name if deployment.connector else None,
        is_logged=case.has_user_log and not case.requests.synthesize,
        stretch=request_range,
    )


def run_metrics(run: SimulatedRun, trace: Trace, target: Simulator) -> LoadMetrics:
    """Return the metrics of one simulated run, such as its hit tokens, preemptions and TTFT percentiles."""
    result = run.result
    warmup = run.request.warmup
    gpus_per_engine = target.started_as.engine_gpus
    requests = result.requests[warmup:]
    in_the_prefill_pool = result.prefill_requests[warmup:]
    prefilled = in_the_prefill_pool or requests
    in_all_pools = [*requests, *in_the_prefill_pool]
    sent_s = np.array([request.sent_s for request in requests])
    ttft_s = np.array([request.first_token_s or request.end_s for request in requests]) - sent_s
    # These tokens must be computed even without preemptions. The last output token's KV is never computed.
    needed_tokens = sum(
        int(trace.input_lengths[request.index]) - request.hit + request.output_tokens - 1
        for request in (*result.prefill_requests, *result.requests)
    )
    usable_blocks = (target.layout.num_blocks or 0) - 1
    # A decode pool with a cache of another size comes first among the engines.
    decode = target.started_as.decode
    sized_alike = result.engines[run.request.replicas * decode.dp if decode else 0 :]
    p50, p90 = np.percentile(ttft_s, [50, 90]).tolist()
    return LoadMetrics(
        seed=run.request.seed,
        requests=len(requests),
        prompt_tokens=int(trace.input_lengths[[request.index for request in requests]].sum()),
        hit_tokens=sum(request.hit for request in prefilled),
        output_tokens=sum(request.output_tokens for request in requests),
        recomputed_tokens=max(sum(engine.computed_tokens for engine in result.engines) - needed_tokens, 0),
        preemptions=sum(max(request.starts - 1, 0) for request in in_all_pools),
        tier_hit_tokens=sum(request.external_hit or 0 for request in prefilled),
        disk_tokens=sum(engine.disk_tokens for engine in result.engines),
        decode_pool=_decode_pool(requests) if result.prefill_requests else None,
        seconds=max(request.end_s or 0 for request in requests) - (requests[0].sent_s if warmup else 0),
        gpu_seconds=result.busy_s * gpus_per_engine,
        gpu_work_seconds=result.work_s * gpus_per_engine,
        prefill_tokens=sum(
            request.prompt_tokens - request.hit + request.recomputed_tokens for request in in_all_pools
        ),
        has_filled_a_cache=any(engine.blocks_used >= _FULL_SHARE * usable_blocks for engine in sized_alike),
        first_token_p50_s=p50,
        first_token_p90_s=p90,
        is_overloaded=not run.request.users and keeps_growing(sent_s, ttft_s),
        users=users_that_ran(run, trace),
        offered_per_s=offered_rate(run, trace),
        is_queue_growing=not run.request.users and ends_with_a_growing_queue(result.requests),
    )


def _decode_pool(requests: list[RequestResult]) -> DecodePool:
    """Return the decode pool's local hits, the tokens that it pulled, and its reported `cached_tokens`."""
    reported = sum(request.reported_hit or 0 for request in requests)
    pulled = sum(request.external_hit or 0 for request in requests)
    return DecodePool(reported - pulled, pulled, reported)


def keeps_growing(sent_s: Floats, ttft_s: Floats) -> bool:
    """Return whether TTFT was still growing when the last requests arrived, which means overload.

    A temporary peak that drains again does not count.
    """
    if len(ttft_s) < _MIN_REQUESTS_FOR_A_TREND:
        return False
    first, second, third, last = (float(np.median(quarter)) for quarter in np.array_split(ttft_s, 4))
    early = min(first, second)
    min_growth = max(_MIN_GROWTH_S, _MIN_GROWTH_SHARE * float(np.ptp(sent_s)))
    return last > max(third, second, 2 * early, early + min_growth)


def timeline(result: RunResult, trace: Trace) -> Timeline:
    """Return the hit rate, the cache usage and the numbers of running and waiting requests over time."""
    seconds, usage, running, waiting = map(list, zip(*result.samples, strict=True))
    sent_s = np.array([request.sent_s for request in result.requests])
    hits = np.cumsum([0, *(request.hit for request in result.prefill_requests or result.requests)])
    prompts = np.cumsum([0, *trace.input_lengths[[request.index for request in result.requests]]])
    high = sent_s.searchsorted(seconds, "right")
    low = sent_s.searchsorted(np.subtract(seconds, seconds[-1] / _TIME_WINDOWS_PER_RUN))
    window_totals = zip(
        (hits[high] - hits[low]).tolist(), (prompts[high] - prompts[low]).tolist(), strict=True
    )
    return Timeline(
        seconds=[round(time, 3) for time in seconds],
        hit_percent=[round(100 * hit / tokens, 1) if tokens else None for hit, tokens in window_totals],
        cache_percent=[round(100 * share, 1) for share in usage],
        running=running,
        waiting=waiting,
    )
