"""The size of one GPU's KV cache, for a deployment whose flags do not state it.

docs/guides/your-deployment.md describes the method.
"""

from dataclasses import replace

from kvconform.deployments.deployment import MEMORY_FLAG, Deployment, GuessedCache, MeasuredCache
from kvconform.deployments.utilization import stated_utilization
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag, merge_flags
from kvconform.models.shape import non_full_attention_kind

GIB = 2**30
# Overhead is the GPU memory that holds neither weights nor KV: activations, CUDA graphs and the ranks'
# buffers. On public servers it took 1.7 to 7 GiB, and 21 GiB with data-parallel ranks.
_MIN_OVERHEAD_GIB = 1
_MAX_OVERHEAD_GIB = 12
_MAX_OVERHEAD_GIB_WITH_DP = 22
# Overhead is capped at this share of the GPU's memory, because vLLM gives a small GPU small batches.
_MAX_OVERHEAD_SHARE = 0.3
_SPARE_TOKENS = 2**14
_LEGACY_DEFAULT_UTILIZATION = 0.92
_ORIGINS = {
    "log": "from the start-up log",
    "metrics": "from the server's metrics",
    "option": "from --cache-tokens",
}


def spare_tokens(deployment: Deployment) -> int:
    """Return the cache capacity, in tokens, that a model needs beyond the tokens of a request.

    Sliding-window attention and Mamba state need some. Full attention needs none.
    """
    return _SPARE_TOKENS if non_full_attention_kind(deployment.profile.config) else 0


def with_cache_size(deployment: Deployment, default_utilization: float) -> Deployment:
    """Return the deployment with a --kv-cache-memory-bytes flag that is computed from its `engine.cache`."""
    cache = deployment.cache
    assert cache
    if isinstance(cache, GuessedCache):
        size = _guessed_bytes(deployment, cache, stated_utilization(deployment) or default_utilization)
        origin = f"the {cache.end} end of a guess"
    else:
        size = _require_positive(
            cache.bytes + _bytes_gained(deployment, cache, default_utilization), deployment
        )
        origin = _ORIGINS[cache.source]
        if size != cache.bytes:
            origin += ", and moved by a guess for another TP or memory utilization"
    flags = merge_flags(deployment.flags, [Flag(MEMORY_FLAG, (str(size),))])
    return replace(deployment, flags=flags, cache_origin=origin)


def depends_on_default_utilization(deployment: Deployment) -> bool:
    """Return whether the KV cache's size depends on the release's default --gpu-memory-utilization."""
    cache = deployment.cache
    if cache is None:
        return False
    stated = stated_utilization(deployment)
    if isinstance(cache, GuessedCache):
        return stated is None
    return (stated is None) != (_utilization_when_measured(cache, stated) is None)


def _utilization_when_measured(cache: MeasuredCache, stated: float | None) -> float | None:
    """Return the --gpu-memory-utilization at which the cache was measured.

    None stands for the default of whichever release is running.
    """
    if cache.utilization is not None:
        return None if cache.utilization == "default" else cache.utilization
    # Earlier versions of `init` wrote 0.92 where no flag was given, whatever the release's default was.
    if cache.gpu_memory_utilization == _LEGACY_DEFAULT_UTILIZATION and stated != _LEGACY_DEFAULT_UTILIZATION:
        return None
    return cache.gpu_memory_utilization


def _bytes_gained(deployment: Deployment, cache: MeasuredCache, default: float) -> int:
    """Return how much more memory is left for KV than when the cache was measured."""
    stated = stated_utilization(deployment)
    share = (stated or default) - (_utilization_when_measured(cache, stated) or default)
    gained = round(share * deployment.gpu.memory_gib * GIB)
    if deployment.gpus != cache.tp:
        gained += weight_bytes_per_gpu(deployment, cache.tp) - weight_bytes_per_gpu(
            deployment, deployment.gpus
        )
    return gained


def _guessed_bytes(deployment: Deployment, cache: GuessedCache, utilization: float) -> int:
    """Return the bytes of one GPU's KV cache at the low or the high end of the guessed range."""
    memory_gib = deployment.gpu.memory_gib
    free_bytes = int(memory_gib * GIB * utilization) - weight_bytes_per_gpu(deployment, deployment.gpus)
    high = _require_positive(free_bytes - _MIN_OVERHEAD_GIB * GIB, deployment)
    if cache.end == "high":
        return high
    overhead_gib = _MAX_OVERHEAD_GIB_WITH_DP if deployment.expert_ranks > 1 else _MAX_OVERHEAD_GIB
    low = free_bytes - int(min(overhead_gib, _MAX_OVERHEAD_SHARE * memory_gib) * GIB)
    # vLLM only starts if its cache holds one request of the full length, with a block or two to spare.
    block_tokens = (deployment.block_size or 64) * deployment.context_shards
    tokens = deployment.longest_request + spare_tokens(deployment) + 2 * block_tokens
    return min(max(low, tokens * deployment.bytes_per_token_per_gpu), high)


def weight_bytes_per_gpu(deployment: Deployment, gpus: int) -> int:
    """Return the bytes of weights on each GPU, if each pipeline stage has `gpus` GPUs.

    Data-parallel ranks divide the experts among them, and each rank has a copy of all other weights.
    """
    weights = deployment.weights
    on_one_rank = (
        weights.total.bytes - weights.experts.bytes + weights.experts.bytes // deployment.expert_ranks
    )
    return on_one_rank // (gpus * deployment.stages)


def _require_positive(size: int, deployment: Deployment) -> int:
    """Return a KV cache size, or raise InputError if the weights leave no memory for the cache."""
    if size <= 0:
        raise InputError(
            f"the weights of {deployment.profile.name} leave no memory for the KV cache on "
            f"{deployment.engine_gpus} x {deployment.gpu.name}. Name your GPU with --hardware, or give "
            "`kvconform init` your server's --startup-log."
        )
    return size
