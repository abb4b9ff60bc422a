"""Finds what a log's client loses: to volatile parts of its prompts, and to salts, models and adapters.

Repairs are proposed from a sample of pairs of requests, and each is then proven on the whole log. So the time
grows only in proportion to the log. docs/guides/low-hit-rate.md describes the method.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvconform.errors import InputWarning
from kvconform.estimates.ideal import shared_tokens
from kvconform.tokenization.prompts import RenderedRequest
from kvconform.tokenization.sources import TraceSource, retokenized
from kvconform.tokenization.volatile.pairs import Pair, find_repairs
from kvconform.tokenization.volatile.repairs import Repair, Volatility, repair_entries
from kvconform.traces.trace import Ints, Trace

_PAIRS_OF_EACH_KIND = 48
_MAX_ROUNDS = 4
_MAX_NEW_PARTS_IN_A_ROUND = 6
_MAX_PATTERNS_OF_A_PART = 12
# A part is reported if it costs this share of the tokens that would still be prefilled without it.
_MIN_SHARE_OF_PREFILL = 0.01
_MIN_TOKENS = 16
Repairs = tuple[Repair, ...]


@dataclass(frozen=True)
class VolatilePart:
    """A part of the prompts that keeps their prefixes from matching, with its fix."""

    place: str
    """What the part is and where, such as "a timestamp in the system prompt"."""
    fix: str
    cost: str
    requests: int
    tokens_lost: int
    """The tokens that would miss if this part alone were left as it is."""
    example: int
    """The index of a request that has the part."""
    at_token: int
    texts: tuple[str, str] | None
    """Excerpts of an earlier prompt and of the example where they diverge, only with --show-text."""


@dataclass(frozen=True)
class ClientCauses:
    """The tokens that each request of a trace loses before it reaches a server."""

    changed: Ints
    """The new tokens that would have matched with all volatile parts neutralised."""
    isolated: Ints
    """The new tokens that were sent before under another salt, model or adapter."""
    parts: list[VolatilePart] | None
    """The volatile parts, with the costliest first. None if the source has no text."""
    repaired: Trace | None = field(default=None, repr=False)
    """The trace with all volatile parts neutralised, if there are any."""


def find_client_causes(
    source: TraceSource, trace: Trace, source_indices: Sequence[int], show_text: bool = False
) -> ClientCauses:
    """Return the client's causes for a trace, whose requests have these indices in the source."""
    shared = shared_tokens(trace, with_replies=True)
    none = np.zeros_like(shared)
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # The first reading gave them.
        isolated = none
        if trace.has_cache_scopes:
            unscoped = replace(source, ignores_scopes=True).trace(max(source_indices) + 1)
            has_replies = bool(trace.tokens and trace.tokens.replies.any())
            isolated = shared_tokens(unscoped.select(np.array(source_indices)), has_replies) - shared
        if not (trace.tokens and source.encoder):
            return ClientCauses(none, isolated, None)
        search = _Search(source, trace)
        if not (repairs := search.find()):
            return ClientCauses(none, isolated, [])
        parts = [search.describe(repair, repairs, show_text) for repair in repairs]
        parts.sort(key=lambda part: -part.tokens_lost)
        return ClientCauses(search.gains(repairs), isolated, parts, search.repaired(repairs))


