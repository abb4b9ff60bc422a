"""The routers of llm-d and Dynamo, which weigh a cached prefix against the load on each target.

docs/concepts/routers.md gives each rule and its source.
"""

import heapq
from collections import Counter, OrderedDict, defaultdict
from itertools import takewhile

from .kv_events import DISK, GPU, HOST, EventIndex
from .routers import Router, RouterSite

_METRICS_EVERY_S = 0.05
_MIN_INDEXED_BLOCK, _MAX_INDEXED_TOKENS = 64, 131_072


class _EventIndexes:
    """An `EventIndex` for each engine. A target with several ranks matches as well as its best rank."""

    def __init__(self, site: RouterSite, weights: dict[str, float]) -> None:
        self._weights = weights
        self._indexes = [[core.index_events() for core in target] for target in site.targets]
        self.block_size = self._indexes[0][0].block_size

    def matches(self, keys: list[int], now: float) -> list[float]:
        def best(ranks: list[EventIndex]) -> float:
            return max(index.matched_blocks(keys, self._weights, now) for index in ranks)

        return list(map(best, self._indexes))


class _LlmDRouter(Router):
    """llm-d's weighted sum of the prefix, queue and KV cache scorers. A subclass supplies the first."""

    def __init__(self, site: RouterSite) -> None:
        super().__init__(site)
        self._load_scores: list[float] = []
        self._next_metrics_s = 0.0

    def _prefix_shares(self, index: int, now: float) -> list[float]:
        raise NotImplementedError

    def _choose(self, index: int, now: float) -> int:
        if now >= self._next_metrics_s:
            self._next_metrics_s = now + _METRICS_EVERY_S
            self._load_scores = self._scores_of_the_metrics()
        weight = self._site.settings.prefix_weight
        shares = zip(self._prefix_shares(index, now), self._load_scores, strict=True)
        return self._any_best(index, [weight * share + load for share, load in shares])

    def _scores_of_the_metrics(self) -> list[float]:
        settings, targets = self._site.settings, self._site.targets
        queues = [sum(core.waiting_requests for core in target) for target in targets]
        usages = [sum(core.cache_usage for core in target) / len(target) for target in targets]
        longest, spread = max(queues), max(queues) - min(queues)
        return [
            settings.queue_weight * ((longest - queue) / spread if spread else 1)
            + settings.kv_cache_weight * (1 - usage)
            for queue, usage in zip(queues, usages, strict=True)
        ]


class ApproximateLlmDRouter(_LlmDRouter):
    """llm-d with its approximate index, which remembers what it sent in an LRU list for each target."""

    def __init__(self, site: RouterSite) -> None:
        super().__init__(site)
        self._block_size = max(site.block_size, _MIN_INDEXED_BLOCK)
        self._sent: list[OrderedDict[int, None]] = [OrderedDict() for _ in site.targets]
        self._keys: list[int] = []

    def _prefix_shares(self, index: int, now: float) -> list[float]:
        keys = self._plan.block_keys(index, self._block_size)[: _MAX_INDEXED_TOKENS // self._block_size]
        self._keys = keys
        # Blocks count up to the first that no target has, even where one target has a gap.
        held = [sent.keys() & keys for sent in self._sent]
        known = list(takewhile(set().union(*held).__contains__, keys))
        return [len(blocks.intersection(known)) / max(len(keys), 1) for blocks in held]

    def _choose(self, index: int, now: float) -> int:
        target = super()._choose(index, now)
        sent = self._sent[target]
        for key in self._keys:
            sent[key] = None
            sent.move_to_end(key)
        for _ in range(len(sent) - self._site.cache_blocks):
            sent.popitem(last=False)
        return target


class PreciseLlmDRouter(_LlmDRouter):
    """llm-d with its precise index, which follows the engines' KV events."""

    def __init__(self, site: RouterSite) -> None:
        super().__init__(site)
        self._indexes = _EventIndexes(site, {GPU: 1, HOST: 0.8})

    def _prefix_shares(self, index: int, now: float) -> list[float]:
        keys = self._plan.block_keys(index, self._indexes.block_size)
        return [blocks / max(len(keys), 1) for blocks in self._indexes.matches(keys, now)]


class _OpenBlocks:
    """Counts the distinct blocks of one target's open prompts, each given as its blocks in each run."""

    def __init__(self) -> None:
        self.total = 0
        self._by_run: defaultdict[int, Counter[int]] = defaultdict(Counter)

    def added_by(self, prompt: dict[int, int]) -> int:
        shared = takewhile(self._by_run.__contains__, prompt)
        return sum(prompt.values()) - sum(min(prompt[run], max(self._by_run[run])) for run in shared)

    def add(self, prompt: dict[int, int]) -> None:
        self.total += self.added_by(prompt)
        for run, blocks in prompt.items():
            self._by_run[run][blocks] += 1

    def remove(self, prompt: dict[int, int]) -> None:
        for run, blocks in prompt.items():
            counts = self._by_run[run]
            counts[blocks] -= 1
            if not counts[blocks]:
                del counts[blocks]
            if not counts:
                del self._by_run[run]
        self.total -= self.added_by(prompt)


class DynamoRouter(Router):
    """Dynamo's KV router, which minimises the tokens to prefill plus the tokens of the open prompts."""

    picks_ranks = True

    def __init__(self, site: RouterSite) -> None:
        super().__init__(site)
        self._indexes = _EventIndexes(site, {GPU: 1, HOST: 0.75, DISK: 0.25})
        self._open_blocks = [_OpenBlocks() for _ in site.targets]
        self._prefill_tokens = [0.0] * len(site.targets)
        self._prefills: dict[int, tuple[int, float]] = {}
        self._first_tokens: list[tuple[float, int]] = []
        for target in site.targets:
            for core in target:
                core.on_first_token = lambda index, time: heapq.heappush(self._first_tokens, (time, index))

    def _choose(self, index: int, now: float) -> int:
        while self._first_tokens and self._first_tokens[0][0] <= now:
            self._end_prefill(heapq.heappop(self._first_tokens)[1])
        size = self._indexes.block_size
        matches = self._indexes.matches(self._plan.block_keys(index, size), now)
        uncached = [self._plan.prompts[index] - size * blocks for blocks in matches]
        prompt = self._plan.blocks_by_run(index, size)
        costs = [
            pending + tokens + size * (blocks.total + blocks.added_by(prompt))
            for pending, tokens, blocks in zip(self._prefill_tokens, uncached, self._open_blocks, strict=True)
        ]
        target = self._any_best(index, [-cost for cost in costs])
        self._open_blocks[target].add(prompt)
        self._prefills[index] = target, uncached[target]
        self._prefill_tokens[target] += uncached[target]
        return target

    def _end_prefill(self, index: int) -> None:
        if prefill := self._prefills.pop(index, None):
            self._prefill_tokens[prefill[0]] -= prefill[1]

    def on_request_end(self, index: int, target: int) -> None:
        super().on_request_end(index, target)
        self._end_prefill(index)
        self._open_blocks[target].remove(self._plan.blocks_by_run(index, self._indexes.block_size))
