"""Sends a trace through a router to toy caches that publish KV events, and records all that happens."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass
from random import Random

import numpy as np

from kvconform.engines.plan import plan_arrays
from kvconform.traces.replies import with_token_paths
from kvconform.weightless.protocol import RouterSettings
from kvconform.weightless.simulation.kv_events import EventIndex
from kvconform.weightless.simulation.plan import TrafficPlan
from kvconform.weightless.simulation.pools import ROUTERS
from kvconform.weightless.simulation.routers import RouterSite

BLOCK = 16
_PREFILL_TOKENS_PER_S, _OUTPUT_TOKENS_PER_S = 20_000, 50


@dataclass
class BlockStored:
    block_hashes: list
    parent_block_hash: object
    token_ids: list
    block_size: int = BLOCK
    medium: str = "GPU"
    group_idx: int = 0


@dataclass
class BlockRemoved:
    block_hashes: list
    medium: str = "GPU"
    group_idx: int = 0


class AllBlocksCleared:
    pass


class ToyTarget:
    """The parts of a simulated core that routers use."""

    waiting_requests, cache_usage, on_first_token = 0, 0.0, None

    def __init__(self):
        self.index, self.blocks = EventIndex(BLOCK, 0), OrderedDict()

    def index_events(self):
        return self.index


def plan_of(trace, folder):
    np.savez(folder / "plan.npz", **plan_arrays(with_token_paths(trace, False)))
    # All token ids then have seven digits, so that a router which compares text weighs them equally.
    return TrafficPlan(folder / "plan.npz", 10**6)


def router_for(name, plan, count=4, cache_blocks=62_500, **settings):
    targets, rng = [ToyTarget() for _ in range(count)], Random(0)
    draws = [rng.random() for _ in plan.prompts]
    site = RouterSite(
        plan, [[one] for one in targets], RouterSettings(**settings), BLOCK, cache_blocks, rng, draws
    )
    return ROUTERS[name](site), targets


def recorded_run(name, plan, cache_blocks=62_500, **settings):
    """Return the steps of a run. A prompt is given as its token ids, each with the position where it ends."""
    router, targets = router_for(name, plan, cache_blocks=cache_blocks, **settings)
    any_best, ties, steps = router._any_best, [], []

    def note_ties(index, scores):
        ties[:] = [target for target, score in enumerate(scores) if score == max(scores)]
        return any_best(index, scores)

    router._any_best = note_ties
    due = [(time, index, "send", None) for index, time in enumerate(plan.arrivals)]
    while due:
        now, index, kind, target = heapq.heappop(due)
        step = {"kind": kind, "request": index, "target": target}
        if kind == "first token" and targets[target].on_first_token:
            targets[target].on_first_token(index, now)
        elif kind == "end":
            router.on_request_end(index, target)
        elif kind == "send":
            target = router.route(index, now)
            runs, ends = plan.path(index)
            prompt = list(
                zip((runs + 10**6 + 1).tolist(), ends.clip(0, plan.prompts[index]).tolist(), strict=True)
            )
            step |= {"target": target, "tied": list(ties) or [target], "prompt": prompt}
            step |= _cache(targets[target], plan, index, cache_blocks, now)
            first_s = now + (plan.prompts[index] - BLOCK * step["hit"]) / _PREFILL_TOKENS_PER_S
            heapq.heappush(due, (first_s, index, "first token", target))
            heapq.heappush(
                due, (first_s + (1 + plan.outputs[index]) / _OUTPUT_TOKENS_PER_S, index, "end", target)
            )
        steps.append(step)
    return steps


def _cache(target, plan, index, capacity, now):
    hashes, blocks = plan.block_keys(index, BLOCK), target.blocks
    hit = next((at for at, one in enumerate(hashes) if one not in blocks), len(hashes))
    for one in reversed(hashes):
        blocks[one] = blocks.pop(one, None)
    removed = [blocks.popitem(last=False)[0] for _ in range(len(blocks) - capacity)]
    parent = hashes[hit - 1] if hit else None
    stored = BlockStored(hashes[hit:], parent, plan.tokens(index, BLOCK * hit, BLOCK * len(hashes)))
    target.index.receive([stored, BlockRemoved(removed)], now)
    return {"hit": hit, "parent": parent, "stored": hashes[hit:], "removed": removed}
