"""Compares kvconform's prompt lengths and hits with those that a production log recorded.

docs/guides/your-logs.md gives the tolerances and the reasons for them.
"""

import numpy as np

from kvconform.support.documents import Amount, Count, StoredStruct
from kvconform.traces.trace import UNSTATED, Ints, Trace

_MIN_EQUAL_SHARE = 0.95
_TOLERATED_PREFILL_SHARE, _MIN_TOLERANCE, _MAX_TOLERANCE = 0.1, 0.005, 0.02
_MIN_DISTINCT_HITS_FOR_BLOCK_SIZE = 4


class PromptAgreement(StoredStruct, frozen=True):
    """How kvconform's prompt lengths compare with the log's, over the requests for which it has one."""

    requests: Count
    equal: Amount
    tokens: Count
    logged_tokens: Count
    cause: str | None
    """The likely cause of a disagreement, or None if the lengths agree."""


class HitAgreement(StoredStruct, frozen=True):
    """How kvconform's hits compare with the log's, over the requests for which it has one."""

    requests: Count
    equal: Amount
    rate: float
    logged_rate: float
    cause: str | None


def compare_prompts(trace: Trace) -> PromptAgreement | None:
    """Compare the trace's prompt lengths with the logged ones. Return None if none were logged."""
    if not trace.logged:
        return None
    is_stated = trace.logged.lengths != UNSTATED
    if not is_stated.any():
        return None
    rendered, logged = trace.input_lengths[is_stated], trace.logged.lengths[is_stated]
    equal = int((rendered == logged).sum())
    cause = None if equal >= _MIN_EQUAL_SHARE * len(rendered) else _why_prompts_differ(logged - rendered)
    return PromptAgreement(len(rendered), equal, int(rendered.sum()), int(logged.sum()), cause)


def _why_prompts_differ(extra_tokens: Ints) -> str:
    """Return the likely cause, given how many more tokens the log has for each prompt."""
    extra_tokens = extra_tokens[extra_tokens != 0]
    if (extra_tokens == extra_tokens[0]).all():
        difference = f"{abs(extra_tokens[0]):,} tokens {'longer' if extra_tokens[0] > 0 else 'shorter'}"
        other_causes = ", or tools or a system prompt that the log lacks" if extra_tokens[0] > 0 else ""
        return (
            f"another chat template or other template settings{other_causes}, "
            f"since every prompt that differs is {difference} in the log"
        )
    if (extra_tokens > 0).all():
        return "another chat template, or tools or messages that the log lacks"
    return "another chat template or tokenizer"


def logged_hit_rate(trace: Trace) -> float | None:
    """Return the hit rate that the log recorded, or None if it recorded no hits."""
    if not trace.logged:
        return None
    is_stated = trace.logged.hits != UNSTATED
    if not is_stated.any():
        return None
    lengths = np.where(trace.logged.lengths == UNSTATED, trace.input_lengths, trace.logged.lengths)
    return float(trace.logged.hits[is_stated].sum() / lengths[is_stated].sum())


def compare_hits(trace: Trace, hits: Ints, ideal: Ints) -> HitAgreement | None:
    """Compare `hits` with the logged hits. Return None if none were logged.

    `ideal` is each request's hit in a cache that never evicts.
    """
    if (logged_rate := logged_hit_rate(trace)) is None:
        return None
    assert trace.logged
    is_stated = trace.logged.hits != UNSTATED
    compared, logged = hits[is_stated], trace.logged.hits[is_stated]
    tokens = trace.input_lengths[is_stated].sum()
    rate = float(compared.sum() / tokens)
    tolerance = np.clip(_TOLERATED_PREFILL_SHARE * (1 - logged_rate), _MIN_TOLERANCE, _MAX_TOLERANCE)
    cause = None
    if abs(rate - logged_rate) > tolerance:
        cause = _why_hits_differ(compared, logged, logged_rate > ideal[is_stated].sum() / tokens + tolerance)
    return HitAgreement(len(compared), int((compared == logged).sum()), rate, logged_rate, cause)


def _why_hits_differ(hits: Ints, logged: Ints, is_past_the_ideal: bool) -> str:
    if not logged.any():
        return (
            "a server that has no cache, or that reports no hits because it lacks "
            "--enable-prompt-tokens-details"
        )
    if is_past_the_ideal:
        return "a cache that was warm before the log began, or a log that lacks some requests or replies"
    hit_block, logged_block = (int(np.gcd.reduce(values)) for values in (hits, logged))
    shows_both_blocks = (
        min(len(np.unique(values)) for values in (hits, logged)) >= _MIN_DISTINCT_HITS_FOR_BLOCK_SIZE
    )
    if (
        shows_both_blocks
        and logged_block > 1
        and hit_block != logged_block
        and (abs(hits - logged) < max(logged_block, hit_block)).mean() > 0.5
    ):
        return f"another block size, since the logged hits come in steps of {logged_block:,} tokens"
    if hits.sum() < logged.sum():
        return (
            "the cache's size: production has a larger cache or a second cache tier, "
            "or it keeps sessions on one replica"
        )
    return "the cache's size: production has a smaller cache, other routing, or traffic that the log lacks"
