"""One GPU's memory for KV, where no flag states it. docs/guides/your-deployment.md has the method."""

from dataclasses import replace

from kvconform.deployments.deployment import MEMORY_FLAG, Deployment, GuessedCache, MeasuredCache
from kvconform.deployments.utilization import stated_utilization
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag, merged
from kvconform.models.shape import unusual_layers

GIB = 2**30
# What is neither weights nor KV: activations, CUDA graphs and the buffers of ranks. On public servers it
# took 1.7 to 7 GiB, and 21 GiB with data-parallel ranks.
_LEAST_OTHER_GIB, _MOST_OTHER_GIB, _MOST_OTHER_GIB_WITH_RANKS = 1, 12, 22
_MOST_OTHER_SHARE = 0.3  # of the GPU's memory, since vLLM gives a small GPU small batches
_ROOM_FOR_STATES = 2**14
_DEFAULT_OF_EARLIER_CASES = 0.92
_SOURCES = {
    "log": "from the start-up log",
    "metrics": "from the server's metrics",
    "option": "from --cache-tokens",
}


def spare_tokens(deployment: Deployment) -> int:
    """Windows and Mamba need some room beside a request's own tokens."""
    return _ROOM_FOR_STATES if unusual_layers(deployment.profile.config) else 0


def with_its_capacity(deployment: Deployment, default_utilization: float) -> Deployment:
    """Return the deployment with the --kv-cache-memory-bytes that its `engine.cache` comes to."""
    cache = deployment.cache
    assert cache
    if isinstance(cache, GuessedCache):
        size = _guessed_bytes(deployment, cache, stated_utilization(deployment) or default_utilization)
        origin = f"the {cache.end} end of a guess"
    else:
        size = _if_any(cache.bytes + _bytes_gained(deployment, cache, default_utilization), deployment)
        origin = _SOURCES[cache.source]
        if size != cache.bytes:
            origin += ", and moved by a guess for another TP or memory utilization"
    flags = merged(deployment.flags, [Flag(MEMORY_FLAG, (str(size),))])
    return replace(deployment, flags=flags, cache_origin=origin)


def depends_on_the_default(deployment: Deployment) -> bool:
    """Return whether the release's default --gpu-memory-utilization has a say in the cache's size."""
    cache = deployment.cache
    if cache is None:
        return False
    stated = stated_utilization(deployment)
    if isinstance(cache, GuessedCache):
        return stated is None
    return (stated is None) != (_utilization_when_measured(cache, stated) is None)


def _utilization_when_measured(cache: MeasuredCache, stated: float | None) -> float | None:
    """Return None for the default of whichever release runs."""
    if cache.utilization is not None:
        return None if cache.utilization == "default" else cache.utilization
    # An earlier `init` wrote 0.92 where no flag was given, whatever the release's default was.
    is_default = cache.gpu_memory_utilization == _DEFAULT_OF_EARLIER_CASES != stated
    return None if is_default else cache.gpu_memory_utilization


def _bytes_gained(deployment: Deployment, cache: MeasuredCache, default: float) -> int:
    """Return how much more memory is left for KV than when the cache was measured."""
    stated = stated_utilization(deployment)
    share = (stated or default) - (_utilization_when_measured(cache, stated) or default)
    gained = round(share * deployment.gpu.memory_gib * GIB)
    if deployment.gpus != cache.tp:
        gained += _weights_on_a_gpu(deployment, cache.tp) - _weights_on_a_gpu(deployment, deployment.gpus)
    return gained


def _guessed_bytes(deployment: Deployment, cache: GuessedCache, utilization: float) -> int:
    memory_gib = deployment.gpu.memory_gib
    room = int(memory_gib * GIB * utilization) - _weights_on_a_gpu(deployment, deployment.gpus)
    most = _if_any(room - _LEAST_OTHER_GIB * GIB, deployment)
    if cache.end == "high":
        return most
    other_gib = _MOST_OTHER_GIB_WITH_RANKS if deployment.dp > 1 else _MOST_OTHER_GIB
    least = room - int(min(other_gib, _MOST_OTHER_SHARE * memory_gib) * GIB)
    # A server that runs has room for one request of its full length, with a block or two to spare.
    block = (deployment.block_size or 64) * deployment.context_shards
    tokens = deployment.longest_request + spare_tokens(deployment) + 2 * block
    return min(max(least, tokens * deployment.bytes_per_token_on_a_gpu), most)


def _weights_on_a_gpu(deployment: Deployment, gpus: int) -> int:
    """Data-parallel ranks divide the experts among them, and each has a copy of all other weights."""
    weights = deployment.weights
    return (weights.total.bytes - weights.experts.bytes + weights.experts.bytes // deployment.dp) // gpus


def _if_any(size: int, deployment: Deployment) -> int:
    if size <= 0:
        raise InputError(
            f"the weights of {deployment.profile.name} leave no room for KV on {deployment.gpus} of the GPU "
            f"{deployment.gpu.name}. Name yours with --hardware, or give `init` a --startup-log."
        )
    return size
