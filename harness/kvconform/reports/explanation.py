"""The report and the JSON of `kvconform explain`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np

from kvconform.estimates.miss_causes import MissCause
from kvconform.records.explanation import Explanation, Fix, Outcome
from kvconform.reports.load import OVERLOADED, seconds_text
from kvconform.reports.miss_charts import causes_over_time, waterfall
from kvconform.reports.misses import meaning_of
from kvconform.reports.model import Report, Table
from kvconform.reports.names import join_with_and, join_with_braces
from kvconform.support.documents import Document
from kvconform.support.wording import count_text
from kvconform.tokenization.volatile.search import VolatilePart

_EXAMPLES_OF_A_CAUSE = 3
# A cause is worth a headline, or advice, from this share of the missed tokens on.
_NOTABLE_SHARE = 0.05
_ADVICE: dict[MissCause, str] = {
    "isolation": "Salts, models and adapters are usually meant to keep requests apart. If these need not, "
    "give the requests the same cache_salt, or send them to one model.",
    "not_yet_computed": "To win back not_yet_computed, send one request with a shared prefix first, and the "
    "others once it has its first token. kvconform does not rerun that.",
}
_NO_ENGINE = (
    "No engine ran, so a hit is any prefix that an earlier prompt or reply had. For routing, blocks and "
    "evictions, run `kvconform init` on your deployment and this log, and then `kvconform explain`."
)


def explanation_report(explanations: Sequence[Explanation], scope: Sequence[str] = ()) -> Report:
    """Build the report. Cases with the same results, such as the ends of a guessed size, are shown once."""
    groups: dict[str, list[Explanation]] = {}
    for one in explanations:
        groups.setdefault(repr([one.missed_tokens, one.outcome, one.fixes]), []).append(one)
    named = {join_with_braces([one.case for one in group]): group[0] for group in groups.values()}
    suffixes = {f" on {name}" if len(named) > 1 else "": one for name, one in named.items()}
    first, *others = (_headline(one, suffix) for suffix, one in suffixes.items())
    return Report(
        first,
        None,
        [_examples_table(one, suffix) for suffix, one in suffixes.items()],
        [*scope, *([] if explanations[0].layout else [_NO_ENGINE])],
        summary=others,
        has_small_charts=True,
        lead=[
            table
            for suffix, one in suffixes.items()
            for table in (
                _causes_table(one, suffix),
                parts_table(one.parts or (), suffix),
                _fixes_table(one, suffix),
            )
        ],
        findings=[
            f"On{suffix[3:]}: {line}" if suffix else line
            for suffix, one in suffixes.items()
            for line in _findings(one)
        ],
        lead_charts={
            f"From prompt tokens to hits{suffix}": [waterfall(one), *causes_over_time(one)]
            for suffix, one in suffixes.items()
        },
    )


def _saved_share(explanation: Explanation, fix: Fix) -> float:
    return 1 - fix.outcome.prefill_tokens / explanation.outcome.prefill_tokens


def _headline(explanation: Explanation, suffix: str) -> str:
    outcome, missed = explanation.outcome, explanation.missed_tokens
    subject = "The hit rate" if explanation.layout else "The highest possible hit rate"
    opening = f"{subject}{suffix} is {outcome.hit_rate:.1%}."
    cause = max((cause for cause in missed if cause != "new"), key=missed.__getitem__)
    share = missed[cause] / max(sum(missed.values()), 1)
    if share < _NOTABLE_SHARE:
        return f"{opening} Nearly all that misses was never sent before, so there is little to win back."
    text = f"{opening} The largest avoidable cause is {cause}, with {share:.0%} of the missed tokens."
    if not explanation.fixes or not explanation.outcome.prefill_tokens:
        return text
    best = explanation.fixes[0]
    if (saved := _saved_share(explanation, best)) <= 0:
        return text
    return f"{text} The best fix saves {saved:.0%} of the prefill."


def _causes_table(explanation: Explanation, suffix: str) -> Table:
    prompts, hits = explanation.outcome.prompt_tokens, explanation.outcome.hit_tokens
    counts = [
        ("hit", hits, "the prefix was in the cache"),
        *(
            (cause, tokens, meaning_of(cause, explanation.layout))
            for cause, tokens in explanation.missed_tokens.items()
            if tokens
        ),
    ]
    rows: list[tuple[str, ...]] = [
        (name, f"{tokens:,}", f"{tokens / prompts:.1%}", meaning) for name, tokens, meaning in counts
    ]
    return Table(
        f"The {prompts:,} prompt tokens{suffix}", ("Result", "Tokens", "Share", "Why"), rows, key_columns=1
    )


def parts_table(parts: Sequence[VolatilePart], suffix: str = "") -> Table:
    rows: list[tuple[str, ...]] = [
        (
            part.place,
            f"{part.tokens_lost:,}",
            f"{part.requests:,}",
            f"request {part.example + 1:,}, at token {part.at_token:,}",
        )
        for part in parts
    ]
    columns = ("Volatile part", "Tokens lost", "Requests", "Example")
    return Table(f"What keeps the prompts from matching{suffix}", columns, rows, key_columns=1)


def excerpt_lines(parts: Sequence[VolatilePart]) -> Iterator[str]:
    for part in parts:
        if part.texts:
            yield f"With {part.place}, {part.texts[0]!r} became {part.texts[1]!r}."


def _ttft_text(outcome: Outcome) -> str:
    return OVERLOADED if outcome.ttft_p90_s is None else seconds_text(outcome.ttft_p90_s)


def _numbered_changes(explanation: Explanation) -> dict[str, int]:
    texts = dict.fromkeys(change.text for fix in explanation.fixes for change in fix.changes)
    return {text: number for number, text in enumerate(texts, 1)}


def _fixes_table(explanation: Explanation, suffix: str) -> Table:
    numbers = _numbered_changes(explanation)
    singles = {fix.changes[0].text for fix in explanation.fixes if not fix.changes[1:]}
    has_times = explanation.layout is not None
    rows: list[tuple[str, ...]] = []
    for fix in explanation.fixes:
        change = fix.changes[0].text
        if fix.changes[1:]:
            labels = [
                f"fix {numbers[one.text]}" + ("" if one.text in singles else f" ({one.text})")
                for one in fix.changes
            ]
            change = f"Together: {join_with_and(labels)}"
        ttft = [f"{_ttft_text(explanation.outcome)} -> {_ttft_text(fix.outcome)}"] if has_times else []
        number = "+".join(str(numbers[one.text]) for one in fix.changes)
        rows.append(
            (number, f"{_saved_share(explanation, fix):.0%}", f"{fix.outcome.hit_rate:.1%}", *ttft, change)
        )
    columns = ("Fix", "Prefill saved", "Hit rate", *(["TTFT p90, modelled"] if has_times else []), "Change")
    title = (
        "Fixes, each proven by a rerun of the same traffic"
        if has_times
        else "The fix, applied to the same log"
    )
    return Table(f"{title}{suffix}", columns, rows, key_columns=1)


def _findings(explanation: Explanation) -> Iterator[str]:
    numbers = _numbered_changes(explanation)
    for change in dict.fromkeys(change for fix in explanation.fixes for change in fix.changes):
        yield f"Cost of fix {numbers[change.text]}: {change.cost}"
    yield from excerpt_lines(explanation.parts or ())
    missed = explanation.missed_tokens
    for cause, advice in _ADVICE.items():
        if missed.get(cause, 0) >= max(_NOTABLE_SHARE * sum(missed.values()), 1):
            yield advice
    if explanation.unsure_tokens:
        yield (
            f"{count_text(explanation.unsure_tokens, 'token')} under evicted may belong to state_not_kept, "
            "because kvconform cannot watch this release's evictions."
        )
    if explanation.parts is None:
        yield "The source has no prompt text, so volatile parts such as timestamps could not be looked for."
    yield from explanation.notes


def _examples_table(explanation: Explanation, suffix: str) -> Table:
    """Return the requests that lost the most to each cause. They are counted from 1, in order of time."""
    requests = explanation.requests
    rows: list[tuple[str, ...]] = []
    for cause, tokens in requests.missed.items():
        for index in np.argsort(-tokens, kind="stable")[
            : min(_EXAMPLES_OF_A_CAUSE, np.count_nonzero(tokens))
        ]:
            match = requests.matches[index]
            rows.append(
                (
                    cause,
                    f"{requests.places[index] + 1:,}",
                    *([] if requests.seconds is None else [f"{requests.seconds[index]:,.1f} s"]),
                    *([] if requests.engines is None else [str(requests.engines[index])]),
                    *(f"{count[index]:,}" for count in (requests.prompts, requests.hits, tokens)),
                    f"request {match + 1:,}" if match >= 0 else "none",
                )
            )
    columns = (
        "Cause",
        "Request",
        *([] if requests.seconds is None else ["Sent at"]),
        *([] if requests.engines is None else ["Engine"]),
        *("Prompt", "Hit", "Lost to it", "Longest match"),
    )
    return Table(
        f"The requests that lost most to each cause{suffix}", columns, rows, in_terminal=False, key_columns=1
    )


def explanation_json(explanation: Explanation) -> Document:
    """Return one object of `kvconform explain --json`. docs/guides/low-hit-rate.md has its keys."""
    parts = explanation.parts
    return {
        "case": explanation.case,
        **_outcome_json(explanation.outcome),
        "missed_tokens": explanation.missed_tokens,
        "block_size": explanation.layout and explanation.layout.block_size,
        "volatile_parts": None if parts is None else list(map(asdict, parts)),
        "fixes": [
            {
                "change": ". ".join(change.text for change in fix.changes),
                "cost": " ".join(change.cost for change in fix.changes),
                "causes": list(dict.fromkeys(change.cause for change in fix.changes)),
                "vary": dict(change.setting for change in fix.changes if change.setting),
                **_outcome_json(fix.outcome),
            }
            for fix in explanation.fixes
        ],
        "notes": list(explanation.notes),
    }


def _outcome_json(outcome: Outcome) -> Document:
    return {key: value for key, value in asdict(outcome).items() if key != "is_overloaded"}
