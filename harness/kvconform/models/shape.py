"""Derives the shape of a model's KV cache from its config.json. Only an engine's `Layout` is exact."""

from collections import Counter

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import Document

_HYBRID_KEYS = ("mamba", "linear_", "hybrid", "attn_layer", "ssm_", "state_size", "full_attention_interval")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_CHOSEN = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "experts_per_token",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)


def text_model(config: Document) -> Document:
    """Return a config with its language model's keys at the top level. A multimodal model nests them."""
    nested = config.get("text_config")
    return config | nested if isinstance(nested, dict) else config


def first_number(config: Document, *keys: str) -> int:
    """Return the value of the first of these keys that holds an integer, or else 0."""
    return next((value for key in keys if isinstance(value := config.get(key), int)), 0)


def expert_count(config: Document) -> int:
    return first_number(text_model(config), *_EXPERT_COUNTS)


def experts_per_token(config: Document) -> int:
    return first_number(text_model(config), *_EXPERTS_CHOSEN) or 1


def layer_kinds(config: Document) -> list[str]:
    return [str(kind) for kind in config.get("layer_types") or config.get("layers_block_type") or ()]


def non_full_attention_kind(config: Document) -> str | None:
    """Name the kind of layer that a model has besides full attention, or return None if it has none."""
    config = text_model(config)
    kinds = set(layer_kinds(config))
    has_window = config.get("sliding_window") and config.get("use_sliding_window", True)
    if has_window or config.get("attention_chunk_size") or "sliding_attention" in kinds:
        return "sliding-window attention"
    if kinds - {"full_attention"} or any(key.startswith(_HYBRID_KEYS) and config[key] for key in config):
        return "hybrid layers"
    return None


def is_plain_attention(config: Document) -> bool:
    """Return whether a model has only full attention without MLA, so that two small layers can stand in."""
    return not (non_full_attention_kind(config) or text_model(config).get("kv_lora_rank"))


def splits_over(config: Document, gpus: int) -> bool:
    """Return whether a model's attention heads can be divided evenly over `gpus` tensor-parallel GPUs."""
    config = text_model(config)
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    return bool(heads % gpus == 0 and (kv_heads % gpus == 0 or gpus % kv_heads == 0))


def kv_shards(config: Document, gpus: int) -> int:
    """Return how many shards tensor parallelism splits a token's KV into.

    Any further GPUs hold copies. With MLA, every GPU holds a full copy.
    """
    config = text_model(config)
    kv_heads: int = config.get("num_key_value_heads") or config["num_attention_heads"]
    return 1 if config.get("kv_lora_rank") or not splits_over(config, gpus) else min(gpus, kv_heads)


def is_attention(kind: str) -> bool:
    """Return whether a layer type keeps KV for each token, which linear attention does not."""
    return "attention" in kind and "linear" not in kind


def attention_layers(config: Document) -> int:
    """Return the number of layers that keep KV for each token."""
    if kinds := layer_kinds(config):
        return sum(map(is_attention, kinds))
    if pattern := config.get("hybrid_override_pattern"):
        return str(pattern).count("*")
    period = config.get("full_attention_interval") or config.get("attn_layer_period") or 1
    return int(config["num_hidden_layers"] // period)


def head_widths(config: Document) -> tuple[int, int]:
    """Return the width of one head's key, and of its value."""
    config = text_model(config)
    if config.get("kv_lora_rank"):
        key = first_number(config, "qk_nope_head_dim") + first_number(config, "qk_rope_head_dim")
        return key, first_number(config, "v_head_dim")
    size = first_number(config, "head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return size, size


def layers_by_window(config: Document) -> Counter[int | None]:
    """Count the attention layers by how far they look back. None stands for the whole context."""
    config = text_model(config)
    has_window = config.get("use_sliding_window", True)
    windows = {
        "sliding_attention": first_number(config, "sliding_window") if has_window else 0,
        # On average, a token is halfway through its chunk.
        "chunked_attention": first_number(config, "attention_chunk_size") // 2,
    }
    if kinds := [kind for kind in layer_kinds(config) if is_attention(kind)]:
        return Counter(windows.get(kind) or None for kind in kinds)
    return Counter({windows["sliding_attention"] or None: attention_layers(config)})


def state_values(config: Document) -> int:
    """Return the number of values in one request's state, over all Mamba and linear-attention layers."""
    config = text_model(config)
    linear = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    heads, key, value = (first_number(config, name) for name in linear)
    mamba = 2 * config["hidden_size"] * first_number(config, "mamba_d_state", "ssm_state_size", "state_size")
    return int((config["num_hidden_layers"] - attention_layers(config)) * (heads * key * value or mamba))


def checkpoint_kv_type(config: Document) -> str:
    """Return the KV cache dtype that a quantized checkpoint asks for, which applies if no flag sets one."""
    settings = text_model(config).get("quantization_config") or {}
    settings = settings | settings.get("quantization", {})
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        return "nvfp4" if scheme.get("num_bits") == 4 else "fp8"
    return str(scheme).lower() if str(scheme).lower() in ("fp8", "nvfp4") else "auto"


def value_bytes(kv_type: str) -> float:
    """Return the bytes that one value of KV takes in a KV cache dtype.

    nvfp4 takes half a byte, plus a one-byte scale for every 16 values. Other quantized types are close to
    fp8.
    """
    widths = {"auto": 2, "float16": 2, "bfloat16": 2, "float32": 4}
    return 9 / 16 if kv_type.startswith("nvfp4") else widths.get(kv_type, 1)


def kv_bytes_per_token(config: Document, kv_type: str | None = None) -> int:
    """Return the bytes of KV for one token. By default, vLLM serves even a float32 model in 16 bits."""
    width = value_bytes(kv_type or checkpoint_kv_type(config))
    config = text_model(config)
    layers, heads = attention_layers(config), config["num_attention_heads"]
    if config.get("kv_lora_rank"):
        return int(layers * (config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0)) * width)
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    return int(2 * layers * (config.get("num_key_value_heads") or heads) * head_size * width)


def gib_to_bytes(gib: float) -> int:
    """Convert a cache's capacity from GiB to bytes, and raise if it is over kvconform's limit."""
    if gib > limits.TIER_GIB:
        raise InputError(f"a cache's capacity is over the limit of {limits.TIER_GIB:,} GiB")
    return int(gib * 2**30)


def chunks_that_fit(gib: float, kv_bytes_per_token: int, chunk_size: int) -> int:
    """Return how many whole chunks of KV fit into `gib` GiB."""
    chunk_bytes = kv_bytes_per_token * chunk_size
    if not chunk_bytes:
        raise InputError("this model has no attention layer, so its KV has no size for each token")
    if gib_to_bytes(gib) < chunk_bytes:
        raise InputError(f"{gib:g} GiB does not hold one chunk of {chunk_bytes:,} bytes. Give a larger size.")
    return gib_to_bytes(gib) // chunk_bytes
