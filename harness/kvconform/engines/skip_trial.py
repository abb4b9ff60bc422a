"""Checks on a short part of a load that skipping decode steps changes no result on a release.

A release may do something in every step, which kvconform would then skip.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from msgspec import structs

from kvconform.layout import Layout
from kvconform.traces.trace import Trace
from kvconform.weightless.protocol import RunRequest, RunResult

_MAX_REQUESTS, _MAX_OUTPUT_TOKENS, _MAX_PROMPT_TOKENS = 32, 4000, 300_000
_MAX_OUTPUT_TOKENS_EACH = 500
_USERS, _BLOCKS_OF_OUTPUT = 8, 4


def is_worth_a_trial(trace: Trace, request: RunRequest) -> bool:
    """Return whether a load decodes so much that skipping steps saves more time than the trial takes."""
    return int(trace.output_lengths[: request.max_requests].sum()) > 3 * _MAX_OUTPUT_TOKENS


def trial_load(trace: Trace, request: RunRequest, layout: Layout, engines: int) -> tuple[Trace, RunRequest]:
    """Return the first requests of a load, to be sent concurrently to one engine with a small cache."""
    outputs = np.minimum(trace.output_lengths[:_MAX_REQUESTS], _MAX_OUTPUT_TOKENS_EACH)
    prompts = trace.input_lengths[:_MAX_REQUESTS]
    fits = (outputs.cumsum() <= _MAX_OUTPUT_TOKENS) & (prompts.cumsum() <= _MAX_PROMPT_TOKENS)
    count = min(max(int(fits.sum()), _USERS // 2), len(outputs))
    part = trace.select(np.arange(count))
    # One request decodes through several blocks, if any request of the load does.
    shortest = int(prompts[:count].argmin())
    room = layout.longest_request - int(prompts[shortest])
    long_output = min(_BLOCKS_OF_OUTPUT * layout.block_size, int(trace.output_lengths.max()), room)
    outputs[shortest] = max(outputs[shortest], long_output)
    # The session router takes a session's number modulo the number of replicas or ranks.
    part = replace(part, output_lengths=outputs[:count], sessions=part.sessions * engines)
    return part, structs.replace(
        request,
        users=_USERS,
        think_s=0,
        max_requests=None,
        warmup=0,
        routing="session",
        rank_routing="session",
        shrinks_cache=True,
        reports_cache=True,
    )


def first_difference(stepped: RunResult, skipped: RunResult) -> str | None:
    """Name the first result that differs between a run of every step and one that skipped steps."""
    hits = [[(one.index, one.hit, one.external_hit) for one in run.requests] for run in (stepped, skipped)]
    if hits[0] != hits[1]:
        return "the hits"
    if (stepped.requests, stepped.prefill_requests) != (skipped.requests, skipped.prefill_requests):
        return "the requests' times, preemptions or KV"
    if stepped.cache_digests != skipped.cache_digests:
        return "the contents of the cache"
    if stepped != structs.replace(skipped, skipped_steps=0):
        return "the engine's counters or cache usage"
    return None


def why_not_to_skip(run_trial: Callable[[bool], RunResult | None]) -> str | None:
    """Run the trial without and with skipping, and return what speaks against skipping, if anything.

    `run_trial` takes whether to skip, and returns None if the run did not finish.
    """
    if not (stepped := run_trial(False)):
        return "a short trial in a small cache did not finish"
    if not (skipped := run_trial(True)):
        return "a short trial did not finish when decode steps were skipped"
    if difference := first_difference(stepped, skipped):
        return f"skipping decode steps changed {difference} in a short trial"
    return None
