"""Finds the size of the user's KV cache: as stated, else as the server reports it, else by a guess."""

from dataclasses import replace
from typing import Literal

from msgspec import to_builtins

from kvconform.cases.engine import EngineKey, cache_size_flags_text
from kvconform.clients.http import HttpClient, base_url
from kvconform.deployments.capacity import GIB, spare_tokens
from kvconform.deployments.deployment import MEMORY_FLAG, SIZE_FLAGS, Deployment, MeasuredCache
from kvconform.deployments.files.startup_log import LoggedCacheSize
from kvconform.deployments.overrides import CACHE_SIZE_FLAGS
from kvconform.deployments.utilization import default_utilization, extensible_cache_flag, stated_utilization
from kvconform.engines.choice import choose_engine_to_start
from kvconform.engines.vllm import api
from kvconform.engines.vllm.launch import standalone_server
from kvconform.errors import InputError, Unsupported, warn
from kvconform.flags.parsing import MODEL_FLAG, SPECULATION_FLAG, Flag, last_flag
from kvconform.models.shape import is_plain_attention
from kvconform.support.documents import Document
from kvconform.support.secrets import api_key

_TIMEOUT_S = 30
_LARGEST_DEFAULT_BLOCK = 64


def read_server_cache_size(url: str) -> LoggedCacheSize:
    """Return the cache size that a running server reports. The server is sent no inference request."""
    client = HttpClient(base_url(url), _TIMEOUT_S, api_key())
    if not (models := api.served_models(client)):
        raise InputError("--vllm-url: the server lists no model. Give the address of a running vLLM server.")
    try:
        layout = api.layout_from_metrics(api.cache_labels(client), models[0])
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
    engine: EngineKey, stated_tokens: int | None, logged_size: LoggedCacheSize | None, release: str | None
) -> Document:
    """Return the keys of a case's `engine` that give it the cache size of the user's deployment.

    Sizes are stored in bytes, so that they still hold when a release changes the block size.
    """
    deployment = engine.deployment
    if stated_tokens:
        if deployment.overridden.intersection(CACHE_SIZE_FLAGS):
            raise InputError("--cache-tokens and --vllm-arg both give the cache's size. Keep one of them.")
        size = stated_tokens * deployment.bytes_per_token_per_gpu
        replaces = cache_size_flags_text(engine.described.flags)
        # A size in the deployment file does not follow a release's default, so its replacement must not.
        utilization = _utilization(deployment, None if replaces else release)
        stated = MeasuredCache("option", size, deployment.gpus, utilization, replaces=replaces or None)
        return {"cache": to_builtins(stated)} | _length_limit_keys(deployment, stated_tokens)
    if deployment.num_blocks:
        tokens = (deployment.num_blocks - 1) * (deployment.block_size or _LARGEST_DEFAULT_BLOCK)
        return _length_limit_keys(deployment, tokens * deployment.context_shards)
    if last_flag(deployment.flags, MEMORY_FLAG):
        return _length_limit_keys(deployment, deployment.cache_tokens)
    if not logged_size:
        return {"cache": "guess"}
    source: Literal["log", "metrics"] = "metrics" if logged_size.blocks else "log"
    size = _cache_bytes(logged_size, deployment)
    cache = MeasuredCache(
        source, size, deployment.gpus, _utilization(deployment, logged_size.version or release)
    )
    tokens = logged_size.tokens
    if logged_size.is_extended and deployment.bytes_per_token_per_gpu:
        tokens = min(tokens, size // deployment.bytes_per_token_per_gpu)
    # A server may have shortened the model's length by itself.
    length = min(logged_size.max_model_len or deployment.longest_request, deployment.longest_request)
    if length < deployment.longest_request and not deployment.max_model_len:
        return {"cache": to_builtins(cache), "max_model_len": length}
    return {"cache": to_builtins(cache)} | _length_limit_keys(deployment, tokens)


def _utilization(deployment: Deployment, release: str | None) -> float | Literal["default"]:
    """Return the --gpu-memory-utilization of the server whose cache was measured."""
    if stated := stated_utilization(deployment):
        return stated
    if release is None:
        return "default"
    return default_utilization(
        replace(deployment, extensible_cache=extensible_cache_flag(deployment.flags)), release
    )


def cache_size_args(deployment: Deployment, tokens: int) -> Document:
    """Return the `engine.args` that size the KV cache to hold `tokens`, in place of any stated size."""
    no_blocks = [f"{SIZE_FLAGS['num_blocks']}=None"] if deployment.num_blocks else []
    return {"args": [f"{MEMORY_FLAG}={tokens * deployment.bytes_per_token_per_gpu}", *no_blocks]}


def _length_limit_keys(deployment: Deployment, tokens: int) -> Document:
    """Return a `max_model_len` key if a cache of `tokens` is too small for the model's full length.

    vLLM does not start unless one request of the full length fits. A length that the user stated is kept.
    """
    block_size = deployment.block_size or _LARGEST_DEFAULT_BLOCK
    usable_tokens = max(tokens - spare_tokens(deployment), tokens // 2) - 2 * block_size
    fits = deployment.max_model_len or usable_tokens >= deployment.longest_request
    return {} if fits else {"max_model_len": max(usable_tokens, 2)}


def _cache_bytes(logged_size: LoggedCacheSize, deployment: Deployment) -> int:
    """Return the bytes of KV cache on one GPU, from the size that a server logged or reported.

    A count of tokens converts to bytes only if every token takes the same memory. For other deployments, this
    uses the reported blocks or GiB.
    """
    is_context_parallel = deployment.context_shards > 1
    is_known_kv_type = deployment.kv_type in (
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
        is_plain_attention(deployment.profile.config)
        and is_known_kv_type
        and not (is_context_parallel or last_flag(deployment.flags, SPECULATION_FLAG))
    ):
        size = logged_size.tokens * deployment.bytes_per_token_per_gpu
        if logged_size.gib and abs(size / GIB - logged_size.gib) > 0.01 + logged_size.gib / 50:
            warn(
                f"the start-up log has a KV cache of {logged_size.tokens:,} tokens in "
                f"{logged_size.gib:g} GiB, and in this deployment they would take {size / GIB:.2f} GiB. "
                "So the log's server had another model, TP size or KV cache dtype. "
                f"kvconform uses the log's {'GiB' if logged_size.is_extended else 'count of tokens'}. "
                "Check that the log is from this deployment."
            )
            if logged_size.is_extended:  # The token count may be from before vLLM extended the cache.
                return int(logged_size.gib * GIB)
        return size
    if logged_size.blocks:
        return logged_size.blocks * _block_bytes(logged_size, deployment)
    if not logged_size.gib:
        raise InputError(
            "--startup-log: for this model, the log also needs the line with 'Available KV cache memory'. "
            "Give the server's whole log from its start."
        )
    return int(logged_size.gib * GIB)


def _block_bytes(logged_size: LoggedCacheSize, deployment: Deployment) -> int:
    """Return the bytes of one KV block, by starting the server's vLLM release without weights."""
    single_engine = replace(
        deployment,
        connector=None,
        dp=1,
        num_blocks=logged_size.blocks,
        max_model_len=logged_size.max_model_len,
    )
    with standalone_server(choose_engine_to_start(logged_size.version, None), single_engine, None) as server:
        return max(group.bytes_per_block or 0 for group in server.layout.groups)
