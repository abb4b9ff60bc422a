"""The size of a team's cache: stated, else its server's own figure, else a guess."""

from dataclasses import replace
from typing import Literal

from msgspec import to_builtins

from kvconform.cases.engine import EngineKey, stated_size
from kvconform.clients.http import HttpClient, base_url
from kvconform.deployments.capacity import GIB, spare_tokens
from kvconform.deployments.deployment import MEMORY_FLAG, SIZE_FLAGS, Deployment, MeasuredCache
from kvconform.deployments.files.startup_log import LoggedCacheSize
from kvconform.deployments.overrides import CACHE_SIZE_FLAGS
from kvconform.deployments.utilization import default_utilization, extensible_cache_in, stated_utilization
from kvconform.engines.choice import to_start
from kvconform.engines.vllm import api
from kvconform.engines.vllm.launch import lone_server
from kvconform.errors import InputError, Unsupported, warn
from kvconform.flags.parsing import MODEL_FLAG, SPECULATION_FLAG, Flag, last_of
from kvconform.models.shape import is_simple
from kvconform.support.documents import Document
from kvconform.support.secrets import api_key

_TIMEOUT_S = 30
_LARGEST_DEFAULT_BLOCK = 64


def figures_of_server(url: str) -> LoggedCacheSize:
    """It is only asked, and is sent no request."""
    client = HttpClient(base_url(url), _TIMEOUT_S, api_key())
    if not (models := api.served_models(client)):
        raise InputError("--vllm-url: the server has no model")
    try:
        layout = api.stated_layout(api.cache_labels(client), models[0])
    except Unsupported as error:
        raise InputError(f"--vllm-url: {error}") from None
    assert layout.num_blocks
    return LoggedCacheSize(
        tokens=layout.num_blocks * layout.block_size,
        blocks=layout.num_blocks,
        block_size=layout.block_size,
        max_model_len=layout.max_model_len,
        version=client.json("/version", api.VersionResponse).version,
        flags=(Flag(MODEL_FLAG, (models[0].root or models[0].id,)),),
    )


def cache_keys(
    engine: EngineKey, stated_tokens: int | None, figures: LoggedCacheSize | None, release: str | None
) -> Document:
    """What a case's `engine` needs for it. Sizes are in bytes, which a new block size leaves as they are."""
    deployment = engine.deployment
    if stated_tokens:
        if deployment.overridden.intersection(CACHE_SIZE_FLAGS):
            raise InputError("--cache-tokens and --vllm-arg both give the cache's size. Keep one of them.")
        size, replaces = (
            stated_tokens * deployment.bytes_per_token_on_a_gpu,
            stated_size(engine.described.flags),
        )
        # A size in the deployment file does not follow a release's default, so its replacement must not.
        utilization = _utilization(deployment, None if replaces else release)
        stated = MeasuredCache("option", size, deployment.gpus, utilization, replaces=replaces or None)
        return {"cache": to_builtins(stated)} | _length_within(deployment, stated_tokens)
    if deployment.num_blocks:
        tokens = (deployment.num_blocks - 1) * (deployment.block_size or _LARGEST_DEFAULT_BLOCK)
        return _length_within(deployment, tokens * deployment.context_shards)
    if last_of(deployment.flags, MEMORY_FLAG):
        return _length_within(deployment, deployment.cache_tokens)
    if not figures:
        return {"cache": "guess"}
    source: Literal["log", "metrics"] = "metrics" if figures.blocks else "log"
    size = _bytes_of(figures, deployment)
    cache = MeasuredCache(source, size, deployment.gpus, _utilization(deployment, figures.version or release))
    tokens = figures.tokens
    if figures.is_extended and deployment.bytes_per_token_on_a_gpu:
        tokens = min(tokens, size // deployment.bytes_per_token_on_a_gpu)
    # A server may have shortened the model's length by itself.
    length = min(figures.max_model_len or deployment.longest_request, deployment.longest_request)
    own = (
        {"max_model_len": length}
        if length < deployment.longest_request and not deployment.max_model_len
        else {}
    )
    return {"cache": to_builtins(cache)} | (own or _length_within(deployment, tokens))


def _utilization(deployment: Deployment, release: str | None) -> float | Literal["default"]:
    """Return the --gpu-memory-utilization of the server whose cache was measured."""
    if stated := stated_utilization(deployment):
        return stated
    if release is None:
        return "default"
    return default_utilization(
        replace(deployment, extensible_cache=extensible_cache_in(deployment.flags)), release
    )


def stated_keys(deployment: Deployment, tokens: int) -> Document:
    no_blocks = [f"{SIZE_FLAGS['num_blocks']}=None"] if deployment.num_blocks else []
    return {"args": [f"{MEMORY_FLAG}={tokens * deployment.bytes_per_token_on_a_gpu}", *no_blocks]}


def _length_within(deployment: Deployment, tokens: int) -> Document:
    """vLLM does not start unless one request of the full length fits. A length that is stated stays."""
    room = max(tokens - spare_tokens(deployment), tokens // 2) - 2 * (
        deployment.block_size or _LARGEST_DEFAULT_BLOCK
    )
    fits = deployment.max_model_len or room >= deployment.longest_request
    return {} if fits else {"max_model_len": max(room, 2)}


def _bytes_of(figures: LoggedCacheSize, deployment: Deployment) -> int:
    """Only where every token takes the same can the tokens be turned into bytes."""
    is_split = deployment.context_shards > 1
    is_known = deployment.kv_type in (
        "auto",
        "float16",
        "bfloat16",
        "float32",
        "fp8",
        "fp8_e4m3",
        "fp8_e5m2",
        "nvfp4",
    )
    if (
        is_simple(deployment.profile.config)
        and is_known
        and not (is_split or last_of(deployment.flags, SPECULATION_FLAG))
    ):
        size = figures.tokens * deployment.bytes_per_token_on_a_gpu
        if figures.gib and abs(size / GIB - figures.gib) > 0.01 + figures.gib / 50:
            warn(
                f"the log has {figures.tokens:,} tokens in {figures.gib:g} GiB, "
                f"and here they take {size / GIB:.2f}. "
                "So its server had another model, TP or KV type. "
                f"The {'GiB' if figures.is_extended else 'tokens'} are kept."
            )
            if figures.is_extended:  # the count of tokens may be from before the cache was extended
                return int(figures.gib * GIB)
        return size
    if figures.blocks:
        return figures.blocks * _block_bytes(figures, deployment)
    if not figures.gib:
        raise InputError(
            "--startup-log: for this model it needs the line with 'Available KV cache memory' too"
        )
    return int(figures.gib * GIB)


def _block_bytes(figures: LoggedCacheSize, deployment: Deployment) -> int:
    """By the server's own release."""
    alone = replace(
        deployment, tier=None, dp=1, num_blocks=figures.blocks, max_model_len=figures.max_model_len
    )
    with lone_server(to_start(figures.version, None), alone, None) as server:
        return max(group.bytes_per_block or 0 for group in server.layout.groups)