class _Search:
    """The search of one trace for repairs. It reads the source again for each set that it tries."""

    def __init__(self, source: TraceSource, trace: Trace) -> None:
        assert trace.tokens
        assert source.encoder
        self._source, self._encoder = source, source.encoder
        self._serials: list[int] = trace.tokens.serials.tolist()
        self._traces: dict[frozenset[Repair], Trace] = {frozenset(): trace}
        self._shared: dict[frozenset[Repair], Ints] = {}
        self._examples: dict[str, tuple[int, Pair]] = {}
        latest: dict[int, int] = {}
        self._previous_turns: dict[int, int] = {}
        for index, session in enumerate(trace.sessions.tolist()):
            if session in latest:
                self._previous_turns[index] = latest[session]
            latest[session] = index

    def find(self) -> Repairs:
        """Neutralise the volatile parts that a sample shows, and look again until it shows no more."""
        accepted: Repairs = ()
        rejected: set[str] = set()
        for _ in range(_MAX_ROUNDS):
            proposed = self._propose(accepted, rejected)
            if proposed == accepted:
                break
            proven = self._without_the_needless(proposed)
            if self.gains(proven).sum() > self.gains(accepted).sum():
                accepted, rejected = proven, set()  # The new repairs may have hidden what the others cost.
            elif len(proven) == len(proposed):
                break
            rejected |= {repair.part for repair in proposed if repair not in proven}
        return accepted

    def repaired(self, repairs: Repairs) -> Trace:
        if (key := frozenset(repairs)) not in self._traces:
            index_of = {serial: index for index, serial in enumerate(self._serials)}
            entries = ((index_of[serial], entry) for serial, entry in self._source.reread(self._serials))
            self._traces[key] = retokenized(
                self.repaired(()),
                repair_entries(entries, self._previous_turns, repairs, self._encoder),
                self._encoder,
            )
        return self._traces[key]

    def _shared_tokens(self, repairs: Repairs) -> Ints:
        if (key := frozenset(repairs)) not in self._shared:
            self._shared[key] = shared_tokens(self.repaired(repairs), with_replies=True)
        return self._shared[key]

    def _new_tokens(self, repairs: Repairs) -> Ints:
        return self.repaired(repairs).input_lengths - self._shared_tokens(repairs)

    def gains(self, repairs: Repairs) -> Ints:
        """Return how many fewer new tokens each request has, if the repairs make it match for longer."""
        matches_longer = self._shared_tokens(repairs) > self._shared_tokens(())
        return np.where(matches_longer, np.maximum(self._new_tokens(()) - self._new_tokens(repairs), 0), 0)

    def _losses(self, repair: Repair, repairs: Repairs) -> Ints:
        """Return what each request loses if all repairs but one are applied."""
        others = _without(repairs, repair)
        matches_longer = self._shared_tokens(repairs) > self._shared_tokens(others)
        return np.where(matches_longer, self.gains(repairs) - self.gains(others), 0).clip(0)

    def _without_the_needless(self, repairs: Repairs) -> Repairs:
        """Drop each repair that gains little beside the others. The later ones are the less specific."""
        for repair in reversed(repairs):
            needed = max(_MIN_SHARE_OF_PREFILL * self._new_tokens(repairs).sum(), _MIN_TOKENS)
            others = _without(repairs, repair)
            # A repair may help some requests and harm others.
            if self.gains(repairs).sum() - self.gains(others).sum() < needed:
                repairs = others
        return repairs

    def describe(self, repair: Repair, repairs: Repairs, show_text: bool) -> VolatilePart:
        losses, others = self._losses(repair, repairs), _without(repairs, repair)
        example, pair = self._examples[repair.part]
        return VolatilePart(
            place=repair.part,
            fix=repair.fix,
            cost=repair.cost,
            requests=int(np.count_nonzero(losses)),
            tokens_lost=int(losses.sum()),
            example=example,
            at_token=int(self._shared_tokens(others)[example]),
            texts=pair.excerpts(others) if show_text else None,
        )

    def _propose(self, known: Repairs, rejected: set[str]) -> Repairs:
        """Return the known repairs together with those that a sample of pairs calls for."""
        votes: dict[Repair, Counter[str]] = defaultdict(Counter)
        gains: Counter[Repair] = Counter()
        for index, pair in self._sample_pairs(known):
            found, gain = find_repairs(pair, known)
            for repair in (repair for repair in found if repair.part not in rejected):
                whole = replace(repair, patterns=())
                gains[whole] += gain
                votes[whole].update(repair.patterns)
                self._examples.setdefault(repair.part, (index, pair))
        patterns = {replace(repair, patterns=()): repair.patterns for repair in known}
        for whole, _ in gains.most_common(_MAX_NEW_PARTS_IN_A_ROUND):
            likeliest = [pattern for pattern, _ in votes[whole].most_common(_MAX_PATTERNS_OF_A_PART)]
            patterns[whole] = tuple(dict.fromkeys([*patterns.get(whole, ()), *likeliest]))
        in_order = sorted(patterns, key=lambda repair: list(Volatility).index(repair.kind))
        return tuple(replace(whole, patterns=patterns[whole]) for whole in in_order)

    def _sample_pairs(self, known: Repairs) -> list[tuple[int, Pair]]:
        """Pair requests with their previous turn, their longest match, and the request just before them.

        A pair is the likelier to be drawn, the more tokens it could gain.
        """
        trace, shared = self.repaired(known), self._shared_tokens(known)
        assert trace.tokens
        indices = np.arange(len(trace))
        previous_turns = np.array([self._previous_turns.get(index, -1) for index in indices.tolist()])
        longest_matches = trace.tokens.longest_matches(trace.input_lengths, trace.known_lengths)[1]
        drawn: dict[tuple[int, int], None] = {}
        for earlier in (previous_turns, longest_matches, indices - 1):
            possible = np.minimum(trace.known_lengths[earlier], trace.input_lengths) - shared
            totals = np.where(earlier >= 0, possible, 0).clip(0).cumsum()
            marks = (np.arange(_PAIRS_OF_EACH_KIND) + 0.5) * totals[-1] / _PAIRS_OF_EACH_KIND
            for index in totals.searchsorted(marks).tolist() if totals[-1] else ():
                drawn[int(earlier[index]), index] = None
        entries = dict(self._source.reread({self._serials[index] for pair in drawn for index in pair}))
        pairs = []
        for before, index in drawn:
            old, new = entries[self._serials[before]], entries[self._serials[index]]
            assert isinstance(old.text, RenderedRequest)
            assert isinstance(new.text, RenderedRequest)
            if old.scope == new.scope:
                is_one_session = self._previous_turns.get(index) == before
                pairs.append((index, Pair(old.text, new.text, is_one_session, self._encoder)))
        return pairs


def _without(repairs: Repairs, repair: Repair) -> Repairs:
    return tuple(other for other in repairs if other != repair)
