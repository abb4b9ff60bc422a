"""Estimates each request's hit in vLLM's GPU cache, a cache tier behind it, both, or the ideal cache."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvconform.errors import InputError, NoEstimate
from kvconform.estimates.coverage import why_not_modelled
from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.lmcache import MODES, lmcache_hits, lmcache_layout, lookups
from kvconform.estimates.steps.requests import requests_of
from kvconform.estimates.steps.rules import step_rules
from kvconform.estimates.steps.scheduler import stepped_hits
from kvconform.estimates.vllm import vllm_hits
from kvconform.layout import Layout, full_attention_groups
from kvconform.releases import CHUNK_SIZE, vllm_rules
from kvconform.support.progress import progress
from kvconform.traces.trace import Ints, Trace

IDEAL_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Estimate:
    """The estimated hit of each request, in tokens."""

    per_request: list[int]
    prompt_tokens: int
    block_size: int
    local: list[int] | None = None
    """The tokens that each request finds in vLLM's GPU cache."""
    external: list[int] | None = None
    """The tokens that each request's lookup finds in the second tier, whether or not vLLM has them too."""

    @property
    def hit_tokens(self) -> int:
        return sum(self.per_request)

    def as_json(self) -> dict[str, int | list[int]]:
        return {
            "hit_tokens": self.hit_tokens,
            "prompt_tokens": self.prompt_tokens,
            "per_request": self.per_request,
        }


@dataclass(frozen=True)
class TierModel:
    """The rules by which a cache tier behind vLLM's GPU cache is estimated."""

    hits: Callable[[Trace, Layout, Ints], Ints]
    """A function from the hits in the GPU cache to the hits in the tier. It may raise `NoEstimate`."""
    counts_the_last_token: bool = False
    """True if a prompt that the tier holds in full is reported as fully cached.

    vLLM always computes the last token nevertheless.
    """


LMCACHE = TierModel(lmcache_hits)


def estimate(
    trace: Trace,
    *,
    block_size: int | None = None,
    vllm: str | None = None,
    num_blocks: int | None = None,
    prefix_caching: bool = True,
    lmcache: str | None = None,
    num_chunks: int | None = None,
    chunk_size: int | None = None,
    lmcache_mode: str = "server",
) -> Estimate:
    """Estimate the hits of sequential requests on the named releases, or on the ideal cache if none is named.

    Without a capacity, a cache is unbounded. With both releases, vLLM's cache is in front of LMCache.
    """
    sizes = {
        "block_size": block_size,
        "num_blocks": num_blocks,
        "num_chunks": num_chunks,
        "chunk_size": chunk_size,
    }
    for name, size in sizes.items():
        if size is not None and size < 1:
            raise InputError(f"{name} must be at least 1, not {size}")
    if (num_blocks or not prefix_caching) and not vllm:
        raise InputError("a number of blocks, or caching off, describes vLLM: name its release too (--vllm)")
    if num_chunks and not lmcache:
        raise InputError("a number of chunks describes LMCache: name its release too (--lmcache)")
    if lmcache_mode not in MODES:
        raise InputError(f"unknown LMCache mode {lmcache_mode!r}. Known: {', '.join(MODES)}.")

    chunk_size = chunk_size or trace.chunk_size or CHUNK_SIZE
    tiers = (lmcache_layout(lmcache, chunk_size, num_chunks, lmcache_mode),) if lmcache else ()
    if vllm:
        block_size = block_size or vllm_rules(vllm).default_block_size
        layout = Layout(
            groups=full_attention_groups(block_size),
            block_size=block_size,
            num_blocks=num_blocks,
            prefix_caching=prefix_caching,
            tiers=tiers,
        )
        return estimate_layout(trace, layout, vllm, LMCACHE if lmcache else None)
    prompt_tokens = int(trace.input_lengths.sum())
    if tiers:
        hits = lookups(trace, tiers[0]).tolist()
        return Estimate(hits, prompt_tokens, chunk_size, external=list(hits))
    block_size = block_size or IDEAL_BLOCK_SIZE
    return Estimate(ideal_hits(trace, block_size).tolist(), prompt_tokens, block_size)


def estimate_layout(trace: Trace, layout: Layout, vllm: str, tier: TierModel | None = None) -> Estimate:
    """Estimate the hits of sequential requests on a layout, by the rules of the release `vllm`."""
    hits = local = np.zeros(len(trace), dtype=np.int64)
    if reason := why_not_modelled(layout, vllm):
        raise NoEstimate(reason)
    trace = trace.without_replies() if tier else trace
    if layout.prefix_caching:
        hits = local = _local_hits(trace, layout, vllm)
    external = None
    if tier:
        external = tier.hits(trace, layout, local)
        max_hits = trace.input_lengths if tier.counts_the_last_token else trace.input_lengths - 1
        hits = np.minimum(np.maximum(local, external), max_hits)
    return Estimate(
        per_request=hits.tolist(),
        prompt_tokens=int(trace.input_lengths.sum()),
        block_size=layout.block_size,
        local=local.tolist(),
        external=None if external is None else external.tolist(),
    )


def estimate_ranks(
    trace: Trace, ranks: Ints, layout: Layout, vllm: str, tier: TierModel | None = None
) -> Estimate:
    """Estimate the hits of sequential requests that each go to the data-parallel rank given in `ranks`."""
    if not ranks.any():
        return estimate_layout(trace, layout, vllm, tier)
    parts = [
        estimate_layout(trace.select(np.flatnonzero(ranks == rank)), layout, vllm, tier)
        for rank in np.unique(ranks)
    ]
    places = np.argsort(np.argsort(ranks, kind="stable"))

    def in_trace_order(by_rank: list[list[int] | None]) -> list[int]:
        joined = [hit for hits in by_rank for hit in hits or ()]
        return [joined[place] for place in places] if joined else []

    return Estimate(
        per_request=in_trace_order([part.per_request for part in parts]),
        prompt_tokens=int(trace.input_lengths.sum()),
        block_size=layout.block_size,
        local=in_trace_order([part.local for part in parts]),
        external=in_trace_order([part.external for part in parts]) or None,
    )


def _local_hits(trace: Trace, layout: Layout, vllm: str) -> Ints:
    rules = vllm_rules(vllm)
    scheduler_rules = step_rules(vllm)
    if layout.is_plain_attention or not scheduler_rules:
        return vllm_hits(trace, layout.block_size, layout.num_blocks, rules)
    requests = progress(requests_of(trace, layout), "estimating", len(trace))
    return np.fromiter(
        stepped_hits(requests, layout, scheduler_rules, rules.frees_unhashed_to_front), np.int64
    )
