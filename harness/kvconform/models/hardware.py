"""The GPUs that a weightless server can stand for: all that vLLM's defaults ask about one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    device_name: str
    memory_gib: int
    """With the name, it picks the default prefill chunk."""
    compute_capability: int | None
    """NVIDIA's, as 90 for 9.0. It picks the kernel of linear attention, and so which states can be saved."""
    attention_backend: str = "TRITON_ATTN"
    """It picks the default block size. Triton's imports without a GPU, and picks as FlashAttention does."""


HARDWARE = {
    "h100": Hardware("NVIDIA H100 80GB HBM3", 80, 90),
    "h200": Hardware("NVIDIA H200", 140, 90),
    "b200": Hardware("NVIDIA B200", 178, 100),
    "a100": Hardware("NVIDIA A100-SXM4-80GB", 80, 80),
    "l40s": Hardware("NVIDIA L40S", 45, 89),
    "mi300x": Hardware("AMD Instinct MI300X", 192, None, "ROCM_ATTN"),
}
DEFAULT_HARDWARE = "h100"
