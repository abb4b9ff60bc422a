"""The obvious changes for each cause of misses. None is recommended until a rerun has proven it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kvconform.connectors.in_engine import OFFLOAD_FLAG
from kvconform.deployments.capacity import GIB, weight_bytes_per_gpu
from kvconform.deployments.deployment import CACHING_FLAG, MEMORY_FLAG, SIZE_FLAGS, TP_FLAG, Deployment
from kvconform.estimates.miss_causes import MissCause
from kvconform.flags.parsing import EVENTS_FLAG, last_flag, parse_size_flag
from kvconform.layout import SLIDING_WINDOW, Layout
from kvconform.load import Load
from kvconform.models.shape import splits_over
from kvconform.records.explanation import Change
from kvconform.support.documents import Scalar
from kvconform.tokenization.volatile.search import VolatilePart
from kvconform.weightless.protocol import FOLLOWS_KV_EVENTS, Routing

_NEW_ROUTER = "That router in front of the engines."
_NEW_ROUTER_WITH_EVENTS = "That router in front of the engines, which must publish KV events."
_ROUTERS: dict[Routing, tuple[str, str]] = {
    "session": (
        "Send each session to one {}",
        "A router that hashes a session header, which clients must send. The load can become uneven.",
    ),
    "cache_aware": ("Choose each {} with vllm-router's cache_aware policy", _NEW_ROUTER),
    "llm_d": ("Choose each {} with llm-d's default scorers", _NEW_ROUTER),
    "llm_d_precise": ("Choose each {} with llm-d's precise prefix index", _NEW_ROUTER_WITH_EVENTS),
    "dynamo": ("Choose each {} with Dynamo's KV router", _NEW_ROUTER_WITH_EVENTS),
    "prefixaware": (
        "Choose each {} with production-stack's prefixaware logic",
        f"{_NEW_ROUTER} It ignores the load.",
    ),
}
_SMALL_BLOCK = 16
_RETENTION_FLAG, _MATCH_UNIT_FLAG = "--prefix-cache-retention-interval", "--prefix-match-unit"
_RETENTION_TOKENS = 1024
# More KV must leave this share of a GPU's memory for activations, and is worth a rerun from this growth on.
_RESERVED_SHARE, _MIN_GROWTH = 0.08, 1.15
_TIER_TIMES_THE_GPUS, _MAX_TIER_GIB = 4, 1024
_MAX_TP = 8


@dataclass(frozen=True)
class Situation:
    """What is known of a case when its changes are chosen."""

    served: Deployment
    load: Load
    layout: Layout
    settings: Mapping[str, Scalar]
    """The settings that the release resolved, which show the flags that it has."""
    parts: Sequence[VolatilePart]
    is_size_guessed: bool
    has_filled_a_cache: bool = False


def changes_for(cause: MissCause, situation: Situation) -> list[Change]:
    """Return the changes that are worth a rerun if a cause is large."""
    match cause:
        case "prompt_change":
            return [prompt_repair(situation.parts)] if situation.parts else []
        case "routing" | "not_yet_computed":
            return list(_routers(situation))
        case "block_rounding":
            return list(_finer_hits(situation))
        case "state_not_kept":
            # A release may keep a state only where it sees a prompt branch off a prefix that is still cached.
            may_depend_on_size = situation.has_filled_a_cache and situation.layout.prefix_caching
            return [*_more_states(situation), *(_more_capacity(situation) if may_depend_on_size else ())]
        case "evicted":
            return [*_more_capacity(situation), *_routers(situation)]
    return []


def prompt_repair(parts: Sequence[VolatilePart]) -> Change:
    """Return the change that neutralises all the volatile parts of the prompts."""
    steps = dict.fromkeys(part.fix for part in parts)
    costs = dict.fromkeys(part.cost for part in parts if part.cost)
    return Change("prompt_change", ". ".join(steps), " ".join(["A change to the client.", *costs]), None)


def _flag(cause: MissCause, name: str, value: object, cost: str) -> Change:
    return Change(cause, f"Add {name} {value}", cost, (name, str(value)))


def _routers(situation: Situation) -> Iterator[Change]:
    load = situation.load
    replicas = max(load.replicas, load.prefill_replicas)
    if replicas == 1 and situation.layout.ranks == 1:
        return
    if load.routing in FOLLOWS_KV_EVENTS and not load.needs_kv_events:
        text = f"Publish KV events to the router with {EVENTS_FLAG} (load.router.kv_events: true)"
        yield Change(
            "routing", text, "A connection from each engine to the router.", ("router.kv_events", "true")
        )
    target = "replica" if replicas > 1 else "data-parallel rank"
    # The rerun gives the new router its defaults, so the user has to drop the old router's settings too.
    defaults = ", with no load.router" if load.router else ""
    for name, (text, cost) in _ROUTERS.items():
        if name != load.routing:
            step = f"{text.format(target)} (load.routing: {name}{defaults})"
            yield Change("routing", step, cost, ("routing", name))


def _match_unit(situation: Situation) -> Iterator[Change]:
    layout = situation.layout
    unit = layout.match_unit or layout.block_size
    if (
        "cache.prefix_match_unit" in situation.settings
        and not layout.resumes_anywhere
        and unit > _SMALL_BLOCK
    ):
        cost = "Partial blocks are copied when they are cached and hit, and vLLM hashes in smaller units."
        yield _flag("block_rounding", _MATCH_UNIT_FLAG, _SMALL_BLOCK, cost)


def _finer_hits(situation: Situation) -> Iterator[Change]:
    yield from _match_unit(situation)
    # vLLM raises the block size of a Mamba model until a block holds one state, whatever the flag says.
    if situation.layout.block_size > _SMALL_BLOCK and not situation.layout.has_mamba_state:
        cost = "Some attention backends need larger blocks, or are faster with them."
        yield _flag("block_rounding", SIZE_FLAGS["block_size"], _SMALL_BLOCK, cost)


def _more_states(situation: Situation) -> Iterator[Change]:
    layout = situation.layout
    if not layout.prefix_caching:
        yield Change(
            "state_not_kept", f"Add {CACHING_FLAG}", "vLLM hashes every prompt.", (CACHING_FLAG, "true")
        )
        return
    if (
        not layout.resumes_anywhere
        and situation.settings.get("cache.prefix_cache_retention_interval") is not None
    ):
        cost = "The windows or states that are kept take cache capacity, so more is evicted."
        yield _flag("state_not_kept", _RETENTION_FLAG, None, cost)
        interval = math.lcm(_RETENTION_TOKENS, layout.block_size)
        has_windows = any(group.kind == SLIDING_WINDOW for group in layout.groups)
        if has_windows and not 0 < (layout.retention_interval or 0) <= interval:
            yield _flag("state_not_kept", _RETENTION_FLAG, interval, cost)
    yield from _match_unit(situation)


def _more_capacity(situation: Situation) -> Iterator[Change]:
    served, layout = situation.served, situation.layout
    assert layout.num_blocks
    size_flag = last_flag(served.flags, MEMORY_FLAG)
    block_bytes = max(group.bytes_per_block or 0 for group in layout.groups)
    gpu_bytes = layout.num_blocks * block_bytes
    if served.num_blocks:
        cost = f"{_size_text(gpu_bytes)} more memory on each GPU."
        yield _flag("evicted", SIZE_FLAGS["num_blocks"], 2 * served.num_blocks, cost)
    else:
        gpu_bytes = (size_flag and parse_size_flag(size_flag, 2**63)) or gpu_bytes
        if (size_flag or situation.is_size_guessed) and not served.kv_type.startswith(("fp8", "nvfp4")):
            cost = "KV is stored in 8 bits, which can lower the quality of outputs."
            yield _flag("evicted", "--kv-cache-dtype", "fp8", cost)
        yield from _more_gpu_memory(situation, gpu_bytes)
    yield from _larger_tier(situation, gpu_bytes * served.engine_gpus)


def _more_gpu_memory(situation: Situation, now: int) -> Iterator[Change]:
    """Yield a KV cache of up to twice the size if the GPU has room for it, and otherwise twice the GPUs."""
    served = situation.served
    weights = weight_bytes_per_gpu(served, served.gpus) if served.profile.weights else 0
    size = min(2 * now, int(served.gpu.memory_gib * GIB * (1 - _RESERVED_SHARE)) - weights)
    unit, suffix = (GIB, "G") if size >= 8 * GIB or not size % GIB else (2**20, "M")
    if size // unit * unit >= _MIN_GROWTH * now and not situation.is_size_guessed:
        cost = f"{_size_text(size // unit * unit - now)} more memory on each GPU."
        yield _flag("evicted", MEMORY_FLAG, f"{size // unit}{suffix}", cost)
    elif 2 * served.gpus <= _MAX_TP and splits_over(served.profile.config, 2 * served.gpus):
        yield _flag("evicted", TP_FLAG, 2 * served.gpus, "Twice the GPUs.")


def _larger_tier(situation: Situation, engine_bytes: int) -> Iterator[Change]:
    served = situation.served
    now = served.tier_bytes or 0
    if served.connector and not (now and situation.layout.cache_tier):
        return
    gib = min(math.ceil(max(_TIER_TIMES_THE_GPUS * engine_bytes, 2 * now) / GIB), _MAX_TIER_GIB)
    if gib * GIB < _MIN_GROWTH * now:
        return
    cost = f"{_size_text(gib * GIB - now)}{' more' if now else ''} of host memory for each engine."
    if not served.connector:
        yield _flag("evicted", OFFLOAD_FLAG, gib, cost)
        return
    is_per_gpu = served.connector.kind.is_sized_for_one_gpu
    stated = math.ceil(gib / served.engine_gpus) if is_per_gpu else gib
    unit = "GiB for each GPU" if is_per_gpu else "GiB"
    text = f"Raise the capacity of {served.connector.name} to {stated} {unit}"
    yield Change("evicted", text, cost, (OFFLOAD_FLAG, str(stated)))


def _size_text(size: int) -> str:
    return f"{size / GIB:,.1f} GiB".replace(".0 ", " ") if size >= GIB else f"{size / 2**20:,.0f} MiB"
