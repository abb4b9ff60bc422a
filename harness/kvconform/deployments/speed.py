"""Step times from the model's size and the GPU's published rates. docs/load.md has the method."""

from msgspec.structs import replace

from kvconform.deployments.deployment import Deployment
from kvconform.load import Attention, Experts, Speed, StatedSpeed
from kvconform.models import shape
from kvconform.models.weights import head_widths, layers_by_window, state_values, weight_bits, weights_of

# The share of a published rate that is reached: by long reads of weights and KV, and by all else.
_WHEN_STREAMING, _OTHERWISE = 0.8, 0.5
_LAYER_MS = 0.05  # some ten kernels, of 5 microseconds each however little they do
# How often each GPU reads or writes a token's hidden state: in a layer's two norms and four projections,
# and on the way to and from one expert.
_PASSES_IN_A_LAYER, _PASSES_FOR_AN_EXPERT = 12, 3
_BYTES_OF_AN_ACTIVATION = 2


def default_speed(deployment: Deployment, quantization: str | None) -> Speed:
    config, rates, gpus = deployment.profile.config, deployment.gpu.rates, deployment.gpus
    weights, bits = weights_of(config), weight_bits(config, quantization)
    hidden_bytes = weights.hidden_size * _BYTES_OF_AN_ACTIVATION
    expert_gpus = gpus * deployment.dp

    def reading(size: float) -> float:
        return size / (rates.memory_gb_s * 1e6 * _WHEN_STREAMING)

    def passing(count: int) -> float:
        return count * hidden_bytes / (rates.memory_gb_s * 1e6 * _OTHERWISE)

    def multiplying(products: float, bits: int = bits) -> float:
        tflops = rates.tflops_8_bit if bits == 8 else rates.tflops_16_bit
        return 2 * products / (tflops * 1e9 * _OTHERWISE)

    def summing_over(ranks: int) -> float:
        """Once in each layer, as a ring."""
        return weights.layers * hidden_bytes * 2 * (ranks - 1) / ranks / (rates.link_gb_s * 1e6 * _OTHERWISE)

    token_ms = multiplying(weights.dense / gpus) + passing(_PASSES_IN_A_LAYER * weights.layers)
    token_ms += summing_over(gpus) * (1 if weights.experts else 2)
    expert_ms = multiplying(weights.experts * weights.expert_share / expert_gpus)
    expert_ms += passing(_PASSES_FOR_AN_EXPERT * weights.expert_visits) + summing_over(expert_gpus)
    state_ms = reading(2 * state_values(config) * _BYTES_OF_AN_ACTIVATION / gpus)  # read, and written back

    windows = layers_by_window(config)
    kv_ms = reading(deployment.bytes_per_token / shape.kv_shards(config, gpus)) / max(windows.total(), 1)
    heads = shape.text_model(config)["num_attention_heads"]
    pair_ms = multiplying(heads * sum(head_widths(config)) / gpus, 16)
    return Speed(
        step_ms=_LAYER_MS * weights.layers + reading((weights.dense + weights.head) * bits / 8 / gpus),
        decode_ms=token_ms + state_ms + multiplying(weights.head / gpus),
        prefill_ms=token_ms,
        attention=tuple(
            Attention(window, layers * kv_ms, layers * pair_ms)
            for window, layers in windows.items()
            if layers
        ),
        experts=Experts(
            reading(weights.experts * bits / 8 / expert_gpus), weights.expert_share, expert_ms, expert_ms
        )
        if weights.experts
        else None,
        tier_gb_s=rates.host_gb_s * _WHEN_STREAMING,
    )


def with_stated(speed: Speed, stated: StatedSpeed) -> Speed:
    links = {
        name: rate for name in ("tier_gb_s", "disk_gb_s", "peer_gb_s") if (rate := getattr(stated, name))
    }
    speed = replace(speed, **links)
    if stated.step_ms is not None:
        speed = replace(
            speed, step_ms=stated.step_ms, experts=speed.experts and replace(speed.experts, read_ms=0)
        )
    for term, value in {"decode_ms": stated.decode_ms, "prefill_ms": stated.prefill_ms}.items():
        if value is not None:
            speed = replace(
                speed,
                **{term: value},
                attention=tuple(replace(one, **{term: 0}) for one in speed.attention),
                experts=speed.experts and replace(speed.experts, **{term: 0}),
            )
    return speed
