"""The GPUs that a weightless server can imitate: the properties that vLLM's defaults use, and their speed."""

import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from kvconform.errors import InputError
from kvconform.support.documents import Document, StoredStruct, convert_document, suggestion
from kvconform.support.files import user_path
from kvconform.support.yaml_files import read_yaml

_Positive = Annotated[float, Meta(gt=0, le=10**6)]


class Hardware(StoredStruct, frozen=True, omit_defaults=True):
    """One GPU's properties. Rates are from the data sheet, without sparsity, and one-way for a link."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9 ()._-]{0,63}\Z")]
    """The name as the driver reports it. With the memory, it decides vLLM's default prefill chunk size."""
    memory_gib: _Positive
    """The total memory that CUDA or ROCm reports, of which --gpu-memory-utilization is a fraction."""
    compute_capability: Annotated[float, Meta(ge=6, le=30)] | None
    """NVIDIA's compute capability, or None for an AMD GPU.

    It decides the attention kernels and block sizes.
    """
    tflops_16_bit: _Positive
    tflops_8_bit: _Positive
    """The FP8 rate. A GPU without FP8 has its 16-bit rate here."""
    memory_gb_s: _Positive
    link_gb_s: _Positive
    """The bandwidth to the other GPUs of one engine."""
    host_gb_s: _Positive = 64
    """The bandwidth to CPU memory. The default is that of PCIe 5."""

    @property
    def is_amd(self) -> bool:
        return self.compute_capability is None

    @property
    def attention_backend(self) -> str:
        """The attention backend to build layers with, which decides the default block size.

        Triton's backend loads without a GPU, and picks the same block sizes as FlashAttention.
        """
        return "ROCM_ATTN" if self.is_amd else "TRITON_ATTN"


HARDWARE = {
    "h100": Hardware("NVIDIA H100 80GB HBM3", 79.18, 9.0, 989, 1979, 3350, 450),
    "h100-pcie": Hardware("NVIDIA H100 PCIe", 79.18, 9.0, 756, 1513, 2000, 64),
    "h100-nvl": Hardware("NVIDIA H100 NVL", 93.09, 9.0, 835, 1670, 3900, 300),
    "h200": Hardware("NVIDIA H200", 139.81, 9.0, 989, 1979, 4800, 450),
    "h20": Hardware("NVIDIA H20", 95.0, 9.0, 148, 296, 4000, 450),
    "b200": Hardware("NVIDIA B200", 178.35, 10.0, 2250, 4500, 8000, 900),
    "gb200": Hardware("NVIDIA GB200", 184.31, 10.0, 2500, 5000, 8000, 900, 225),
    "b300": Hardware("NVIDIA B300 SXM6 AC", 267.69, 10.3, 2250, 4500, 8000, 900),
    "rtx-pro-6000": Hardware("NVIDIA RTX PRO 6000 Blackwell Server Edition", 94.97, 12.0, 480, 960, 1597, 64),
    "a100": Hardware("NVIDIA A100-SXM4-80GB", 79.25, 8.0, 312, 312, 2039, 300, 32),
    "a100-pcie": Hardware("NVIDIA A100 80GB PCIe", 79.25, 8.0, 312, 312, 1935, 32, 32),
    "a100-40gb": Hardware("NVIDIA A100-SXM4-40GB", 39.49, 8.0, 312, 312, 1555, 300, 32),
    "a10g": Hardware("NVIDIA A10G", 22.06, 8.6, 70, 70, 600, 32, 32),
    "l40s": Hardware("NVIDIA L40S", 44.39, 8.9, 362, 733, 864, 32, 32),
    "l4": Hardware("NVIDIA L4", 22.03, 8.9, 121, 242, 300, 32, 32),
    "t4": Hardware("Tesla T4", 14.56, 7.5, 65, 65, 320, 16, 16),
    "mi300x": Hardware("AMD Instinct MI300X", 192, None, 1307, 2615, 5300, 448),
    "mi325x": Hardware("AMD Instinct MI325X", 256, None, 1307, 2615, 6000, 448),
    "mi355x": Hardware("AMD Instinct MI355X", 288, None, 2517, 5033, 8000, 538),
}
DEFAULT_HARDWARE = "h100"

