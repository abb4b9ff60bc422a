"""The rules that judge each request of a boundary sweep. None of them depends on a release's behaviour."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvconform.boundaries.sweep import BoundarySweep, TrialResult
from kvconform.boundaries.trials import CachePath, Role, Trial, TrialRequest
from kvconform.errors import BeyondLimit
from kvconform.estimates.lower_bounds import reusable_tokens
from kvconform.layout import Layout, connector_name
from kvconform.measuring.invariants import Invariant
from kvconform.measuring.observation import ObservationPart, local_hit
from kvconform.measuring.violations import find_problems
from kvconform.weightless.protocol import RequestResult


@dataclass(frozen=True)
class Finding:
    """A violation of a rule in one trial."""

    kind: str
    """The rule and the sort of length. It has no number, so that it is the same with any block size."""
    problem: str
    trial: Trial | None = None
    """None if the violation is in the totals of the whole sweep."""
    position: int | None = None
    """The position in the trial of the request that shows the violation, if it is known."""


Rule = Callable[[BoundarySweep], Iterator[Finding]]


@dataclass(frozen=True)
class _Hit:
    """The tokens that one request of a trial got through the trial's path."""

    trial: Trial
    position: int
    tokens: int
    bound: int

    @property
    def request(self) -> TrialRequest:
        return self.trial.requests[self.position]

    def finding(self, rule: str, layout: Layout, although: str) -> Finding:
        role, trial = self.request.role, self.trial
        order = "the third request, " if self.position == 2 else ""
        problem = (
            f"{order}{role.value}{',' if order else ''} reused {self.tokens:,} tokens, although {although}"
        )
        return Finding(f"{rule}: {role.value}, {_place(trial, layout)}", problem, trial, self.position)


def _place(trial: Trial, layout: Layout) -> str:
    """Say where a trial's length lies, relative to the unit of its path."""
    return "within a block" if trial.boundary.tokens % trial.path.unit_in(layout) else "on a block boundary"


def path_name(path: CachePath, layout: Layout) -> str:
    if path is CachePath.GPU or not layout.cache_tier:
        return path.value
    return connector_name(layout.cache_tier.kind).replace("MultiConnector", "MultiConnector's tier")


def _judged_hits(sweep: BoundarySweep, path: CachePath) -> list[_Hit]:
    """Return the hit of each request on a path that has a lower bound."""
    hits = []
    for result in sweep.results:
        trial, observed = result.trial, result.observed
        if trial.path is not path or observed.fault:
            continue
        observed.require(ObservationPart.HITS)
        if sweep.layout.tiers and sweep.layout.prefix_caching:
            observed.require(ObservationPart.HITS_BY_SOURCE)
        results = observed.prefilled_requests
        if path is CachePath.TIER and sweep.layout.prefix_caching and local_hit(results[1]) > 0:
            raise BeyondLimit(
                "the GPU's cache still hit after a reset, so the tier could not be probed alone"
            )
        # A prefill pool may leave the end of each prompt to the decode pool.
        cut = trial.requests[0].length - results[0].prompt_tokens if observed.prefill_requests else 0
        for position, outcome in enumerate(results):
            if bound := _lower_bound(trial, position, sweep.layout, cut):
                hits.append(_Hit(trial, position, _supplied(outcome, path), bound))
    return hits


def _lower_bound(trial: Trial, position: int, layout: Layout, cut: int) -> int:
    """Return the hit that any working cache gives a request, if each prompt loses its last `cut` tokens."""
    request, unit = trial.requests[position], trial.path.unit_in(layout)
    if not (position and request.had_room and (layout.prefix_caching or trial.path is CachePath.TIER)):
        return 0
    if layout.resumes_anywhere:
        computed = min(request.prefix, trial.requests[0].length - cut, request.length - cut - 1)
        return reusable_tokens(computed, unit, layout)
    # Sliding-window attention and Mamba resume only where a prompt ended, or where two prompts diverged.
    if request.role in (Role.REPEAT, Role.EXTENSION):
        finest_unit = layout.match_unit or unit if trial.path is CachePath.GPU else unit
        return reusable_tokens(request.prefix - cut - 1, finest_unit, layout)
    is_third_branch = request.role is Role.BRANCH and position == 2
    return reusable_tokens(request.prefix, unit, layout) if is_third_branch else 0


def _supplied(result: RequestResult, path: CachePath) -> int:
    """Return a request's hit. On the GPU's path the tier's part is left out, since it would hide a miss."""
    hit = min(result.hit, result.reported_hit or 0) if result.starts else result.reported_hit or 0
    return hit if path is CachePath.TIER else max(min(hit, local_hit(result)), 0)


