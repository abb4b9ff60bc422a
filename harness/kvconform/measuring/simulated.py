"""The simulated driver, which runs a case's load on a vLLM release's engine cores with a virtual clock."""

from dataclasses import replace
from itertools import pairwise

import msgspec
import numpy as np

from kvconform.cases.prepared import PreparedCase
from kvconform.deployments.deployment import MEMORY_FLAG, Deployment
from kvconform.engines.simulator import SimulatedRun, Simulator
from kvconform.engines.unfilled_runs import UnfilledRuns
from kvconform.errors import BeyondLimit, SetupFailure, Unsupported
from kvconform.estimates.production import compare_hits
from kvconform.flags.parsing import last_flag, parse_size_flag
from kvconform.measuring.evidence import Evidence, Pace
from kvconform.measuring.load_metrics import describe_user_load, load_record
from kvconform.measuring.observation import Observation, ObservationPart, why_kv_is_unchecked
from kvconform.measuring.pools import pool_model
from kvconform.measuring.recording import ideal_hits_of
from kvconform.records.record import CaseRecord
from kvconform.support import limits
from kvconform.support.progress import report_request_progress
from kvconform.traces.replies import with_token_paths
from kvconform.weightless.protocol import FaultKind, RouterSettings, Routing, RunRequest


class SimulatedEvidence(Evidence):
    """The measurements of one case's load on simulated engines. Each seed runs when first asked for."""

    started_as: Deployment

    def __init__(
        self,
        prepared: PreparedCase,
        target: Simulator,
        pace: Pace = list,
        unfilled: UnfilledRuns | None = None,
    ) -> None:
        """Raise `SetupFailure` if the case's requests do not fit, or if the engine disabled prefix caching.

        `pace` is called regularly during a run, so that it can end the run by raising. `unfilled` holds the
        runs that this case shares with the other end of its guessed cache size.
        """
        assert prepared.case.load
        _require_fit(prepared, target)
        self.prepared = prepared
        self.target = target
        self.load = prepared.case.load.at_scale()
        self._pace = pace
        self._unfilled = unfilled
        self.run_progress = ""
        """How far the current run has come, for a progress line."""
        self.started_as = target.started_as
        self.rules = target.version
        self.trace = with_token_paths(prepared.trace, self.load.replies == "reused")
        self.description = target.description
        if not (self.started_as.num_blocks or last_flag(self.started_as.flags, MEMORY_FLAG)):
            self._add_note(
                "No cache size is given, so each engine's KV cache holds "
                f"{self.started_as.cache_tokens:,} tokens. "
                f"Set your size with {MEMORY_FLAG}, engine.num_blocks or engine.cache."
            )
        if target.layout.speculative_tokens == 1 and self.load.draft_acceptance is None:
            self._add_note(
                "The single speculative token is never accepted, so speculation only costs time here. "
                "Set your acceptance rate as load.draft_acceptance."
            )
        self.observations = []
        self.runs: list[SimulatedRun] = []
        """The simulated run from which each of the `observations` was made."""

    @property
    def progress(self) -> int:
        return len(self.runs) + (1 if self.failure else 0)

    def observe(self, seeds: int = 1, follows_kv: bool = True) -> None:
        """Run the load with consecutive seeds from the case's seed on, stopping at a crash or a stall.

        The shadow KV checks the first seed, and with fault injection every seed.
        """
        faults = self.load.hostile
        try:
            for offset in range(seeds):
                label = f"run {offset + 1} of {seeds} at" if seeds > 1 else "at"
                checks_kv = follows_kv and (bool(self.load.hostile) or offset == 0)
                run = self._run(label, self.prepared.case.seed + offset, faults, checks_kv)
                self._add_run(run)
                if run.fault and faults and not run.has_hung:
                    self._rerun_with_fewer_faults(label, run)
                if self.runs[-1].fault:
                    break
                faults = self.runs[-1].request.faults
        except Exception as error:
            self.failure = error
            raise

    def run_seed(self, offset: int, follows_kv: bool = False) -> SimulatedRun:
        """Run the load with the case's seed plus `offset`. The run is not added to `runs`."""
        return self._run("at", self.prepared.case.seed + offset, self.load.hostile, follows_kv)

    def observation_of(self, run: SimulatedRun) -> Observation:
        request, result = run.request, run.result
        connector = self.started_as.connector
        name = f"seed {request.seed}"
        if omitted_faults := [kind for kind in self.load.hostile if kind not in request.faults]:
            name += f" without {' and '.join(omitted_faults)}"
        return Observation(
            layout=self.target.layout,
            requests=result.requests,
            prefill_requests=result.prefill_requests,
            engines=result.engines,
            per_request=[outcome.hit for outcome in result.prefill_requests or result.requests],
            unmeasured=self._unmeasured_parts(run),
            fault=run.fault,
            sent_trace=self.trace,
            run_name=name,
            warmup=request.warmup,
            is_sequential=not (connector or run.fault)
            and all(
                (earlier.end_s or np.inf) <= later.sent_s for earlier, later in pairwise(result.requests)
            ),
            is_tier_shared=self.load.shared_tier,
            has_injected_faults=bool(request.faults),
            connector_counts_the_last_token=connector is not None and connector.counts_the_last_token,
        )

    def with_driver_measurements(self, record: CaseRecord) -> CaseRecord:
        if self.load.hostile:
            return record
        record = msgspec.structs.replace(record, own=describe_user_load(self.prepared, self.started_as))
        if not record.hits:
            return record
        first = self.observations[0]
        logged_hits = None
        # The hits that production logged are comparable only if the load runs as it did in production.
        if not self.prepared.case.variation and self.load.speedup == 1:
            counted = self.trace.select(np.array(list(first.counted_hits)))
            logged_hits = compare_hits(
                counted, np.array(record.hits.observed), ideal_hits_of(first, self.trace)
            )
        load = load_record(self.prepared, self.target, self.runs)
        return msgspec.structs.replace(record, logged_hits=logged_hits, load=load)

    def _unmeasured_parts(self, run: SimulatedRun) -> dict[ObservationPart, Exception]:
        """Return an error for each part of the observation that this run did not measure."""
        reasons: dict[ObservationPart, Exception] = {}
        if run.fault:
            reasons[ObservationPart.END] = Unsupported(
                "the engine crashed or stalled before the load ended. "
                "See the failure of test_every_request_ends_under_load."
            )
        is_watched = all(engine.are_preemptions_watched for engine in run.result.engines)
        if not is_watched and any(
            one.starts > 1 for one in run.result.requests + run.result.prefill_requests
        ):
            reasons[ObservationPart.PREEMPTIONS] = BeyondLimit(
                "kvconform cannot watch the preemptions of a scheduler that has no _preempt_request"
            )
        stopped_by = next(filter(None, (engine.why_kv_is_unchecked for engine in run.result.engines)), None)
        if reason := why_kv_is_unchecked(self.description.shadow_kv_unsupported, stopped_by):
            reasons[ObservationPart.KV] = reason
        elif not run.request.follows_kv:
            reasons[ObservationPart.KV] = Unsupported(
                "the shadow KV checks KV contents only for the first seed"
            )
        return reasons

    def _add_run(self, run: SimulatedRun) -> None:
        self.runs.append(run)
        self.observations.append(self.observation_of(run))

    def _rerun_with_fewer_faults(self, label: str, run: SimulatedRun) -> None:
        """Rerun a crashed or stalled seed with fewer kinds of injected fault, since a crash hides other bugs.

        This adds the run with the most kinds of fault that still finishes, and any run that fails in a new
        way.
        """
        seed = run.request.seed
        follows_kv = run.request.follows_kv
        finished = self._run(label, seed, (), follows_kv)
        if finished.fault:
            return
        for kind in run.request.faults:
            faults = (*finished.request.faults, kind)
            if faults == run.request.faults:
                break
            attempt = self._run(label, seed, faults, follows_kv)
            if not attempt.fault:
                finished = attempt
            elif attempt.fault not in (earlier.fault for earlier in self.runs):
                self._add_run(attempt)
        self._add_run(finished)

    def run_request(self, seed: int, faults: tuple[FaultKind, ...], follows_kv: bool) -> RunRequest:
        """Return the request that makes the simulator run the case's load with this seed."""
        load = self.load
        layout, served = self.target.layout, self.started_as
        decode_pool = None
        if served.decode and (decode_layout := self.target.decode_layout):
            decode_pool = pool_model(served.decode, served, load, decode_layout.usable_tokens)
        # A weightless engine is not given this flag, so it is read from the case.
        count_flag = last_flag(self.prepared.case.deployment.flags, "--api-server-count")
        api_servers = parse_size_flag(count_flag, limits.REPLICAS) if count_flag else None
        return RunRequest(
            seed=seed,
            users=load.users,
            speedup=load.speedup,
            think_s=load.think_s,
            max_requests=load.max_requests,
            warmup=load.warmup,
            replicas=load.replicas,
            faults=faults,
            routing=load.routing or "round_robin",
            rank_routing=self._rank_routing(),
            api_servers=api_servers or self.started_as.dp,
            pool=pool_model(served, served, load, layout.usable_tokens),
            decode_pool=decode_pool,
            router=load.router or RouterSettings(),
            draft_acceptance=load.draft_acceptance,
            follows_kv=follows_kv,
            # A record has the causes of the first seed's misses.
            watches_lookups=seed == self.prepared.case.seed and not load.hostile,
            block_size=layout.block_size,
        )

    def _run(self, label: str, seed: int, faults: tuple[FaultKind, ...], follows_kv: bool) -> SimulatedRun:
        request, layout = self.run_request(seed, faults, follows_kv), self.target.layout
        if self._unfilled and (known := self._unfilled.find(self.trace, layout, request)):
            self._add_note(
                "The KV cache never filled at the low end of the guessed size, so the high end "
                "has the same results and was not run again."
            )
            return SimulatedRun(request, known)
        total = min(len(self.trace), self.load.max_requests or len(self.trace))
        with report_request_progress(label, total) as report_progress:

            def on_progress(finished_count: int) -> None:
                # A simulation has no request bodies, so a dummy one gives `pace` its chance to end the run.
                list(self._pace([{}]))
                self.run_progress = report_progress(finished_count)

            run = self.target.run(self.trace, request, on_progress)
        for note in self.target.notes:
            self._add_note(note)
        if self._unfilled and not run.fault:
            self._unfilled.keep(self.trace, layout, request, run.result)
        return run

    def _add_note(self, note: str) -> None:
        if note not in self.description.notes:
            self.description = replace(self.description, notes=[*self.description.notes, note])

    def _rank_routing(self) -> Routing | None:
        """Return how requests are routed to data-parallel ranks, or None to use vLLM's load balancer."""
        if self.load.routing and self.load.replicas == 1:
            return self.load.routing
        is_pinned = self.started_as.dp > 1 and not self.prepared.case.uses_dp_balancer
        return "session" if is_pinned else None


def _require_fit(prepared: PreparedCase, target: Simulator) -> None:
    """Raise `SetupFailure` if a request is too long for the engine, or the engine disabled prefix caching.

    A server would refuse such a request, but an engine core would wait forever for free blocks.
    """
    trace = prepared.trace
    layout = target.layout
    longest = int((trace.input_lengths + trace.output_lengths).max())
    lengths = (
        pool.longest_request if pool.is_plain_attention else pool.max_model_len
        for pool in filter(None, (layout, target.decode_layout))
    )
    max_tokens = min(filter(None, lengths), default=None)
    if target.started_as.prefix_caching and not layout.prefix_caching:
        raise SetupFailure(
            f"{target.name} has turned prefix caching off, although the case enables it. "
            "Check that this release supports prefix caching for this model and these flags."
        )
    if max_tokens and longest > max_tokens:
        raise SetupFailure(
            f"a request of {longest:,} tokens does not fit, "
            f"because {target.name} accepts at most {max_tokens:,}. "
            "Give the case a larger cache, or set engine.max_model_len with `over_length: drop`."
        )
