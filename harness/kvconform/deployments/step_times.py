"""The modelled time of an engine step, from the model's size and the GPU's published rates.

docs/concepts/load.md describes the method.
"""

from msgspec.structs import replace

from kvconform.deployments.deployment import Deployment
from kvconform.load import StatedStepTimes
from kvconform.models import shape
from kvconform.models.quantization import quantization_of
from kvconform.models.weights import WeightSize
from kvconform.weightless.protocol import AttentionTimes, ExpertTimes, StepTimes

# Long reads of weights and KV reach 80% of the GPU's published rate, and all other work reaches 50%.
_STREAMING_EFFICIENCY = 0.8
_OTHER_EFFICIENCY = 0.5
# A layer runs about ten kernels, and each takes 5 microseconds however little it does.
_LAYER_MS = 0.05
# Each GPU reads or writes a token's hidden state this often in a layer's two norms and four projections.
_ACCESSES_PER_LAYER = 12
# A token's hidden state is read or written this often on the way to and from one expert.
_ACCESSES_PER_EXPERT = 3
_ACTIVATION_BYTES = 2


def default_step_times(deployment: Deployment) -> StepTimes:
    """Return the default times of a step, through all its pipeline stages.

    The deployment must come from `resolve_deployment`, and its profile must have `weights`.
    """
    config = deployment.profile.config
    rates = deployment.gpu
    gpus = deployment.gpus
    weights = deployment.weights
    text_config = shape.text_model(config)
    layers = int(text_config["num_hidden_layers"])
    hidden_bytes = int(text_config["hidden_size"]) * _ACTIVATION_BYTES
    quantization = quantization_of(config, deployment.quantization)
    expert_gpus = gpus * deployment.expert_ranks
    experts_per_token = shape.experts_per_token(config)
    expert_share = min(experts_per_token / (shape.expert_count(config) or 1), 1)
    has_experts = weights.experts.parameters > 0

    def read_ms(size: float) -> float:
        return size / (rates.memory_gb_s * 1e6 * _STREAMING_EFFICIENCY)

    def hidden_state_ms(count: int) -> float:
        return count * hidden_bytes / (rates.memory_gb_s * 1e6 * _OTHER_EFFICIENCY)

    def matmul_ms(products: float, tflops: float = rates.tflops_16_bit) -> float:
        return 2 * products / (tflops * 1e9 * _OTHER_EFFICIENCY)

    def weight_matmul_ms(part: WeightSize, share: float) -> float:
        # An 8-bit checkpoint may still keep some of its weights in 16 bits.
        is_8_bit = quantization and quantization.bits == 8 and part.bytes < 1.5 * part.parameters
        return matmul_ms(part.parameters * share, rates.tflops_8_bit if is_8_bit else rates.tflops_16_bit)

    def all_reduce_ms(ranks: int) -> float:
        """Return the time of one token's ring all-reduce over `ranks` GPUs, done once in each layer."""
        return layers * hidden_bytes * 2 * (ranks - 1) / ranks / (rates.link_gb_s * 1e6 * _OTHER_EFFICIENCY)

    token_ms = weight_matmul_ms(weights.dense, 1 / gpus) + hidden_state_ms(_ACCESSES_PER_LAYER * layers)
    token_ms += all_reduce_ms(gpus) * (1 if has_experts else 2)
    expert_ms = weight_matmul_ms(weights.experts, expert_share / expert_gpus)
    expert_ms += hidden_state_ms(
        _ACCESSES_PER_EXPERT * weights.expert_layers * experts_per_token
    ) + all_reduce_ms(expert_gpus)
    state_bytes = shape.state_values(config) * _ACTIVATION_BYTES
    state_ms = read_ms(2 * state_bytes / gpus)  # The Mamba state is read and then written back.

    layers_by_window = shape.layers_by_window(config)
    kv_ms = read_ms(deployment.bytes_per_token_per_gpu * deployment.stages) / max(layers_by_window.total(), 1)
    pair_ms = matmul_ms(text_config["num_attention_heads"] * sum(shape.head_widths(config)) / gpus)
    return StepTimes(
        step_ms=_LAYER_MS * layers + read_ms((weights.dense + weights.head).bytes / gpus),
        decode_ms=token_ms + state_ms + weight_matmul_ms(weights.head, 1 / gpus),
        prefill_ms=token_ms,
        attention=tuple(
            AttentionTimes(window, count * kv_ms, count * pair_ms)
            for window, count in layers_by_window.items()
            if count
        ),
        experts=ExpertTimes(read_ms(weights.experts.bytes / expert_gpus), expert_share, expert_ms, expert_ms)
        if has_experts
        else None,
        tier_gb_s=rates.host_gb_s * _STREAMING_EFFICIENCY,
    )


def with_stated_times(times: StepTimes, stated: StatedStepTimes) -> StepTimes:
    """Return the step times with the values of a case's `load.speed` in place of the modelled ones.

    A stated time is a total, so the attention and expert terms that would add to it are set to zero.
    """
    bandwidths = {
        name: rate for name in ("tier_gb_s", "disk_gb_s", "peer_gb_s") if (rate := getattr(stated, name))
    }
    times = replace(times, **bandwidths)
    if stated.step_ms is not None:
        experts = replace(times.experts, read_ms=0) if times.experts else None
        times = replace(times, step_ms=stated.step_ms, experts=experts)
    for term, value in {"decode_ms": stated.decode_ms, "prefill_ms": stated.prefill_ms}.items():
        if value is not None:
            times = replace(
                times,
                **{term: value},
                attention=tuple(replace(attention, **{term: 0}) for attention in times.attention),
                experts=replace(times.experts, **{term: 0}) if times.experts else None,
            )
    return times
