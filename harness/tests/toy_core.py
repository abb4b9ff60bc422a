"""A small engine core with switchable faults, for the simulator to step. It tests the harness, not vLLM."""

import itertools
import threading
from collections import OrderedDict
from contextlib import chdir
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from types import MappingProxyType, SimpleNamespace
from unittest import mock

import msgspec
import numpy as np

from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.prepared import PreparedCase
from kvconform.cases.workload import load_workload
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.engines import simulator
from kvconform.engines.plan import plan_arrays
from kvconform.engines.vllm.description import EngineDescription
from kvconform.flags.masking import mask_flag
from kvconform.layout import Layout, TierLayout, full_attention_groups
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.weightless import protocol, releases
from kvconform.weightless.sequences import ScheduledChunk, Sequence
from kvconform.weightless.simulation import main
from kvconform.weightless.simulation.cores import SimulatedCore
from kvconform.weightless.simulation.kv_events import EventIndex
from kvconform.weightless.simulation.ledger import RequestLedger

BLOCK = 16
_ONE_AT_A_TIME = threading.Lock()  # A run changes the working directory of the whole process.


class ToyEngine:
    """An engine that prefills a request in one step, runs a few at once, and evicts blocks in LRU order."""

    batch_queue = connector = None
    has_aborted = has_hit = False
    requests = MappingProxyType({})

    def __init__(self, ledger, blocks, most_running, faults, has_tier):
        self.scheduler, self.ledger, self.faults = self, ledger, faults
        self.blocks, self.most_running = blocks, most_running
        self.cache, self.waiting, self.running = OrderedDict(), [], {}
        self.serials, self.tier, self.external = itertools.count(), set() if has_tier else None, {}

    def has_requests(self):
        return bool(self.waiting or self.running)

    def preprocess_add_request(self, request):
        return (request,)

    def add_request(self, request):
        if not ("loses" in self.faults and len(request[1]) > 400):
            self.waiting.append(request)

    def abort_requests(self, names):
        self.waiting = [request for request in self.waiting if request[0] not in names]
        self.running = {name: one for name, one in self.running.items() if name not in names}
        self.has_aborted = True
        if "crashes at an abort" in self.faults:
            raise KeyError(names)

    def reset_prefix_cache(self):
        self.cache.clear()

    def count_locks(self, scheduler_side):
        return int(self.has_aborted and "keeps a lock" in self.faults)

    def post_step(self, has_executed):
        pass

    def keys(self, tokens):
        return [hash(tuple(tokens[:end])) for end in range(BLOCK, len(tokens) + 1, BLOCK)]

    def start(self, name, tokens, output):
        if "drops half" in self.faults:
            tokens = tokens[: len(tokens) // 2]
        keys = self.keys(tokens[:-1])
        hit = BLOCK * next((at for at, key in enumerate(keys) if key not in self.cache), len(keys))
        in_the_tier = BLOCK * sum(key in (self.tier or ()) for key in keys)
        in_the_tier = 0 if "tier misses long prompts" in self.faults and len(tokens) > 100 else in_the_tier
        hit = 0 if "misses whole blocks" in self.faults and len(tokens) % BLOCK == 0 else hit
        if "crashes at one length" in self.faults and hit and len(tokens) == 40:
            raise KeyError(name)
        self.external[name], hit = max(in_the_tier - hit, 0), max(in_the_tier, hit)
        hit = 0 if "no hits" in self.faults or ("dies after a hit" in self.faults and self.has_hit) else hit
        self.has_hit = self.has_hit or hit > 0
        hit += BLOCK * ("overreaches" in self.faults and 0 < hit < len(tokens) - BLOCK)
        reply = self.ledger.reply_to(name, tokens)
        table = [1 + next(self.serials) % self.blocks for _ in range(hit, len(tokens), BLOCK)]
        self.running[name] = Sequence(name, tokens, output, [table], hit, len(tokens), reply=reply), hit
        if self.ledger.follows_kv:
            self.ledger.on_kv_checked(name, hit, hit * ("foreign kv" in self.faults))
        self.external[name] = min(self.external[name], hit)
        external = 0 if "counts external as local" in self.faults else self.external[name]
        return len(tokens), hit - external, external

    def keep(self, sequence):
        for key in reversed(self.keys((sequence.tokens + sequence.reply)[: sequence.computed])):
            self.cache[key] = self.cache.pop(key, None)
            if self.tier is not None:
                self.tier.add(key)
        while len(self.cache) > self.blocks:
            self.cache.popitem(last=False)

    def step_fn(self):
        counts, step = [], object()
        while self.waiting and len(self.running) < self.most_running:
            if "stalls" in self.faults and len(self.waiting[0][1]) > 400:
                break
            counts.append(self.start(*self.waiting.pop(0)))
        if "crashes" in self.faults and len(self.running) > 2:
            raise KeyError("three at once")
        work = []
        for sequence, _ in self.running.values():
            work.append(
                ScheduledChunk(sequence, sequence.computed, sequence.length, 0, 1, sequence.has_just_started)
            )
            sequence.computed, sequence.has_just_started = sequence.length, False
            sequence.length += 1
        self.ledger.on_step(step, work)
        step = object() if "copies its steps" in self.faults else step
        return {0: self.update_from_output(step, work, counts)}, True

    def update_from_output(self, step, work, counts):
        outputs = []
        for one in work:
            sequence, (_, hit) = one.sequence, self.running[one.sequence.name]
            given = sequence.length - len(sequence.tokens)
            has_ended = given >= sequence.max_output_tokens - ("short outputs" in self.faults)
            has_ended = has_ended and "goes on" not in self.faults
            if one.is_first or has_ended:
                self.keep(sequence)
            if has_ended:
                del self.running[sequence.name]
            output = SimpleNamespace(
                request_id=sequence.name, new_token_ids=[0], finish_reason=has_ended or None
            )
            output.num_external_computed_tokens = self.external[sequence.name]
            output.num_cached_tokens = hit // (1 + ("underreports" in self.faults))
            if "counts the last token" in self.faults and hit == len(sequence.tokens) - 1:
                output.num_external_computed_tokens = output.num_cached_tokens = hit + 1
            outputs += [] if "mute" in self.faults else [output]
        prompts, local, external = (sum(count[part] for count in counts) for part in range(3))
        queries = prompts + len(counts) * ("recounts" in self.faults)
        external_queries = -1 if "subtracts" in self.faults else 0 if self.tier is None else prompts - local
        stats = SimpleNamespace(
            prefix_cache_stats=SimpleNamespace(queries=queries, hits=local),
            connector_prefix_cache_stats=SimpleNamespace(queries=external_queries, hits=external),
            num_running_reqs=len(self.running),
            num_waiting_reqs=len(self.waiting),
            kv_cache_usage=(len(self.running) + ("leaks" in self.faults)) / (self.most_running + 1),
        )
        return SimpleNamespace(outputs=outputs, scheduler_stats=stats)


@dataclass(frozen=True)
class ToySimulator(simulator.Simulator):
    faults: tuple = ()
    most_running: int = 4
    faulty_from_seed: int = 0

    def run(self, trace, request, on_progress):
        return self.run_as_given(trace, request, on_progress)

    def run_as_given(self, trace, request, on_progress):
        faults = self.faults if request.seed >= self.faulty_from_seed else ()
        ranks, cores = self.started_as.dp, []
        for number in range(self.replicas * ranks):
            engine = ToyEngine(
                ledger := RequestLedger(),
                self.layout.num_blocks,
                self.most_running,
                faults,
                bool(self.layout.tiers),
            )
            ledger.transfer = engine if self.started_as.connector else None
            cores.append(SimulatedCore(number, engine, ledger, lambda *request: request[:3]))
            cores[-1].index_events = lambda: EventIndex(BLOCK, 0)  # A toy engine publishes no events.
        no_server = mock.patch.multiple(
            releases, prompt_counters=lambda *_: {}, takes_token_arrays=lambda: False
        )
        with _ONE_AT_A_TIME, TemporaryDirectory() as folder, chdir(folder), no_server:
            np.savez("plan.npz", **plan_arrays(trace))
            by_replica = [cores[first : first + ranks] for first in range(0, len(cores), ranks)]
            result = msgspec.json.decode(
                protocol.encode(main.run(request, by_replica, on_progress)), type=protocol.RunResult
            )
        return simulator.SimulatedRun(request, result, "vLLM died" if result.has_crashed else None)


def toy_target(served, load, has_tier=False, max_model_len=40_960, **toy):
    """Return a simulator of toy engines. Its block size is always 16, whatever the deployment asks for."""
    blocks = served.num_blocks or 10_000
    layout = Layout(
        groups=full_attention_groups(BLOCK), block_size=BLOCK, num_blocks=blocks, max_model_len=max_model_len
    )
    if has_tier:
        layout = msgspec.structs.replace(layout, tiers=(TierLayout("offload", "0.36.0", BLOCK, None),))
    flags = [word for flag in served.flags for word in mask_flag(flag).words]
    description = EngineDescription(layout, flags, {"cache.num_gpu_blocks_override": blocks}, [], None, [])
    return ToySimulator("0.36.0", served, load.replicas, description, None, 9, **toy)


def toy_load(case, repeats=1, **toy):
    """Simulate a case, or the one in a case file, on toy engines, and return the evidence."""
    (case,) = load_cases([case]) if hasattr(case, "suffix") else [case]
    target = toy_target(resolve_deployment(case.deployment, ExtraFlags()), case.load, **toy)
    evidence = SimulatedEvidence(
        PreparedCase(case, load_workload(case, TraceAccess((), False)), None, None), target
    )
    evidence.observe(repeats)
    return evidence
