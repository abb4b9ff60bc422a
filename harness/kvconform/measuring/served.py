"""The served driver: a case sent to `vllm serve` over HTTP."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from kvconform.cases.prepared import PreparedCase
from kvconform.cases.request_bodies import pinned_ranks
from kvconform.engines.target import Capability, Target, out_of_reach
from kvconform.engines.vllm.description import EngineDescription
from kvconform.errors import BeyondLimit, Inconclusive, InputError, NoEstimate
from kvconform.estimates.estimate import Estimate, estimate_ranks
from kvconform.estimates.ideal import ideal_hits
from kvconform.measuring import needs
from kvconform.measuring.events import ObservedEvents, send_and_listen
from kvconform.measuring.evidence import Evidence, Pace
from kvconform.measuring.latency import LatencyReplay, latency_figures
from kvconform.measuring.observation import Observation, ObservationPart
from kvconform.measuring.passes import send_in_turn, send_on_time, send_together
from kvconform.records.record import CaseRecord, Hits
from kvconform.records.rendering import Rendering, rendering_of
from kvconform.releases import MESSAGES_TAKE_A_SALT, has_reached
from kvconform.support import limits
from kvconform.traces.trace import Trace

T = TypeVar("T")


def _once(take: Callable[["ServedEvidence"], T]) -> Callable[["ServedEvidence"], T]:
    """A failure is kept too. Sending again would meet another cache, or wait again for a hung server."""
    part = take.__name__

    @functools.wraps(take)
    def remembered(evidence: "ServedEvidence") -> T:
        if part in evidence._failed:
            raise evidence._failed[part]
        if part not in evidence._measured:
            try:
                evidence._measured[part] = take(evidence)
            except Exception as reason:
                evidence._failed[part] = reason
                raise
        found: T = evidence._measured[part]
        return found

    return remembered


class ServedEvidence(Evidence):
    """A case on a server. Each pass is sent when it is first asked for, so a narrow selection sends little.

    A pass that cannot be sent raises its reason, whose class in errors.py says whose fault that is.
    """

    def __init__(
        self,
        prepared: PreparedCase,
        target: Target,
        assumed_rules: str | None = None,
        speedup: float | None = None,
        pace: Pace = list,
    ) -> None:
        """Raises if the server is not what the case asks for. The two options win over the case's own."""
        case = prepared.case
        needs.require_deployment(target, target.started_as or case.deployment, prepared.trace, case.is_fixed)
        self.prepared, self.trace, self.target = prepared, prepared.trace, target
        self.assumed_rules = assumed_rules or case.assumed_rules
        self.rules, self.started_as = self.assumed_rules or target.version, target.started_as
        self.observations = []
        notes = list(target.notes)
        if case.deployment.flags and not target.is_ours:
            notes.append("A running server has its own flags, so the case's are not applied.")
        self.description = EngineDescription(
            target.layout, [*target.flags], {**target.settings}, [*target.hooks], target.unfollowed, notes
        )
        self._case, self._speedup, self._pace = case, speedup, pace
        self._measured: dict[str, Any] = {}
        self._failed: dict[str, Exception] = {}

    @property
    def progress(self) -> int:
        return len(self._measured) + len(self._failed) + len(self.observations) + bool(self.failure)

    def observe(self, seeds: int = 1, follows_kv: bool = True) -> None:
        self.observed()

    def with_own_measurements(self, record: CaseRecord) -> CaseRecord:
        latency = self.replay().figures if "replay" in self._measured else None
        record = replace(record, rendering=self._measured.get("rendering"), latency=latency)
        if not (record.hits and (expected := self._measured.get("expected"))):
            return record

        def beside(hits: Hits | None, estimated: list[int] | None) -> Hits | None:
            return hits and Hits(estimated, hits.observed)

        return replace(
            record,
            hits=beside(record.hits, expected.per_request),
            local_hits=beside(record.local_hits, expected.local),
            external_hits=beside(record.external_hits, expected.external),
        )

    @property
    def _as_played_back(self) -> Trace:
        """The traffic with the replies that the server gives in a sequential pass."""
        return self.trace if Capability.PLAYBACK in self.target.capabilities else self.trace.without_replies()

    @_once
    def expected(self) -> Estimate:
        """The hits that this engine should give, for the case sent one request at a time."""
        target = self.target
        if self._case.is_balanced:
            raise NoEstimate("the balancer chooses the ranks")
        trace = self._as_played_back
        ranks, tier = pinned_ranks(self._case, trace), target.tier.rules if target.tier else None
        try:
            return estimate_ranks(trace, ranks, target.layout, self.rules, tier)
        except NoEstimate:
            raise
        except InputError as error:  # the engine has started on it, so the limit is that of our model
            raise NoEstimate(str(error).rstrip(".")) from None

    def expected_if_any(self) -> Estimate | None:
        with suppress(NoEstimate):
            return self.expected()
        return None

    def in_turn(self, sent_ahead: Callable[[], Observation | None] = lambda: None) -> Observation:
        """The case sent one request at a time. `sent_ahead` may have that pass from another such server."""
        if self.failure:
            raise self.failure
        if not self.observations:
            try:
                self.observations.append(sent_ahead() or self._send_in_turn())
            except Exception as reason:
                self.failure = reason
                raise
        return self.observations[0]

    def _send_in_turn(self) -> Observation:
        self._start_cold_where_salts_are_ignored()
        # Some releases evict from a tier in the order of its hashes, so two runs agree only under one salt.
        salt = self._case.id if self.target.has_a_tier_in_the_engine else None
        return send_in_turn(self.target, self._pace(self.prepared.requests), salt, self._as_played_back)

    def observed(self) -> Observation:
        """The same pass, once its hits are known to be this engine's doing."""
        observed = self.in_turn()
        observed.require(ObservationPart.HITS)
        # Other traffic can evict our blocks, but under our salt it can never add a hit.
        if (
            observed.had_other_traffic
            and not _agree(observed, self.expected_if_any())
            and (observed.per_request <= ideal_hits(self.trace, 1)).all()
        ):
            raise Inconclusive("other traffic may have evicted some of its hits. Run against an idle server.")
        return observed

    @_once
    def rendering(self) -> Rendering:
        served = list(filter(None, self.in_turn().prompt_ids))
        if len(served) < len(self.trace):
            fix = "Gate the release with --vllm."
            raise out_of_reach(self.target, "its replies do not hold their prompts' tokens", fix)
        return rendering_of(self.prepared.workload.texts or [], served, self.prepared.tokenizer)

    @_once
    def lookups(self) -> Trace:
        """What the tier logged of that pass."""
        needs.require(self.target, Capability.LOOKUP_LOG)
        assert self.target.tier
        name = self.in_turn().pass_name
        try:
            return self.target.tier.lookups(name)
        except InputError as error:
            raise out_of_reach(
                self.target, f"its lookup log cannot be read as a trace: {error}", ""
            ) from None

    @_once
    def published(self) -> ObservedEvents:
        """Another such pass, with the KV events of each request."""
        needs.require(self.target, Capability.EVENTS, Capability.PREFIX_CACHING)
        self._start_cold_where_salts_are_ignored()
        return send_and_listen(self.target, self.prepared.requests)

    @_once
    def crowd(self) -> Observation:
        """The case sent at once, so that requests are preempted."""
        assert self._case.concurrency
        observed = send_together(
            self.target, self.prepared.bodies, self._case.concurrency, self.trace.without_replies()
        )
        observed.require(ObservationPart.COUNTERS)
        if not (observed.counters.get("preemptions") or any(one.starts > 1 for one in observed.requests)):
            raise BeyondLimit("no request was preempted. Give the case a smaller cache or longer outputs.")
        return observed

    @_once
    def replay(self) -> LatencyReplay:
        """The case sent at its own times."""
        assert self._case.latency
        speedup, arrivals = self._speedup or self._case.latency.speedup, self.trace.arrivals
        if (elapsed := arrivals - arrivals.min()).max() > limits.SECONDS * speedup:
            raise InputError(
                f"{self._case.path}: at a speed-up of {speedup:g}, "
                f"its replay is over the limit of {limits.SECONDS:,} s"
            )
        observed, timings = send_on_time(
            self.target, self.prepared.bodies, (elapsed / speedup).tolist(), self.trace
        )
        return LatencyReplay(observed, latency_figures(timings, speedup, self.target.weightless))

    def _start_cold_where_salts_are_ignored(self) -> None:
        if self._case.api == "messages" and not has_reached(self.target.version, MESSAGES_TAKE_A_SALT):
            needs.require(self.target, Capability.RESET)
            self.target.reset(with_tiers=self.target.has_a_tier_in_the_engine)


def _agree(observed: Observation, expected: Estimate | None) -> bool:
    if expected is None or observed.per_request != expected.per_request:
        return False
    return not observed.found_in_tier or (observed.local, observed.found_in_tier) == (
        expected.local,
        expected.external,
    )
