"""How large a model's weights are, by its config.json. That no release has a say keeps two of them alike."""

from collections import Counter
from dataclasses import dataclass

from kvconform.models import shape
from kvconform.support.documents import Document

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_EXPERTS_CHOSEN = ("num_experts_per_tok", "top_k_experts", "experts_per_token")
_FOUR_BITS = ("fp4", "awq", "gptq", "int4", "bitsandbytes")
_EIGHT_BITS = ("fp8", "int8", "modelopt")
_MATRICES_OF_AN_MLP = 3


@dataclass(frozen=True)
class Weights:
    """Counts of parameters. A Mamba layer is taken to be as large as one of attention."""

    layers: int
    hidden_size: int
    dense: int
    """Those that every token of a prompt meets."""
    head: int
    """Those that only a token of output meets."""
    experts: int
    expert_share: float
    expert_visits: int
    """The experts that one token passes through, in all layers."""


def weights_of(config: Document) -> Weights:
    config = shape.text_model(config)
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    mlp_size = _first(config, "intermediate_size") or 4 * hidden
    count, chosen = _first(config, *_EXPERT_COUNTS), _first(config, *_EXPERTS_CHOSEN) or 1
    sparse_layers = layers - _first(config, "first_k_dense_replace") if count > 1 else 0
    expert_size = _first(config, "moe_intermediate_size") or mlp_size
    shared_size = _first(config, "shared_expert_intermediate_size") or (
        _first(config, "n_shared_experts") * expert_size
    )
    always = (layers - sparse_layers) * mlp_size + sparse_layers * shared_size
    return Weights(
        layers=layers,
        hidden_size=hidden,
        dense=layers * _projections(config) + _MATRICES_OF_AN_MLP * hidden * always,
        head=hidden * _first(config, "vocab_size"),
        experts=sparse_layers * count * _MATRICES_OF_AN_MLP * hidden * expert_size,
        expert_share=min(chosen / count, 1) if sparse_layers else 0,
        expert_visits=sparse_layers * chosen,
    )


def _first(config: Document, *keys: str) -> int:
    return next((value for key in keys if isinstance(value := config.get(key), int)), 0)


def head_widths(config: Document) -> tuple[int, int]:
    """Of a key and of a value."""
    config = shape.text_model(config)
    if config.get("kv_lora_rank"):
        return _first(config, "qk_nope_head_dim") + _first(config, "qk_rope_head_dim"), _first(
            config, "v_head_dim"
        )
    size = _first(config, "head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return size, size


def _projections(config: Document) -> int:
    hidden, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    key, value = head_widths(config)
    if rank := _first(config, "kv_lora_rank"):
        query_rank = _first(config, "q_lora_rank")
        query = query_rank * (hidden + heads * key) if query_rank else hidden * heads * key
        return query + rank * (hidden + heads * (key + value)) + heads * value * hidden
    return hidden * (key + value) * (heads + (_first(config, "num_key_value_heads") or heads))


def layers_by_window(config: Document) -> Counter[int | None]:
    """Of the attention layers. None stands for the whole context."""
    config = shape.text_model(config)
    windows = {
        "sliding_attention": _first(config, "sliding_window") * config.get("use_sliding_window", True),
        "chunked_attention": _first(config, "attention_chunk_size") // 2,  # a token is halfway, on average
    }
    if kinds := [kind for kind in shape.layer_kinds(config) if shape.is_attention(kind)]:
        return Counter(windows.get(kind) or None for kind in kinds)
    return Counter({windows["sliding_attention"] or None: shape.attention_layers(config)})


def state_values(config: Document) -> int:
    """Of one request, in all Mamba and linear layers."""
    config = shape.text_model(config)
    linear = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    heads, key, value = (_first(config, name) for name in linear)
    mamba = 2 * config["hidden_size"] * _first(config, "mamba_d_state", "ssm_state_size", "state_size")
    return int(
        (config["num_hidden_layers"] - shape.attention_layers(config)) * (heads * key * value or mamba)
    )


def weight_bits(config: Document, quantization: str | None) -> int:
    """`quantization` is the serve flag's value, which wins over the checkpoint's."""
    stated = shape.text_model(config).get("quantization_config")
    stated = stated if isinstance(stated, dict) and not quantization else {}
    stated = stated | stated.get("quantization", {})
    groups = [group.get("weights") or {} for group in (stated.get("config_groups") or {}).values()]
    if bits := _first(stated, "bits") or max((_first(group, "num_bits") for group in groups), default=0):
        return bits
    name = f"{quantization} {stated.get('quant_method')} {stated.get('quant_algo')}".lower()
    if any(word in name for word in _FOUR_BITS):
        return 4
    return 8 if any(word in name for word in _EIGHT_BITS) else 16
