"""The sentences in which `init`, `simulate`, `gate` and `explain` name the causes of misses."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from kvconform.estimates.miss_causes import SERVER_CAUSES, MissCause
from kvconform.layout import Layout
from kvconform.records.causes import cases_to_diagnose
from kvconform.records.compare import Comparison
from kvconform.records.record import CaseRecord
from kvconform.reports.names import join_with_and, join_with_braces
from kvconform.support.wording import count_text

_MEANINGS: dict[MissCause, str] = {
    "new": "the prefix was never sent before",
    "prompt_change": "a volatile part of the prompt keeps the prefix from matching",
    "isolation": "the prefix was sent under another salt, model or adapter",
    "not_yet_computed": "the prefix was sent, but no engine had computed it yet",
    "routing": "the prefix was computed only on another replica or rank",
    "block_rounding": "the prefix ends inside a block",
    "state_not_kept": "the engine computed the prefix, but did not keep it",
    "evicted": "the prefix was cached, and was pushed out",
}
_EITHER = "state_not_kept or evicted"
_EITHER_MEANING = "`kvconform explain` tells these two apart"
# Hits are far below the ideal if the gap is this share of the prompt tokens, and also this share of either
# the prefill or the ideal hits.
_MIN_GAP_SHARE, _FAR_SHARE = 0.02, 0.2
_MIN_SHARE_OF_GROWTH = 0.1


def meaning_of(cause: MissCause, layout: Layout | None) -> str:
    """Return a clause that says what a cause means on this layout."""
    if layout and cause == "block_rounding":
        unit = "match unit" if layout.match_unit else "block"
        size = layout.match_unit or layout.block_size
        return f"the prefix ends inside a {unit}, and the {unit} size is {size:,} tokens"
    if layout and cause == "state_not_kept":
        if not layout.prefix_caching:
            return "prefix caching is off"
        if not layout.resumes_anywhere:
            state = "Mamba state" if layout.has_mamba_state else "attention window"
            return f"no {state} was kept at the end of the prefix"
    return _MEANINGS[cause]


def is_far_below(hit_rate: float, possible_rate: float) -> bool:
    gap = possible_rate - hit_rate
    return gap >= max(_MIN_GAP_SHARE, _FAR_SHARE * min(1 - hit_rate, possible_rate))


def far_below_text(opening: str, hit_rate: float, possible_rate: float, cause: str, meaning: str) -> str:
    return (
        f"{opening} {hit_rate:.1%}, far below the possible {possible_rate:.1%}. "
        f"The main cause is {cause} ({meaning}). `kvconform explain` tries fixes."
    )


def _server_causes(case: CaseRecord, joins_unsure: bool) -> Counter[str]:
    """Return a case's missed tokens by cause. With `joins_unsure`, the last two causes are counted as one."""
    assert case.misses
    totals: Counter[str] = Counter({cause: case.misses.total(cause) for cause in SERVER_CAUSES})
    if joins_unsure:
        totals[_EITHER] = totals.pop("state_not_kept") + totals.pop("evicted")
    return totals


def _meaning(cause: str, case: CaseRecord) -> str:
    return next((meaning_of(one, case.layout) for one in SERVER_CAUSES if one == cause), _EITHER_MEANING)


def far_below_line(cases: Mapping[str, CaseRecord]) -> Iterator[str]:
    """Yield one line on the case whose hits are farthest below the ideal, if any is far below.

    Each case's key is the words that follow "The hit rate", such as "on chat ".
    """
    rates = {}
    for name, case in cases.items():
        if case.misses and case.hits and case.ideal_hit_tokens:
            hits = sum(case.hits.observed)
            prompts = hits + sum(map(case.misses.total, case.misses.tokens))
            if is_far_below(hits / prompts, case.ideal_hit_tokens / prompts):
                rates[name] = hits / prompts, case.ideal_hit_tokens / prompts
    if not rates:
        return
    name = max(rates, key=lambda name: rates[name][1] - rates[name][0])
    misses = cases[name].misses
    assert misses
    joins_unsure = 2 * misses.unsure_tokens > misses.total("evicted")
    ((cause, _),) = _server_causes(cases[name], joins_unsure).most_common(1)
    # Only the first seed's misses have causes, and a table beside this line may average several seeds.
    load = cases[name].load
    seed = "with the first seed " if load and len({run.hit_tokens for run in load.runs}) > 1 else ""
    opening = f"The hit rate {name}{seed}is"
    meaning = "only a simulation tells them apart" if cause == _EITHER else _meaning(cause, cases[name])
    yield far_below_text(opening, *rates[name], cause, meaning)


def gate_far_below_line(comparison: Comparison) -> Iterator[str]:
    """Yield `far_below_line` for a gate's new side. Built-in cases are meant to miss, and are left out."""
    new = comparison.new
    names = [name for name in comparison.main_cases if name not in new.built_in_cases]
    places = {name: f"on {name} " if len(comparison.costs) > 1 else "" for name in names}
    return far_below_line({f"of the new side {place}": new.case(name) for name, place in places.items()})


def growth_lines(comparison: Comparison) -> Iterator[str]:
    """Say which causes of misses grew on the costly cases. Cases with the same causes share a line."""
    costly = cases_to_diagnose(comparison)
    groups: dict[tuple[bool, tuple[tuple[str, str], ...]], dict[str, Counter[str]]] = defaultdict(dict)
    for name in costly:
        before, after = comparison.old.case(name), comparison.new.case(name)
        if not (before.misses and after.misses) or before.dataset != after.dataset:
            continue
        cost = comparison.costs[name]
        # One cause can pass for the other on either side, by at most the unsure tokens.
        joins_unsure = (
            2 * max(before.misses.unsure_tokens, after.misses.unsure_tokens)
            > cost.new.prefill - cost.old.prefill
        )
        grown = _server_causes(after, joins_unsure) - _server_causes(before, joins_unsure)
        causes = [
            cause for cause, tokens in grown.most_common() if tokens >= _MIN_SHARE_OF_GROWTH * grown.total()
        ]
        if causes and sum(after.hits.observed if after.hits else ()) < sum(
            before.hits.observed if before.hits else ()
        ):
            key = (
                name in comparison.deciding_cases,
                tuple((cause, _meaning(cause, after)) for cause in causes),
            )
            groups[key][name] = grown
    for (is_deciding, causes_and_meanings), grown_by_case in groups.items():
        total = sum(grown_by_case.values(), Counter[str]())
        where = (
            f" on {join_with_braces(list(grown_by_case))}"
            if len(grown_by_case) < len(costly) or not is_deciding
            else ""
        )
        clauses = [
            f"{cause} grew by {count_text(total[cause], 'token')} ({meaning})"
            for cause, meaning in causes_and_meanings
        ]
        yield f"Misses{where}: {join_with_and(clauses)}."
