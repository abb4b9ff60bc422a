"""Step times from the model's size and the GPU's published rates. docs/concepts/load.md has the method."""

from msgspec.structs import replace

from kvconform.deployments.deployment import Deployment
from kvconform.load import StatedStepTimes
from kvconform.models import shape
from kvconform.models.quantization import quantization_of
from kvconform.models.weights import WeightSize
from kvconform.weightless.protocol import AttentionTimes, ExpertTimes, StepTimes

# The share of a published rate that is reached: by long reads of weights and KV, and by all else.
_WHEN_STREAMING, _OTHERWISE = 0.8, 0.5
_LAYER_MS = 0.05  # some ten kernels, of 5 microseconds each however little they do
# How often each GPU reads or writes a token's hidden state: in a layer's two norms and four projections,
# and on the way to and from one expert.
_PASSES_IN_A_LAYER, _PASSES_FOR_AN_EXPERT = 12, 3
_BYTES_OF_AN_ACTIVATION = 2


def default_speed(deployment: Deployment) -> StepTimes:
    """Return the step times of a deployment `as_served`, whose profile has its weights."""
    config, rates, gpus = deployment.profile.config, deployment.gpu, deployment.gpus
    weights, text = deployment.weights, shape.text_model(config)
    layers, hidden_bytes = int(text["num_hidden_layers"]), int(text["hidden_size"]) * _BYTES_OF_AN_ACTIVATION
    quantization = quantization_of(config, deployment.quantization)
    expert_gpus, chosen = gpus * deployment.dp, shape.experts_per_token(config)
    expert_share = min(chosen / (shape.expert_count(config) or 1), 1)
    has_experts = weights.experts.parameters > 0

    def reading(size: float) -> float:
        return size / (rates.memory_gb_s * 1e6 * _WHEN_STREAMING)

    def passing(count: int) -> float:
        return count * hidden_bytes / (rates.memory_gb_s * 1e6 * _OTHERWISE)

    def multiplying(products: float, tflops: float = rates.tflops_16_bit) -> float:
        return 2 * products / (tflops * 1e9 * _OTHERWISE)

    def multiplying_by(part: WeightSize, share: float) -> float:
        # A checkpoint in 8 bits may still keep one part in 16.
        is_8_bit = quantization and quantization.bits == 8 and part.bytes < 1.5 * part.parameters
        return multiplying(part.parameters * share, rates.tflops_8_bit if is_8_bit else rates.tflops_16_bit)

    def summing_over(ranks: int) -> float:
        """Once in each layer, as a ring."""
        return layers * hidden_bytes * 2 * (ranks - 1) / ranks / (rates.link_gb_s * 1e6 * _OTHERWISE)

    token_ms = multiplying_by(weights.dense, 1 / gpus) + passing(_PASSES_IN_A_LAYER * layers)
    token_ms += summing_over(gpus) * (1 if has_experts else 2)
    expert_ms = multiplying_by(weights.experts, expert_share / expert_gpus)
    expert_ms += passing(_PASSES_FOR_AN_EXPERT * weights.expert_layers * chosen) + summing_over(expert_gpus)
    state_bytes = shape.state_values(config) * _BYTES_OF_AN_ACTIVATION
    state_ms = reading(2 * state_bytes / gpus)  # read, and written back

    windows = shape.layers_by_window(config)
    kv_ms = reading(deployment.bytes_per_token_on_a_gpu) / max(windows.total(), 1)
    pair_ms = multiplying(text["num_attention_heads"] * sum(shape.head_widths(config)) / gpus)
    return StepTimes(
        step_ms=_LAYER_MS * layers + reading((weights.dense + weights.head).bytes / gpus),
        decode_ms=token_ms + state_ms + multiplying_by(weights.head, 1 / gpus),
        prefill_ms=token_ms,
        attention=tuple(
            AttentionTimes(window, count * kv_ms, count * pair_ms)
            for window, count in windows.items()
            if count
        ),
        experts=ExpertTimes(reading(weights.experts.bytes / expert_gpus), expert_share, expert_ms, expert_ms)
        if has_experts
        else None,
        tier_gb_s=rates.host_gb_s * _WHEN_STREAMING,
    )


def with_stated(speed: StepTimes, stated: StatedStepTimes) -> StepTimes:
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
