"""Works out the bits of a quantized weight, from a checkpoint's quantization_config or --quantization."""

from dataclasses import dataclass

from kvconform.models.shape import first_number, text_model
from kvconform.support.documents import Document

_FOUR_BITS = ("fp4", "awq", "gptq", "int4", "wna16", "bitsandbytes")
_EIGHT_BITS = ("fp8", "int8", "modelopt")
_EXPERTS_ONLY = ("mxfp4", "experts_int8")
# These formats have blocks of a fixed size, so their scales take a fixed number of bits per weight.
_SCALE_BITS = {"nvfp4": 8 / 16, "modelopt_fp4": 8 / 16, "mxfp": 8 / 32, "bitsandbytes": 32 / 64}
_WITH_ZERO_POINTS = ("awq", "gptq")


@dataclass(frozen=True)
class Quantization:
    """The number of bits that a quantization format takes for each weight."""

    bits: int
    scale_bits: float = 0
    """The extra bits for scales and zero points, averaged over the weights."""
    is_for_experts_only: bool = False

    def bytes_for(self, parameters: int) -> int:
        return round(parameters * (self.bits + self.scale_bits) / 8)


def quantization_of(config: Document, flag: str = "") -> Quantization | None:
    """Return the checkpoint's quantization, or else the one that the flag --quantization applies.

    vLLM refuses a flag that disagrees with a quantized checkpoint, so there the flag changes nothing.
    """
    settings = text_model(config).get("quantization_config")
    settings = settings | settings.get("quantization", {}) if isinstance(settings, dict) else {}
    groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    weights = max(groups, key=lambda group: first_number(group, "num_bits"), default=settings)
    name = (
        " ".join(str(settings.get(key)) for key in ("quant_method", "quant_algo", "format"))
        if settings
        else flag
    )
    name = name.lower()
    if settings.get("load_in_8bit"):
        return Quantization(8)
    if not (bits := first_number(weights, "num_bits", "bits") or _bits_in(name)):
        return None
    scale_bits = next((share for word, share in _SCALE_BITS.items() if word in name), 0)
    if not scale_bits and (group_size := first_number(weights, "group_size")) > 0:
        has_zero_points = any(word in name for word in _WITH_ZERO_POINTS) or weights.get("symmetric") is False
        scale_bits = (16 + bits if has_zero_points else 16) / group_size
    return Quantization(bits, scale_bits, (settings.get("quant_method") or flag) in _EXPERTS_ONLY)


def quantization_of_experts(config: Document) -> Quantization | None:
    """Return the experts' quantization. DeepSeek V4 keeps them in FP4, and its other layers in FP8."""
    usual = "fp4" if config.get("model_type") == "deepseek_v4" else None
    if text_model(config).get("expert_dtype", usual) == "fp4" and quantization_of(config):
        return Quantization(4, _SCALE_BITS["mxfp"])
    return quantization_of(config)


def _bits_in(name: str) -> int | None:
    if any(word in name for word in _FOUR_BITS):
        return 4
    return 8 if any(word in name for word in _EIGHT_BITS) else None
