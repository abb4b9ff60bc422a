"""Sends the trials of a boundary sweep to simulated engine cores, or to the user's running server."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from kvconform.boundaries.trials import (
    CachePath,
    Trial,
    after_emptying_the_gpu,
    prompts_of,
    trace_of,
    trials_for,
)
from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.cases.rows import exact_output
from kvconform.cases.workload import Workload
from kvconform.deployments.deployment import Deployment, GuessedCache
from kvconform.engines.simulator import Simulator
from kvconform.engines.target import Capability, Target
from kvconform.layout import Layout
from kvconform.load import Load, StatedStepTimes
from kvconform.measuring.observation import Observation, ObservationPart
from kvconform.measuring.passes import send_sequentially
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.models.tokenizer import Tokenizer
from kvconform.support.documents import Document
from kvconform.support.progress import report_detail

# A running server may have other users, or no GPU, so it gets no long prompts.
_LONGEST_ON_A_RUNNING_SERVER = 2**12
_MAX_CRASHES = 3
# Copies take no time, and LMCache's server, which evicts once a second, catches up between two requests.
_PAUSE_S = 2
_INSTANT_COPIES = StatedStepTimes(tier_gb_s=1e9, disk_gb_s=1e9, peer_gb_s=1e9)


@dataclass(frozen=True)
class TrialResult:
    """A trial, with an observation of its requests alone."""

    trial: Trial
    observed: Observation


@dataclass(frozen=True)
class BoundarySweep:
    """The results of a deployment's trials."""

    layout: Layout
    results: list[TrialResult]
    runs: list[Observation]
    """The observation of each run as a whole. After a crash, the remaining trials start a new run."""
    unsent: int = 0
    """The number of trials that were left out because the engine kept crashing."""
    started_as: Deployment | None = None
    """The deployment with all its flags. None for the user's running server."""
    hang: str | None = None
    """Says that a step never ended. Such a run leaves no results, so the length that hung is unknown."""


def _one_rank(pool: Deployment) -> Deployment:
    if not pool.guess_end:
        return pool.for_bare_tokens()
    # The guess is for a rank with its share of the experts. All of them might not fit on its GPUs.
    return replace(pool.for_bare_tokens(), cache=GuessedCache("low"), external_ranks=pool.expert_ranks)


def sweep_case(case: Case) -> Case:
    """Return the case on which a case's deployment is swept: one replica, and only what affects its cache."""
    deployment = case.deployment.for_each_pool(_one_rank)
    is_disaggregated = bool(case.load and case.load.prefill_replicas)
    load = Load(users=1, think_s=_PAUSE_S, prefill_replicas=int(is_disaggregated), speed=_INSTANT_COPIES)
    return replace(case, deployment=deployment, load=load, seed=0, uses_dp_balancer=False)


def sweep_simulator(
    case: Case, tokenizer: Tokenizer, simulator: Simulator, trials: Sequence[Trial] | None = None
) -> BoundarySweep:
    """Run all trials, or the given ones, on the simulator of a `sweep_case`."""
    layout = simulator.layout
    remaining = list(trials or trials_for(layout, layout.longest_request))
    results: list[TrialResult] = []
    runs: list[Observation] = []
    while remaining and len(runs) < _MAX_CRASHES:
        trace = trace_of(remaining, layout.block_size)
        prepared = PreparedCase(case, Workload(trace, list(range(len(trace)))), tokenizer, None)
        evidence = SimulatedEvidence(prepared, simulator)
        request = structs.replace(
            evidence.run_request(0, (), follows_kv=True),
            watches_lookups=False,
            finishes_copies=True,
            empties_gpu_before=frozenset(after_emptying_the_gpu(remaining)),
        )
        with report_detail("sweeping its boundaries"):
            run = simulator.run_as_given(trace, request, lambda _: None)
        if run.has_hung:  # Each further hang would take as long as --engine-timeout.
            return BoundarySweep(layout, results, runs, len(remaining), simulator.started_as, run.fault)
        runs.append(replace(evidence.observation_of(run), run_name=""))
        sent = list(_by_trial(remaining, runs[-1]))
        results += sent
        remaining = remaining[len(sent) :]
    return BoundarySweep(layout, results, runs, len(remaining), simulator.started_as)


def sweep_server(target: Target) -> BoundarySweep:
    """Send the shorter trials to a running server. Those of the tier need permission to reset its cache."""
    layout = target.layout
    longest = max(_LONGEST_ON_A_RUNNING_SERVER, 6 * layout.largest_cache_unit)
    may_empty = Capability.RESET in target.capabilities or not layout.prefix_caching
    trials = [
        trial
        for trial in trials_for(layout, min(longest, layout.longest_request))
        if may_empty or trial.path is not CachePath.TIER
    ]
    emptied_before = set(after_emptying_the_gpu(trials)) if layout.prefix_caching else set()

    def bodies() -> Iterator[Document]:
        for index, (request, prompt) in enumerate(prompts_of(trials)):
            if index in emptied_before:
                target.reset()
            yield {"prompt": prompt.tolist()} | exact_output(request.output)

    if not trials:
        return BoundarySweep(layout, [], [])
    trace = trace_of(trials, layout.block_size).without_replies()
    observed = send_sequentially(target, bodies(), trace=trace)
    return BoundarySweep(layout, list(_by_trial(trials, observed)), [observed])


def _by_trial(trials: Sequence[Trial], run: Observation) -> Iterator[TrialResult]:
    """Yield the result of each trial that a run reached. A crash or a stall belongs to the last of them."""
    start = 0
    for trial in trials:
        stop = start + len(trial.requests)
        is_last = stop >= len(run.requests)
        requests, prefill_requests = (
            [structs.replace(result, index=result.index - start) for result in results[start:stop]]
            for results in (run.requests, run.prefill_requests)
        )
        observed = replace(
            run,
            requests=requests,
            prefill_requests=prefill_requests,
            per_request=run.per_request[start:stop],
            sent_trace=run.trace.select(np.arange(start, stop)),
            fault=run.fault if is_last else None,
            unmeasured={
                part: error
                for part, error in run.unmeasured.items()
                if is_last or part is not ObservationPart.END
            },
        )
        yield TrialResult(trial, observed)
        if is_last:
            return
        start = stop