# Each pattern matches a whole name, in lower case, with hyphens between its words and without its vendor.
# A bare h100 or a100 is not here, because several different GPUs go by each of those names.
_PRODUCTS = {
    "h100": r"h100-(80gb-hbm3|(mega-)?80gb|sxm5?(-80gb)?)",
    "h100-pcie": r"h100-(80gb-pcie|pcie(-80gb)?)",
    "h100-nvl": r"h100-nvl(-94gb)?",
    "h200": r"h200(-sxm5?)?(-141gb)?",
    "h20": r"h20(-96gb)?",
    "b200": r"b200(-180gb)?",
    "gb200": r"gb200",
    "b300": r"b300(-sxm6(-ac)?)?",
    "rtx-pro-6000": r"rtx-pro-6000-blackwell-server-edition",
    "a100": r"a100-(sxm4?-)?80gb",
    "a100-pcie": r"a100-(80gb-pcie|pcie-80gb)",
    "a100-40gb": r"a100-(sxm4?-)?40gb",
    "a10g": r"a10g",
    "l40s": r"l40s",
    "l4": r"l4",
    "t4": r"t4",
    "mi300x": r"mi300x(-oam)?",
    "mi325x": r"mi325(x|x?-oam)",
    "mi355x": r"mi355(x|x?-oam)",
}
_VENDOR = r"((nvidia|amd)-com-)?((nvidia|amd)-)?((tesla|instinct)-)?"
# The instance types of AWS, Google Cloud and Azure that have whole GPUs, and two of GKE's accelerator names.
_CLOUD_NAMES = {
    "h100": r"p5-\d+xlarge|a3-(high|mega|edge)gpu-\dg|standard-nd96isr-h100-v5",
    "h100-nvl": r"standard-nc(40ads|80adis)-h100-v5",
    "h200": r"p5en?-48xlarge|a3-ultragpu-8g|standard-nd96isr-h200-v5",
    "b200": r"p6-b200-48xlarge|a4-highgpu-8g",
    "gb200": r"p6e-gb200-36xlarge|a4x-highgpu-4g",
    "b300": r"p6-b300-48xlarge",
    "rtx-pro-6000": r"g7e-\d+xlarge|g4-standard-(48|96|192|384)|nvidia-rtx-pro-6000",
    "a100": r"p4de-24xlarge|a2-ultragpu-\dg|standard-nd96amsr-a100-v4",
    "a100-pcie": r"standard-nc\d+ads-a100-v4",
    "a100-40gb": r"p4d-24xlarge|a2-(high|mega)gpu-\d+g|standard-nd96asr-v4|nvidia-tesla-a100",
    "a10g": r"g5-\d*xlarge",
    "l40s": r"g6e-\d*xlarge",
    "l4": r"gr?6-\d*xlarge|g2-standard-\d+",
    "t4": r"g4dn-(\d*xlarge|metal)|standard-nc\d+as-t4-v3",
    "mi300x": r"standard-nd96isr-mi300x-v5",
}


def hardware_named_in(text: str) -> str | None:
    """Return the key of the GPU that a label value, a resource name or an instance type names.

    Return None unless it is exactly a GPU of `HARDWARE`. A similar GPU, a slice of a GPU or a bare vendor
    does not match.
    """
    name = "-".join(re.findall(r"[a-z\d]+", text.lower()))
    for key, pattern in _PRODUCTS.items():
        if re.fullmatch(f"{_VENDOR}({pattern})", name):
            return key
    for key, pattern in _CLOUD_NAMES.items():
        if re.fullmatch(f"(ml-)?({pattern})", name):  # SageMaker's types begin with ml.
            return key
    return None


def hardware_in_case(value: str | Document | None) -> str | Hardware | None:
    """Return what a case's `engine.hardware` holds: the key of a known GPU, or the description of another."""
    return convert_document(value, Hardware, "engine.hardware") if isinstance(value, dict) else value


def hardware_option(value: str, folder: Path = Path()) -> str | Hardware:
    """Return what --hardware names: the key of a known GPU, or the description in a YAML file."""
    if value in HARDWARE:
        return value
    if value.lower().endswith((".yaml", ".yml", ".json")):
        return convert_document(read_yaml(folder / user_path(value)), Hardware, f"--hardware {value}")
    if key := hardware_named_in(value):
        return key
    raise InputError(
        f"--hardware {value}: not a GPU that kvconform knows. {suggestion(value, list(HARDWARE))} For any "
        "other GPU, give a YAML file with its name, memory_gib, compute_capability, tflops_16_bit, "
        "tflops_8_bit, memory_gb_s and link_gb_s."
    )