def has_bounds(sweep: BoundarySweep, path: CachePath) -> bool:
    """Return whether any request that was sent through a path had to hit."""
    return bool(_judged_hits(sweep, path))


def hits_through(path: CachePath) -> Rule:
    """Return the rule for the hits of one path, which combines the lower bound with the relations."""

    def rule(sweep: BoundarySweep) -> Iterator[Finding]:
        hits = _judged_hits(sweep, path)
        reached = [hit for hit in hits if hit.tokens >= hit.bound]
        for hit in hits:
            if hit.tokens < hit.bound:
                yield hit.finding("lower bound", sweep.layout, f"the layout allows at least {hit.bound:,}")
        yield from _longer_prefixes_hit_no_less(reached, sweep.layout, path)
        if path is CachePath.TIER:
            yield from _the_tier_returns_what_the_gpu_would(reached, sweep)

    return rule


def _longer_prefixes_hit_no_less(hits: list[_Hit], layout: Layout, path: CachePath) -> Iterator[Finding]:
    """Check that a longer shared prefix never hits over one unit less than a shorter one in the same role."""
    unit = path.unit_in(layout)
    best: dict[tuple[tuple[Role, ...], int], _Hit] = {}
    for hit in sorted(hits, key=lambda hit: hit.request.prefix):
        shorter = best.setdefault((hit.trial.key[1], hit.position), hit)
        if hit.tokens < shorter.tokens - unit:
            although = f"a shorter one of {shorter.request.prefix:,} tokens got {shorter.tokens:,}"
            yield hit.finding("longer prefix", layout, although)
        elif hit.tokens > shorter.tokens:
            best[hit.trial.key[1], hit.position] = hit


def _the_tier_returns_what_the_gpu_would(hits: list[_Hit], sweep: BoundarySweep) -> Iterator[Finding]:
    """Check that the tier supplies the whole chunks of the hit that the same trial got in the GPU's cache."""
    layout = sweep.layout
    on_the_gpu = {(hit.trial.key, hit.position): hit.tokens for hit in _judged_hits(sweep, CachePath.GPU)}
    for hit in hits:
        # A tier need not store the reply that an extension repeats.
        gpu_hit = min(on_the_gpu.get((hit.trial.key, hit.position), 0), hit.request.prefix)
        if hit.tokens < reusable_tokens(gpu_hit, layout.tier_unit, layout):
            yield hit.finding(
                "as on the GPU", layout, f"the GPU's cache supplied {gpu_hit:,} to the same request"
            )


def the_decode_pool_gets_each_prompt(sweep: BoundarySweep) -> Iterator[Finding]:
    """Check that with P/D disaggregation the decode pool computes no whole block of any prompt again."""
    layout = sweep.layout
    for result in sweep.results:
        for position, outcome in enumerate(() if result.observed.fault else result.observed.requests):
            bound = reusable_tokens(result.trial.requests[position].length - 1, layout.block_size, layout)
            if outcome.hit < bound:
                although = f"the prefill pool had computed at least {bound:,}"
                yield _Hit(result.trial, position, outcome.hit, bound).finding(
                    "decode pool", layout, although
                )


def no_step_hangs(sweep: BoundarySweep) -> Iterator[Finding]:
    if sweep.hang:
        yield Finding("hang", sweep.hang)


def in_each_trial(*invariants: Invariant) -> Rule:
    """Return a rule that applies invariants to the requests of each trial."""

    def findings_in(result: TrialResult, layout: Layout) -> Iterator[Finding]:
        for invariant in invariants:
            problems, why_unmeasured = find_problems(result.observed, invariant)
            kind = f"{invariant.__name__}: {result.trial.path.value}, {_place(result.trial, layout)}"
            yield from (Finding(kind, problem, result.trial) for problem in problems)
            if why_unmeasured and not result.observed.fault:
                raise why_unmeasured

    return lambda sweep: (found for result in sweep.results for found in findings_in(result, sweep.layout))


def in_the_totals(*invariants: Invariant) -> Rule:
    """Return a rule that applies invariants to the engines' totals over each run that finished."""

    def rule(sweep: BoundarySweep) -> Iterator[Finding]:
        for run in (run for run in sweep.runs if not run.fault):
            for invariant in invariants:
                yield from (Finding(invariant.__name__, problem) for problem in invariant(run))

    return rule
