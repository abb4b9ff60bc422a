"""The GPUs that a weightless server can stand for: what vLLM's defaults ask about one, and its speed."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """From the maker's data sheet: without sparsity, and for a link in one direction."""

    tflops_16_bit: int
    tflops_8_bit: int
    memory_gb_s: int
    link_gb_s: int
    host_gb_s: int = 64
    """PCIe 5."""


@dataclass(frozen=True)
class Hardware:
    device_name: str
    memory_gib: int
    """With the name, it picks the default prefill chunk."""
    compute_capability: int | None
    """NVIDIA's, as 90 for 9.0. It picks the kernel of linear attention, and so which states can be saved."""
    rates: Rates
    attention_backend: str = "TRITON_ATTN"
    """It picks the default block size. Triton's imports without a GPU, and picks as FlashAttention does."""


HARDWARE = {
    "h100": Hardware("NVIDIA H100 80GB HBM3", 80, 90, Rates(989, 1979, 3350, 450)),
    "h200": Hardware("NVIDIA H200", 140, 90, Rates(989, 1979, 4800, 450)),
    "b200": Hardware("NVIDIA B200", 178, 100, Rates(2250, 4500, 8000, 900)),
    "a100": Hardware("NVIDIA A100-SXM4-80GB", 80, 80, Rates(312, 312, 2039, 300, 32)),
    "l40s": Hardware("NVIDIA L40S", 45, 89, Rates(362, 733, 864, 32, 32)),
    "mi300x": Hardware("AMD Instinct MI300X", 192, None, Rates(1307, 2615, 5300, 448), "ROCM_ATTN"),
}
DEFAULT_HARDWARE = "h100"
_ALSO_KNOWN_BY = {"mi300x": "amd.com/gpu|rocm", "h100": r"\bp5\.\d+xlarge", "l40s": r"\bg6e\.\d*xlarge"}


def hardware_named_in(text: str) -> str | None:
    """As in a node selector. None unless it names just one, and at its full memory."""
    text = text.lower()
    named = [
        name
        for name in HARDWARE
        if re.search(rf"(?<![a-z\d]){name}(?!\d)|{_ALSO_KNOWN_BY.get(name, '(?!)')}", text)
    ]
    return named[0] if len(named) == 1 and not re.search(r"40gb|tesla-a100|\bmig\b", text) else None
