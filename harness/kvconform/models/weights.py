"""Adds up the size of a model's weights, from its checkpoint's tensors or from the model that vLLM builds."""

import hashlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from kvconform.models import shape
from kvconform.models.quantization import Quantization, quantization_of, quantization_of_experts
from kvconform.support.documents import Amount, Document, StoredStruct, json_text

_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks?|h)\.(\d+)\.")
_ENCODER = re.compile(r"visual|vision|audio|projector")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|unembedding|output_layer)\.|^(head|output)\.")
_SCALES = re.compile(r"scale|zero|g_idx|weight_shape|absmax|quant_map|quant_state")
_ITEM_BYTES = {"F8": 1, "I8": 1, "U8": 1, "BOOL": 1, "F32": 4, "I32": 4, "U32": 4, "F64": 8, "I64": 8}
_MAX_VOCABULARY_PADDING = 1024
# An index total that differs from the model's size by more than this factor is for another precision.
_MAX_INDEX_RATIO = 1.5


class WeightSize(StoredStruct, frozen=True):
    """The size of one part of a model's weights. The bytes are as on the GPUs, with quantization scales."""

    parameters: Amount = 0
    bytes: Amount = 0

    def __add__(self, other: "WeightSize") -> "WeightSize":
        return WeightSize(self.parameters + other.parameters, self.bytes + other.bytes)


class Weights(StoredStruct, frozen=True, kw_only=True, omit_defaults=True):
    """The size of a model's weights, divided by which tokens read them. MTP draft layers are left out."""

    config_hash: str | None = None
    """The hash of the config that the weights were counted for.

    If the config is edited, they are recounted.
    """
    dense: WeightSize
    """The weights that every token passes through."""
    experts: WeightSize = WeightSize()
    expert_layers: Amount = 0
    head: WeightSize
    """The output layer, which only an output token passes through."""
    other: WeightSize = WeightSize()
    """The weights that take memory but hardly any time: input embeddings, and image or audio encoders."""

    @property
    def total(self) -> WeightSize:
        return self.dense + self.experts + self.head + self.other


@dataclass(frozen=True)
class Tensor:
    """The name, shape and dtype of one tensor of a model's weights."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "BF16"
    """The dtype as safetensors names it."""
    needs_quantizing: bool = False
    """True if the tensor is from a model built in 16 bits, while the checkpoint stores it quantized."""


def config_hash(config: Document) -> str:
    return hashlib.sha256(json_text(config).encode()).hexdigest()[:16]


def sum_weights(tensors: Iterable[Tensor], config: Document) -> Weights | None:
    """Add up a model's tensors. Return None if they do not have the parts that its config promises."""
    text = shape.text_model(config)
    expert_layers = set()
    parts = dict.fromkeys(("dense", "experts", "head", "embeddings", "other", "draft"), WeightSize())
    dense_quantization, expert_quantization = quantization_of(config), quantization_of_experts(config)
    for tensor in tensors:
        role = _role_of(tensor, text)
        parts[role] += _size_of(tensor, expert_quantization if role == "experts" else dense_quantization)
        if role == "experts":
            expert_layers.add(_layer_of(tensor))
    if text.get("tie_word_embeddings") or not parts["head"].parameters:
        parts["head"] = parts.pop("embeddings") if parts["embeddings"].parameters else parts["head"]
    if not (parts["dense"].parameters and parts["head"].parameters):
        return None
    if shape.expert_count(config) > 1 and not parts["experts"].parameters:
        return None
    return Weights(
        config_hash=config_hash(config),
        dense=parts["dense"],
        experts=parts["experts"],
        expert_layers=len(expert_layers),
        head=parts["head"],
        other=parts["other"] + parts.get("embeddings", WeightSize()),
    )


def _layer_of(tensor: Tensor) -> int:
    found = _LAYER.search(tensor.name)
    return int(found[1]) if found else 0


def _role_of(
    tensor: Tensor, text: Document
) -> Literal["dense", "experts", "head", "embeddings", "other", "draft"]:
    """Return the part of the model that a tensor belongs to. `text` is the language model's config."""
    name = tensor.name
    rows = tensor.shape[0] if tensor.shape else 0
    if _ENCODER.search(name):
        return "other"
    if re.search(r"(^|\.)mtp[._]", name) or _layer_of(tensor) >= text["num_hidden_layers"]:
        return "draft"
    if _HEAD.search(name):
        return "head"
    is_stacked = len(tensor.shape) > 2 and rows == shape.expert_count(text) > 1
    if (".experts." in name or is_stacked) and "shared" not in name:
        return "experts"
    padding = rows - shape.first_number(text, "vocab_size")
    is_by_token = len(tensor.shape) == 2 and 0 <= padding < _MAX_VOCABULARY_PADDING
    if is_by_token and not _LAYER.search(name):
        return "other" if "per_layer" in name else "embeddings"
    return "dense"


def _size_of(tensor: Tensor, quantization: Quantization | None) -> WeightSize:
    count = math.prod(tensor.shape)
    kind = tensor.dtype.partition("_")[0]
    if tensor.needs_quantizing and quantization:
        return WeightSize(count, quantization.bytes_for(count))
    size = count * _ITEM_BYTES.get(kind, 2)
    if quantization and _SCALES.search(tensor.name.rpartition(".")[2]):
        return WeightSize(0, size)
    if quantization and kind in ("I8", "U8", "I32", "U32"):  # An item may pack several weights.
        return WeightSize(size * 8 // quantization.bits, size)
    return WeightSize(count, min(size, 2 * count))  # vLLM serves a float32 checkpoint in 16 bits.


def scale_to_checkpoint(weights: Weights, checkpoint_bytes: int | None) -> Weights:
    """Scale counted weights so that their bytes add up to the total in the checkpoint's safetensors index."""
    fixed = weights.head.bytes + weights.other.bytes
    factor = ((checkpoint_bytes or 0) - fixed) / (weights.total.bytes - fixed)
    if not 1 / _MAX_INDEX_RATIO < factor < _MAX_INDEX_RATIO:
        return weights
    dense, experts = (
        WeightSize(part.parameters, round(part.bytes * factor)) for part in (weights.dense, weights.experts)
    )
    return replace(weights, dense=dense, experts=experts)


def apply_load_flags(weights: Weights, config: Document, quantization_flag: str, is_float32: bool) -> Weights:
    """Return the weights as the flags --quantization and --dtype change them while they are loaded."""
    if quantization_of(config):
        return weights
    parts = {name: getattr(weights, name) for name in ("dense", "experts", "head", "other")}
    if is_float32:
        parts = {name: WeightSize(part.parameters, 4 * part.parameters) for name, part in parts.items()}
    if quantization := quantization_of(config, quantization_flag):
        for name in ("experts",) if quantization.is_for_experts_only else ("dense", "experts"):
            parts[name] = WeightSize(parts[name].parameters, quantization.bytes_for(parts[name].parameters))
    return replace(weights, **parts)
