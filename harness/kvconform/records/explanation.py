"""Why the requests of a case or a log missed, and what the reruns with fixes measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvconform.estimates.miss_causes import MissCause, TokensByCause
from kvconform.layout import Layout
from kvconform.records.load import LoadMetrics
from kvconform.tokenization.volatile.search import VolatilePart
from kvconform.traces.trace import Floats, Ints


@dataclass(frozen=True)
class Outcome:
    """The totals of some traffic, with a fix or without."""

    prompt_tokens: int
    hit_tokens: int
    prefill_tokens: int
    ttft_p90_s: float | None = None
    """The modelled TTFT p90. None without an engine, and for an overloaded one."""
    is_overloaded: bool = False

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / self.prompt_tokens


def outcome_of(run: LoadMetrics) -> Outcome:
    ttft_s = None if run.is_overloaded else run.first_token_p90_s
    return Outcome(run.prompt_tokens, run.hit_tokens, run.prefill_tokens or 0, ttft_s, run.is_overloaded)


@dataclass(frozen=True)
class Change:
    """One change to a deployment or to its client that may win missed tokens back."""

    cause: MissCause
    text: str
    """The flag to add, or the change to make."""
    cost: str
    setting: tuple[str, str] | None
    """The change as the name and the value of --vary. None for the repair of the prompts."""


@dataclass(frozen=True)
class Fix:
    """One change, or several together, with what the same traffic gave after it."""

    changes: tuple[Change, ...]
    outcome: Outcome


@dataclass(frozen=True)
class ExplainedRequests:
    """The requests of an explanation. Each array has one entry for each request."""

    places: Ints
    """The request's index in the source."""
    prompts: Ints
    hits: Ints
    missed: TokensByCause
    matches: Ints
    """The index in the source of the earlier request that shares the longest prefix, or -1."""
    seconds: Floats | None = None
    """When the request was sent, unless the traffic has no times."""
    engines: Ints | None = None
    """The replica or rank that got the request, if there are several."""


@dataclass(frozen=True)
class Explanation:
    """The missed tokens of one case or log by cause, and the fixes that win some of them back."""

    case: str
    requests: ExplainedRequests = field(repr=False)
    outcome: Outcome
    parts: Sequence[VolatilePart] | None
    """The volatile parts of the prompts, or None if the source has no text."""
    fixes: Sequence[Fix] = ()
    """The single changes that help, the best first, and then the best combination if there is one."""
    layout: Layout | None = None
    """None if no engine ran."""
    unsure_tokens: int = 0
    notes: Sequence[str] = ()

    @property
    def missed_tokens(self) -> dict[MissCause, int]:
        return {cause: int(tokens.sum()) for cause, tokens in self.requests.missed.items()}
