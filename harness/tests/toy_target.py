"""An in-process target with switchable faults, for the checks that need kvconform to start the server."""

import time
from collections import Counter
from contextlib import contextmanager

from kvconform.cases.request_bodies import send_options_in
from kvconform.clients.metrics import COUNTERS, Metrics
from kvconform.connectors.base import CONNECTOR_KINDS, Connector, HitsBySource
from kvconform.engines.events.wire import BlockRemoved, BlockStored, EventBatch
from kvconform.engines.replies import Reply
from kvconform.engines.target import Capability
from kvconform.layout import Layout, full_attention_groups

BLOCK, NUM_BLOCKS, IMAGE_TOKEN = 16, 30, 151655
_KEEP_TWO_COPIES = ("recomputes the last block", "removes both copies at once")


class ToyTarget:
    """A target with two caches of block hashes: "local" for the GPU's cache, and "tier" for the CPU tier.

    A fault is a pair of where it is (one of the caches, or "events") and its name.
    """

    name, started_by_kvconform, log, capabilities = "the toy", True, None, frozenset(Capability)
    version, weightless, has_in_process_connector = "0.36.0", True, True
    started_as, shadow_kv_unsupported, hooks = None, None, ()

    def __init__(self, fault=(None, None)):
        self.fault, self.adapters, self.caches = fault, {}, {"local": {}, "tier": {}}
        self.connector, self.counted = Connector(), Counter()
        self.connector.key, self.connector.rules = "offload", CONNECTOR_KINDS["offload"].rules
        self.layout = Layout(groups=full_attention_groups(BLOCK), block_size=BLOCK, num_blocks=NUM_BLOCKS)
        self.events, self.unread, self.published = self, [], 0
        self.second_copies = set()

    def hashes(self, cache, tokens, salt, adapter, image):
        fault = self.fault[1] if self.fault[0] == cache else None
        roots = {
            None: (salt, adapter, self.adapters.get(adapter), image),
            "ignores adapters": (salt, image),
            "ignores the weights": (salt, adapter, image),
            "mixes salts and adapters": (salt or adapter, salt and self.adapters.get(adapter), image),
            "ignores images": (salt, adapter, self.adapters.get(adapter)),
            "ignores salts": (adapter, self.adapters.get(adapter), image),
            "keeps nothing": time.monotonic_ns(),
            "keeps only plain text": (salt, (adapter or image) and time.monotonic_ns()),
        }
        root = roots.get(fault, roots[None])
        return [hash((root, *tokens[:end])) for end in range(BLOCK, len(tokens) + 1, BLOCK)]

    def complete(self, body, salt, request_id=None):
        image = str(body["messages"]) if "messages" in body else None
        tokens = [1, 2, *[IMAGE_TOKEN] * 40, 3] if image else body["prompt"]
        hits = {}
        for name, cache in self.caches.items():
            hashes = self.hashes(name, tokens, salt, send_options_in(body).adapter, image)
            may_read = "prompt_logprobs" not in body or self.fault == (name, "serves logprobs")
            usable = hashes[: (len(tokens) - 1) // BLOCK] if may_read else []
            found = next((at for at, one in enumerate(usable) if one not in cache), len(usable))
            hits[name] = found * BLOCK
            self.store(name, hashes, tokens)
        if "prompt_logprobs" not in body:
            self.counted.update(queries=len(tokens), hits=hits["local"])
        if "prompt_logprobs" not in body or self.fault == ("tier", "counts logprobs"):
            skipped = 0 if self.fault == ("tier", "counts every token") else hits["local"]
            self.counted.update(external_queries=len(tokens) - skipped)
        # As with older releases of LMCache, a tier that finds nothing hides the local hit.
        by_source = HitsBySource(hits["local"] if hits["tier"] else 0, hits["tier"])
        return Reply(len(tokens), 1, max(hits.values()), by_source, tokens)

    def store(self, name, hashes, tokens):
        cache, events = self.caches[name], []
        for at, one in enumerate(hashes):
            if one not in cache:
                parent = hashes[at - 1] if at else None
                parent = 7 if at and self.fault == ("events", "unknown parents") else parent
                start = at * BLOCK + (self.fault == ("events", "shifted tokens"))
                events.append(BlockStored([one], parent, [*tokens, 0][start : start + BLOCK], BLOCK))
                if self.fault == ("events", "second copies"):
                    events += [events[-1], BlockRemoved([one])]
                if self.fault == ("events", "early removals"):
                    events.append(BlockRemoved([one]))
                if self.fault == ("events", "one removal for two copies"):
                    events.append(events[-1])
            elif name == "local" and (at + 1) * BLOCK == len(tokens) and self.fault[1] in _KEEP_TWO_COPIES:
                events.append(BlockStored([one], hashes[at - 1], tokens[-BLOCK:], BLOCK))
                self.second_copies.add(one)
            cache[one] = None
        while name == "local" and len(cache) > NUM_BLOCKS:
            del cache[evicted := next(iter(cache))]
            events += [] if self.fault == ("events", "silent evictions") else [BlockRemoved([evicted])]
            if evicted in self.second_copies and self.fault[1] == "recomputes the last block":
                events.append(BlockRemoved([evicted]))
        if name == "local" and events and self.fault != ("events", "none"):
            self.published += 1 + (self.fault == ("events", "gaps"))
            in_the_tier = int(self.fault != ("events", "silent tier"))
            self.unread.append(EventBatch(self.published, time.time(), 0, events, "maps", in_the_tier))

    def receive(self, wait_s):
        batches, self.unread = self.unread, []
        return batches

    @contextmanager
    def adapter(self, name, weights):
        self.adapters[name] = weights
        yield
        del self.adapters[name]

    def reset(self, with_tiers=False):
        self.caches["local"].clear()
        if with_tiers and self.fault != ("tier", "survives a reset"):
            self.caches["tier"].clear()

    def metrics(self):
        return Metrics.parse("".join(f"{COUNTERS[key][0]} {count}\n" for key, count in self.counted.items()))
