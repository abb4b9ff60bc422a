"""What a target does with a case. Checks, the gate's reruns and shrinking all get it from `measure`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, overload

from kvconform.cases.live import pinned_ranks
from kvconform.cases.prepared import Prepared
from kvconform.errors import CannotJudge, Inconclusive, InputError, NoEstimate
from kvconform.estimates.estimate import IDEAL_BLOCK_SIZE, Estimate, estimate_ranks
from kvconform.estimates.ideal import ideal_hits
from kvconform.measuring import needs
from kvconform.measuring.events import Published, send_and_listen
from kvconform.measuring.latency import Replay, latency_figures
from kvconform.measuring.load import LoadEvidence, require_fit
from kvconform.measuring.observation import Observation
from kvconform.measuring.passes import send_in_turn, send_on_time, send_together
from kvconform.records.rendering import Rendering, rendering_of
from kvconform.releases import MESSAGES_TAKE_A_SALT, has_reached
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.targets.clocked import Clocked
from kvconform.targets.target import Capability, Target, out_of_reach
from kvconform.traces.trace import Trace

T = TypeVar("T")
Pace = Callable[[Sequence[Document]], Iterable[Document]]
"""Hands out a pass's requests. It may wait before each, or end the pass by raising."""


@overload
def measure(
    prepared: Prepared,
    target: Target,
    assumed_rules: str | None = None,
    speedup: float | None = None,
    pace: Pace = list,
) -> "Evidence": ...


@overload
def measure(prepared: Prepared, target: Clocked, *, pace: Pace = list) -> LoadEvidence: ...


def measure(
    prepared: Prepared,
    target: Target | Clocked,
    assumed_rules: str | None = None,
    speedup: float | None = None,
    pace: Pace = list,
) -> "Evidence | LoadEvidence":
    """Raises if the target is not what the case asks for. The two options win over the case's own."""
    if isinstance(target, Clocked):
        require_fit(prepared, target)
        # A load has no requests to hand out, so the pace is asked while it is waited for.
        return LoadEvidence(prepared, target, lambda: list(pace([{}])))
    case = prepared.case
    needs.require_deployment(target, target.started_as or case.deployment, prepared.trace, case.is_fixed)
    return Evidence(prepared, target, assumed_rules or case.assumed_rules, speedup, pace)


def _once(take: Callable[["Evidence"], T]) -> Callable[["Evidence"], T]:
    """A failure is kept too. Sending again would meet another cache, or wait again for a hung server."""
    part = take.__name__

    @functools.wraps(take)
    def remembered(evidence: "Evidence") -> T:
        if part in evidence.unmeasured:
            raise evidence.unmeasured[part]
        if part not in evidence.measured:
            try:
                evidence.measured[part] = take(evidence)
            except Exception as reason:
                evidence.unmeasured[part] = reason
                raise
        found: T = evidence.measured[part]
        return found

    return remembered


