"""The served driver, which measures a case by sending its requests to `vllm serve` over HTTP."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from kvconform.cases.prepared import PreparedCase
from kvconform.cases.request_bodies import pinned_ranks
from kvconform.engines.target import Capability, Target, missing_interface_error
from kvconform.engines.vllm.description import EngineDescription
from kvconform.errors import BeyondLimit, Inconclusive, InputError, NoEstimate
from kvconform.estimates.estimate import Estimate, estimate_ranks
from kvconform.estimates.ideal import ideal_hits
from kvconform.measuring import needs
from kvconform.measuring.events import ObservedEvents, send_and_listen
from kvconform.measuring.evidence import Evidence, Pace
from kvconform.measuring.latency import LatencyReplay, latency_metrics
from kvconform.measuring.observation import Observation, ObservationPart
from kvconform.measuring.passes import send_at_arrival_times, send_concurrently, send_sequentially
from kvconform.records.record import CaseRecord, Hits
from kvconform.records.rendering import Rendering, rendering_of
from kvconform.releases import MESSAGES_API_SALT_SINCE, has_reached
from kvconform.support import limits
from kvconform.traces.trace import Trace

T = TypeVar("T")


def _once(method: Callable[["ServedEvidence"], T]) -> Callable[["ServedEvidence"], T]:
    """Decorate a method of `ServedEvidence` so that its result or error is cached under the method's name.

    An error is cached too, because a second attempt would meet a changed cache, or wait again for a hung
    server.
    """
    name = method.__name__

    @functools.wraps(method)
    def cached_method(evidence: "ServedEvidence") -> T:
        if name in evidence._failed:
            raise evidence._failed[name]
        if name not in evidence._measured:
            try:
                evidence._measured[name] = method(evidence)
            except Exception as error:
                evidence._failed[name] = error
                raise
        result: T = evidence._measured[name]
        return result

    return cached_method


class ServedEvidence(Evidence):
    """The measurements of one case on a vLLM server.

    Each pass of requests is sent when it is first asked for, so a run that selects few checks sends little. A
    pass that cannot be sent raises an error, whose class in errors.py says who is at fault.
    """

    def __init__(
        self,
        prepared: PreparedCase,
        target: Target,
        assumed_rules: str | None = None,
        speedup: float | None = None,
        pace: Pace = list,
    ) -> None:
        """Raise an error if the server does not have the settings that the case asks for.

        `assumed_rules` and `speedup` override the values in the case file.
        """
        case = prepared.case
        needs.require_deployment(target, target.started_as or case.deployment, prepared.trace, case.is_fixed)
        self.prepared = prepared
        self.trace = prepared.trace
        self.target = target
        self.assumed_rules = assumed_rules or case.assumed_rules
        self.rules = self.assumed_rules or target.version
        self.started_as = target.started_as
        self.observations = []
        notes = list(target.notes)
        if case.deployment.flags and not target.started_by_kvconform:
            notes.append("The case's serve flags were not applied, because the server was already running.")
        self.description = EngineDescription(
            target.layout,
            [*target.flags],
            {**target.settings},
            [*target.hooks],
            target.shadow_kv_unsupported,
            notes,
        )
        self._case = case
        self._speedup = speedup
        self._pace = pace
        self._measured: dict[str, Any] = {}
        self._failed: dict[str, Exception] = {}

    @property
    def progress(self) -> int:
        failures = len(self._failed) + (1 if self.failure else 0)
        return len(self._measured) + len(self.observations) + failures

    def observe(self, seeds: int = 1, follows_kv: bool = True) -> None:
        self.observed()

    def with_driver_measurements(self, record: CaseRecord) -> CaseRecord:
        latency = self.replay().metrics if "replay" in self._measured else None
        record = replace(record, rendering=self._measured.get("rendering"), latency=latency)
        expected = self._measured.get("expected")
        if not (record.hits and expected):
            return record

        def with_estimate(hits: Hits | None, estimated: list[int] | None) -> Hits | None:
            return Hits(estimated, hits.observed) if hits else None

        return replace(
            record,
            hits=with_estimate(record.hits, expected.per_request),
            local_hits=with_estimate(record.local_hits, expected.local),
            external_hits=with_estimate(record.external_hits, expected.external),
        )

    @property
    def _played_back_trace(self) -> Trace:
        """The case's trace, with its logged replies only if a sequential pass plays them back."""
        return self.trace if Capability.PLAYBACK in self.target.capabilities else self.trace.without_replies()

    @_once
    def expected(self) -> Estimate:
        """Return the estimated hits for the case's requests, sent one at a time, or raise `NoEstimate`."""
        target = self.target
        if self._case.uses_dp_balancer:
            raise NoEstimate("vLLM's load balancer chooses the data-parallel rank of each request")
        if target.connector and self.trace.transfer_params is not None:
            raise NoEstimate("the requests have kv_transfer_params, which change what the KV connector keeps")
        trace = self._played_back_trace
        ranks = pinned_ranks(self._case, trace)
        connector_rules = target.connector.rules if target.connector else None
        try:
            return estimate_ranks(trace, ranks, target.layout, self.rules, connector_rules)
        except NoEstimate:
            raise
        except InputError as error:
            # The engine accepted this case, so the error is a limit of the cache model, and not bad input.
            raise NoEstimate(str(error).rstrip(".")) from None

    def expected_if_any(self) -> Estimate | None:
        with suppress(NoEstimate):
            return self.expected()
        return None

    def sequential_pass(
        self, background_result: Callable[[], Observation | None] = lambda: None
    ) -> Observation:
        """Return the observation of the case's requests sent one at a time, sending them on the first call.

        `background_result` may return that pass from an identical server, in which case nothing is sent.
        """
        if self.failure:
            raise self.failure
        if not self.observations:
            try:
                self.observations.append(background_result() or self._send_sequential_pass())
            except Exception as error:
                self.failure = error
                raise
        return self.observations[0]

    def _send_sequential_pass(self) -> Observation:
        self._reset_if_salts_are_ignored()
        # Some releases evict from a CPU tier in hash order, so two runs agree only if they use the same salt.
        salt = self._case.id if self.target.has_in_process_connector else None
        return send_sequentially(
            self.target, self._pace(self.prepared.requests), salt, self._played_back_trace
        )

    def observed(self) -> Observation:
        """Return the sequential pass, or raise if its hits are unknown or other traffic may have cut them."""
        observed = self.sequential_pass()
        observed.require(ObservationPart.HITS)
        # Other traffic can evict this pass's blocks, but it has another salt and so can never add a hit.
        if (
            observed.had_other_traffic
            and not _matches_estimate(observed, self.expected_if_any())
            and (observed.per_request <= ideal_hits(self.trace, 1)).all()
        ):
            raise Inconclusive(
                "the server had other traffic, which may have evicted blocks that this case would have hit. "
                "Run against an idle server."
            )
        return observed

    @_once
    def rendering(self) -> Rendering:
        """Compare the tokens that the server rendered for each chat request with kvconform's tokens."""
        server_prompts = list(filter(None, self.sequential_pass().prompt_ids))
        if len(server_prompts) < len(self.trace):
            fix = "Gate the release with --vllm."
            raise missing_interface_error(
                self.target, "the server's replies do not include prompt token ids", fix
            )
        return rendering_of(self.prepared.workload.texts or [], server_prompts, self.prepared.tokenizer)

    @_once
    def lookups(self) -> Trace:
        """Return the KV connector's lookup log for the sequential pass, read as a trace."""
        needs.require(self.target, Capability.LOOKUP_LOG)
        assert self.target.connector
        name = self.sequential_pass().pass_name
        try:
            return self.target.connector.lookups(name)
        except InputError as error:
            raise missing_interface_error(
                self.target, f"the KV connector's lookup log cannot be read as a trace: {error}", ""
            ) from None

    @_once
    def event_pass(self) -> ObservedEvents:
        """Send the case sequentially once more, and return the KV events that each request caused."""
        needs.require(self.target, Capability.EVENTS, Capability.PREFIX_CACHING)
        self._reset_if_salts_are_ignored()
        return send_and_listen(self.target, self.prepared.requests)

    @_once
    def concurrent_pass(self) -> Observation:
        """Send the case's requests concurrently, and raise `BeyondLimit` if none was preempted."""
        assert self._case.concurrency
        observed = send_concurrently(
            self.target, self.prepared.streamed_bodies, self._case.concurrency, self.trace.without_replies()
        )
        observed.require(ObservationPart.COUNTERS)
        has_restarts = any(request.starts > 1 for request in observed.requests)
        if not (observed.counters.get("preemptions") or has_restarts):
            raise BeyondLimit(
                "no request was preempted, so there is nothing to check. "
                "Give the case a smaller cache or longer outputs."
            )
        return observed

    @_once
    def replay(self) -> LatencyReplay:
        """Send the case's requests at their arrival times, and measure their latencies."""
        assert self._case.latency
        speedup = self._speedup or self._case.latency.speedup
        elapsed = self.trace.arrivals - self.trace.arrivals.min()
        if elapsed.max() > limits.SECONDS * speedup:
            raise InputError(
                f"{self._case.path}: at a speed-up of {speedup:g}, "
                f"its replay is over the limit of {limits.SECONDS:,} s. "
                "Raise --replay-speedup, or give the case fewer requests."
            )
        observed, timings = send_at_arrival_times(
            self.target, self.prepared.streamed_bodies, (elapsed / speedup).tolist(), self.trace
        )
        return LatencyReplay(observed, latency_metrics(timings, speedup, self.target.weightless))

    def _reset_if_salts_are_ignored(self) -> None:
        """Reset the cache so that a pass starts cold, if the release ignores salts over /v1/messages."""
        if self._case.api == "messages" and not has_reached(self.target.version, MESSAGES_API_SALT_SINCE):
            needs.require(self.target, Capability.RESET)
            self.target.reset(with_tiers=self.target.has_in_process_connector)


def _matches_estimate(observed: Observation, expected: Estimate | None) -> bool:
    if expected is None or observed.per_request != expected.per_request:
        return False
    if not observed.found_in_tier:
        return True
    return observed.local == expected.local and observed.found_in_tier == expected.external
