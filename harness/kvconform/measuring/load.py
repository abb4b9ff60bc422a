"""What a clocked target does with a case that has a load."""

from collections.abc import Callable
from functools import cached_property

from kvconform.cases.prepared import Prepared
from kvconform.deployments.deployment import QUANTIZATION_FLAG
from kvconform.deployments.speed import default_speed, with_stated
from kvconform.errors import SetupFailure
from kvconform.flags.parsing import Flag, last_of, size_in, text_of
from kvconform.load import Load, Routing, Speed
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.progress import counting
from kvconform.targets.clocked import Clocked, Row, Run
from kvconform.traces.replies import with_token_paths
from kvconform.traces.trace import Trace


class LoadEvidence:
    """Each seed is run when it is first asked for."""

    def __init__(self, prepared: Prepared, target: Clocked, keep: Callable[[], object]) -> None:
        """`keep` is called while a run is waited for, and may end it by raising."""
        assert prepared.case.load
        self.prepared, self.target, self._keep = prepared, target, keep
        self.load: Load = prepared.case.load
        self.runs: list[Run] = []
        """Those so far."""

    @cached_property
    def trace(self) -> Trace:
        """With the replies that later prompts hold."""
        return with_token_paths(self.prepared.trace, self.load.replies == "reused")

    @cached_property
    def speed(self) -> Speed:
        served = self.target.started_as
        quantization = text_of([*self._own_flags, *served.flags], QUANTIZATION_FLAG, "")
        return with_stated(default_speed(served, quantization), self.load.speed)

    @property
    def _own_flags(self) -> tuple[Flag, ...]:
        """A weightless engine is not given all of them."""
        return self.prepared.case.deployment.flags

    def repeated(self, count: int, follows_kv: bool = True) -> list[Run]:
        """With the case's seed and those after it, until one does not end. The shadow KV is for the first,
        and for all hostile ones.
        """
        while len(self.runs) < count and not (self.runs and self.runs[-1].fault):
            order = self._order(
                self.prepared.case.seed + len(self.runs),
                follows_kv and bool(self.load.hostile or not self.runs),
            )
            total = min(len(self.trace), self.load.max_requests or len(self.trace))
            label = f"run {len(self.runs) + 1} of {count} at" if count > 1 else "at"
            with counting(label, total) as tell:

                def watch(ended: int) -> None:
                    self._keep()
                    tell(ended)

                self.runs.append(self.target.run(self.trace, order, watch))
        return self.runs

    def counted(self, run: Run) -> list[Row]:
        return run.prefilled_rows[self.load.warmup :]

    def _rank_routing(self) -> Routing | None:
        """None leaves the choice to vLLM's balancer."""
        if self.load.routing and self.load.replicas == 1:
            return self.load.routing
        return None if self.prepared.case.is_balanced else "session"

    def _order(self, seed: int, follows_kv: bool) -> Document:
        load, served, layout = self.load, self.target.started_as, self.target.layout
        api_servers = last_of(self._own_flags, "--api-server-count")
        return {
            "seed": seed,
            "load": load,
            "speed": self.speed,
            "routing": load.routing or "round_robin",
            "rank_routing": self._rank_routing(),
            "api_servers": (api_servers and size_in(api_servers, limits.REPLICAS)) or served.dp,
            "in_lockstep": self.speed.experts is not None,
            "follows_kv": follows_kv,
            "capacity": layout.usable_tokens,
            "block_size": layout.block_size,
        }


def require_fit(prepared: Prepared, target: Clocked) -> None:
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