class Evidence:
    """Each part is measured when it is first asked for, so a narrow selection sends little.

    A part that cannot be measured raises its reason, whose class in errors.py says whose fault that is.
    """

    def __init__(
        self, prepared: Prepared, target: Target, assumed_rules: str | None, speedup: float | None, pace: Pace
    ) -> None:
        self.prepared, self.target, self.assumed_rules = prepared, target, assumed_rules
        self._case, self._trace, self._speedup, self._pace = prepared.case, prepared.trace, speedup, pace
        self.measured: dict[str, Any] = {}
        self.unmeasured: dict[str, Exception] = {}
        """Both are by the name of a part."""

    @property
    def rules(self) -> str:
        """The vLLM release by whose rules it is estimated."""
        return self.assumed_rules or self.target.version

    @_once
    def expected(self) -> Estimate:
        """The hits that this engine should give, for the case sent one request at a time."""
        target = self.target
        if self._case.is_balanced:
            raise NoEstimate("the balancer chooses the ranks")
        trace = self._trace if Capability.PLAYBACK in target.capabilities else self._trace.without_replies()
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

    @_once
    def ideal_hit_tokens(self) -> int:
        return int(ideal_hits(self._trace, IDEAL_BLOCK_SIZE, with_replies=True).sum())

    @_once
    def in_turn(self) -> Observation:
        """The case sent one request at a time."""
        self._start_cold_where_salts_are_ignored()
        # Some releases evict from a tier in the order of its hashes, so two runs agree only under one salt.
        salt = self._case.id if self.target.has_a_tier_in_the_engine else None
        return send_in_turn(self.target, self._pace(self.prepared.requests), salt)

    def observed(self) -> Observation:
        """The same pass, once its hits are known to be this engine's doing."""
        observed = self.in_turn()
        needs.require_hits(self.target, observed)
        # Other traffic can evict our blocks, but under our salt it can never add a hit.
        if (
            observed.had_other_traffic
            and not _agree(observed, self.expected_if_any())
            and (observed.per_request <= ideal_hits(self._trace, 1)).all()
        ):
            raise Inconclusive("other traffic may have evicted some of its hits. Run against an idle server.")
        return observed

    @_once
    def rendering(self) -> Rendering:
        served = [reply.prompt_ids for reply in self.in_turn().replies if reply.prompt_ids]
        if len(served) < len(self._trace):
            fix = "Gate the release with --vllm."
            raise out_of_reach(self.target, "its replies do not hold their prompts' tokens", fix)
        return rendering_of(self.prepared.workload.texts or [], served, self.prepared.tokenizer)

    @_once
    def lookups(self) -> Trace:
        """What the tier logged of that pass."""
        needs.require(self.target, Capability.LOOKUP_LOG)
        assert self.target.tier
        name = self.in_turn().name
        try:
            return self.target.tier.lookups(name)
        except InputError as error:
            raise out_of_reach(
                self.target, f"its lookup log cannot be read as a trace: {error}", ""
            ) from None

    @_once
    def published(self) -> Published:
        """Another such pass, with the KV events of each request."""
        needs.require(self.target, Capability.EVENTS, Capability.PREFIX_CACHING)
        self._start_cold_where_salts_are_ignored()
        return send_and_listen(self.target, self.prepared.requests)

    @_once
    def crowd(self) -> Observation:
        """The case sent at once, so that requests are preempted."""
        assert self._case.concurrency
        observed = send_together(self.target, self.prepared.bodies, self._case.concurrency)
        needs.require_quiet(self.target, observed)
        if not (observed.counters.get("preemptions") or observed.log.preempted):
            raise CannotJudge("no request was preempted. Give the case a smaller cache or longer outputs.")
        return observed

    @_once
    def replay(self) -> Replay:
        """The case sent at its own times."""
        assert self._case.latency
        speedup, arrivals = self._speedup or self._case.latency.speedup, self._trace.arrivals
        if (elapsed := arrivals - arrivals.min()).max() > limits.SECONDS * speedup:
            raise InputError(
                f"{self._case.path}: at a speed-up of {speedup:g}, "
                f"its replay is over the limit of {limits.SECONDS:,} s"
            )
        observed, timings = send_on_time(self.target, self.prepared.bodies, (elapsed / speedup).tolist())
        return Replay(observed, latency_figures(timings, speedup, self.target.weightless))

    def _start_cold_where_salts_are_ignored(self) -> None:
        if self._case.api == "messages" and not has_reached(self.target.version, MESSAGES_TAKE_A_SALT):
            needs.require(self.target, Capability.RESET)
            self.target.reset(with_tiers=self.target.has_a_tier_in_the_engine)


def _agree(observed: Observation, expected: Estimate | None) -> bool:
    if expected is None or observed.per_request != expected.per_request:
        return False
    return not observed.reports_tiers or (observed.local, observed.external) == (
        expected.local,
        expected.external,
    )
