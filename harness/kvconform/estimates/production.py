"""Our figures beside those that production logged.

docs/guides/your-logs.md has the limits and their reasons.
"""

import numpy as np

from kvconform.support.documents import Amount, Count, StoredStruct
from kvconform.traces.trace import UNSTATED, Ints, Trace

_LEAST_EQUAL_SHARE = 0.95
_SHARE_OF_THE_PREFILL, _LEAST_SLACK, _MOST_SLACK = 0.1, 0.005, 0.02
_FEWEST_THAT_SHOW_A_BLOCK = 4


class PromptAgreement(StoredStruct, frozen=True):
    """Of the requests whose usage has a prompt's length."""

    requests: Count
    equal: Amount
    tokens: Count
    logged_tokens: Count
    cause: str | None
    """The likely one, where they do not agree."""


class HitAgreement(StoredStruct, frozen=True):
    """Of the requests whose usage has a hit."""

    requests: Count
    equal: Amount
    rate: float
    logged_rate: float
    cause: str | None


def compare_prompts(trace: Trace) -> PromptAgreement | None:
    if not (trace.logged and (is_stated := trace.logged.lengths != UNSTATED).any()):
        return None
    ours, logged = trace.input_lengths[is_stated], trace.logged.lengths[is_stated]
    equal = int((ours == logged).sum())
    cause = None if equal >= _LEAST_EQUAL_SHARE * len(ours) else _why_prompts_differ(logged - ours)
    return PromptAgreement(len(ours), equal, int(ours.sum()), int(logged.sum()), cause)


def _why_prompts_differ(more: Ints) -> str:
    more = more[more != 0]
    if (more == more[0]).all():
        by = f"{abs(more[0]):,} tokens {'longer' if more[0] > 0 else 'shorter'}"
        lost = ", or tools or a system prompt that the log lacks" * bool(more[0] > 0)
        return f"another chat template or other settings of it{lost}, as each of the others is {by} there"
    if (more > 0).all():
        return "another chat template, or tools or messages that the log lacks"
    return "another chat template or tokenizer"


def logged_hit_rate(trace: Trace) -> float | None:
    if not (trace.logged and (is_stated := trace.logged.hits != UNSTATED).any()):
        return None
    lengths = np.where(trace.logged.lengths == UNSTATED, trace.input_lengths, trace.logged.lengths)
    return float(trace.logged.hits[is_stated].sum() / lengths[is_stated].sum())


def compare_hits(trace: Trace, hits: Ints, ideal: Ints) -> HitAgreement | None:
    """`ideal` is what a cache that forgets nothing would have given each request."""
    if (logged_rate := logged_hit_rate(trace)) is None:
        return None
    assert trace.logged
    is_stated = trace.logged.hits != UNSTATED
    ours, logged, tokens = hits[is_stated], trace.logged.hits[is_stated], trace.input_lengths[is_stated].sum()
    rate, slack = (
        float(ours.sum() / tokens),
        np.clip(_SHARE_OF_THE_PREFILL * (1 - logged_rate), _LEAST_SLACK, _MOST_SLACK),
    )
    cause = None
    if abs(rate - logged_rate) > slack:
        cause = _why_hits_differ(ours, logged, logged_rate > ideal[is_stated].sum() / tokens + slack)
    return HitAgreement(len(ours), int((ours == logged).sum()), rate, logged_rate, cause)


def _why_hits_differ(ours: Ints, logged: Ints, is_past_the_ideal: bool) -> str:
    if not logged.any():
        return (
            "a server that reports no hits, as without --enable-prompt-tokens-details, or that has no cache"
        )
    if is_past_the_ideal:
        return "a cache that was warm before the log began, or a log that lacks some requests or replies"
    our_block, block = (int(np.gcd.reduce(one)) for one in (ours, logged))
    shows_both = min(len(np.unique(one)) for one in (ours, logged)) >= _FEWEST_THAT_SHOW_A_BLOCK
    if (
        shows_both
        and block > 1
        and our_block != block
        and (abs(ours - logged) < max(block, our_block)).mean() > 0.5
    ):
        return f"another block size, as the logged hits come in steps of {block:,} tokens"
    if ours.sum() < logged.sum():
        return "the cache's size: production has a larger one or a tier, or it keeps sessions on one replica"
    return "the cache's size: production has a smaller one, other routing, or traffic that the log lacks"
