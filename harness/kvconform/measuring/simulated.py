"""The simulated driver: a case's load on the release's own engine cores, on a virtual clock."""

from dataclasses import replace
from itertools import pairwise

import msgspec
import numpy as np

from kvconform.cases.prepared import PreparedCase
from kvconform.deployments.deployment import MEMORY_FLAG, Deployment
from kvconform.deployments.step_times import default_speed, with_stated
from kvconform.engines.simulator import SimulatedRun, Simulator
from kvconform.errors import SetupFailure, Unsupported
from kvconform.estimates.production import compare_hits
from kvconform.flags.parsing import last_of, size_in
from kvconform.measuring.evidence import Evidence, Pace
from kvconform.measuring.load_metrics import load_record, own_load
from kvconform.measuring.observation import Observation, ObservationPart, why_kv_is_unchecked
from kvconform.measuring.recording import ideal_hits_of
from kvconform.records.record import CaseRecord
from kvconform.support import limits
from kvconform.support.progress import counting
from kvconform.traces.replies import with_token_paths
from kvconform.weightless.protocol import Hostile, Routing, RunRequest


class SimulatedEvidence(Evidence):
    """A case's load on started engine cores. Each seed is run when it is first asked for."""

    started_as: Deployment

    def __init__(self, prepared: PreparedCase, target: Simulator, pace: Pace = list) -> None:
        """Raises if the case's requests do not fit. `pace` is asked while a run is waited for."""
        assert prepared.case.load
        _require_fit(prepared, target)
        self.prepared, self.target, self.load, self._pace = prepared, target, prepared.case.load, pace
        self.started_as, self.rules = target.started_as, target.version
        self.trace = with_token_paths(prepared.trace, self.load.replies == "reused")
        self.speed = with_stated(default_speed(target.started_as), self.load.speed)
        self.description = target.description
        if not (self.started_as.num_blocks or last_of(self.started_as.flags, MEMORY_FLAG)):
            note = (
                f"No cache size is given, so each engine has {self.started_as.cache_tokens:,} tokens. "
                f"Give yours as {MEMORY_FLAG}, engine.num_blocks or engine.cache."
            )
            self.description = replace(self.description, notes=[*self.description.notes, note])
        self.observations = []
        self.runs: list[SimulatedRun] = []
        """The run behind each observation."""

    @property
    def progress(self) -> int:
        return len(self.runs) + bool(self.failure)

    def observe(self, seeds: int = 1, follows_kv: bool = True) -> None:
        """Run the case's seed and those after it, until one does not end.

        The shadow KV follows the first seed, and under fault injection every seed.
        """
        faults = self.load.hostile
        try:
            for done in range(seeds):
                label = f"run {done + 1} of {seeds} at" if seeds > 1 else "at"
                is_followed = follows_kv and bool(self.load.hostile or not done)
                self._keep(run := self._run(label, self.prepared.case.seed + done, faults, is_followed))
                if run.fault and faults and not run.has_hung:
                    self._go_past_its_fault(label, run)
                if self.runs[-1].fault:
                    break
                faults = self.runs[-1].request.faults
        except Exception as reason:
            self.failure = reason
            raise

    def run_seed(self, offset: int, follows_kv: bool = False) -> SimulatedRun:
        """Run the seed that comes `offset` after the case's. The run is not added to `runs`."""
        return self._run("at", self.prepared.case.seed + offset, self.load.hostile, follows_kv)

    def observation_of(self, run: SimulatedRun) -> Observation:
        request, result, tier = run.request, run.result, self.started_as.tier
        name = f"seed {request.seed}"
        if spared := [kind for kind in self.load.hostile if kind not in request.faults]:
            name += f" without {' and '.join(spared)}"
        return Observation(
            layout=self.target.layout,
            requests=result.requests,
            prefill_requests=result.prefill_requests,
            engines=result.engines,
            per_request=[one.hit for one in result.prefill_requests or result.requests],
            unmeasured=self._reasons(run),
            fault=run.fault,
            sent=self.trace,
            run_name=name,
            warmup=request.warmup,
            is_sequential=not (tier or run.fault)
            and all((one.end_s or np.inf) <= later.sent_s for one, later in pairwise(result.requests)),
            has_injected_faults=bool(request.faults),
            tier_counts_the_last_token=tier is not None and tier.counts_the_last_token,
        )

    def with_own_measurements(self, record: CaseRecord) -> CaseRecord:
        if self.load.hostile:
            return record
        record = msgspec.structs.replace(record, own=own_load(self.prepared, self.started_as))
        if not record.hits:
            return record
        first, logged_hits = self.observations[0], None
        if not self.prepared.case.variation and self.load.speedup == 1:  # as it was in production
            counted = self.trace.select(np.array(list(first.counted_hits)))
            logged_hits = compare_hits(
                counted, np.array(record.hits.observed), ideal_hits_of(first, self.trace)
            )
        load = load_record(self.prepared, self.target, self.runs)
        return msgspec.structs.replace(record, logged_hits=logged_hits, load=load)

    def _reasons(self, run: SimulatedRun) -> dict[ObservationPart, Exception]:
        reasons: dict[ObservationPart, Exception] = {}
        if run.fault:
            reasons[ObservationPart.END] = Unsupported(
                "the load did not run to its end, which test_every_request_ends_under_load tells of"
            )
        stopped_by = next(filter(None, (one.why_kv_is_unchecked for one in run.result.engines)), None)
        if reason := why_kv_is_unchecked(self.description.unfollowed, stopped_by):
            reasons[ObservationPart.KV] = reason
        elif not run.request.follows_kv:
            reasons[ObservationPart.KV] = Unsupported("the shadow KV follows only the first seed")
        return reasons

    def _keep(self, run: SimulatedRun) -> None:
        self.runs.append(run)
        self.observations.append(self.observation_of(run))

    def _go_past_its_fault(self, label: str, run: SimulatedRun) -> None:
        """Add the run with the most injected faults that does end, since a crash hides every other fault."""
        seed, follows_kv = run.request.seed, run.request.follows_kv
        ended = self._run(label, seed, (), follows_kv)
        if ended.fault:
            return
        for kind in run.request.faults:
            if (more := (*ended.request.faults, kind)) == run.request.faults:
                break
            if not (tried := self._run(label, seed, more, follows_kv)).fault:
                ended = tried
            elif tried.fault not in (one.fault for one in self.runs):
                self._keep(tried)
        self._keep(ended)

    def _run(self, label: str, seed: int, faults: tuple[Hostile, ...], follows_kv: bool) -> SimulatedRun:
        load, layout = self.load, self.target.layout
        # A weightless engine is not given this flag, so it is read from the case.
        api_servers = last_of(self.prepared.case.deployment.flags, "--api-server-count")
        request = RunRequest(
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
            api_servers=(api_servers and size_in(api_servers, limits.REPLICAS)) or self.started_as.dp,
            speed=self.speed,
            follows_kv=follows_kv,
            capacity=layout.usable_tokens,
            block_size=layout.block_size,
        )
        with counting(label, min(len(self.trace), load.max_requests or len(self.trace))) as tell:

            def watch(ended: int) -> None:
                list(self._pace([{}]))  # a load has no requests to hand out, but the pace may still end it
                tell(ended)

            return self.target.run(self.trace, request, watch)

    def _rank_routing(self) -> Routing | None:
        """None leaves the choice to vLLM's balancer."""
        if self.load.routing and self.load.replicas == 1:
            return self.load.routing
        return None if self.prepared.case.is_balanced else "session"


def _require_fit(prepared: PreparedCase, target: Simulator) -> None:
    """A server would refuse a request that is too long. A core would wait for room without end."""
    trace, layout = prepared.trace, target.layout
    longest = int((trace.input_lengths + trace.output_lengths).max())
    most = layout.longest_request if layout.is_plain else layout.max_model_len
    if target.started_as.prefix_caching and not layout.prefix_caching:
        raise SetupFailure(f"{target.name} has turned prefix caching off")
    if most and longest > most:
        raise SetupFailure(
            f"a request of {longest:,} tokens does not fit, as {target.name} takes at most {most:,}. "
            "Give it a larger cache, or set engine.max_model_len with `over_length: drop`."
        )
