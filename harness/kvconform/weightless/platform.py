"""The vLLM platform that answers vLLM's questions in place of a GPU. docs/concepts/models.md lists them."""

from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum

from . import backends, releases
from .config import worker_config
from .hooks import hook, require

# If vLLM renamed one of these methods, it would silently use its default instead of the override.
_LAYOUT_METHODS = ("get_device_name", "get_device_total_memory", "get_attn_backend_cls")


class WeightlessPlatform(Platform):
    """An out-of-tree vLLM platform that runs on the CPU and reports the name and memory of the case's GPU."""

    _enum = PlatformEnum.OOT
    device_name = "cpu"  # vLLM passes this to torch.device.
    device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return worker_config().device_name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return int(worker_config().memory_gib * 2**30)

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing, because the wheel's kernels need a GPU and are never called here."""

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        """Return True, or vLLM would silently treat sliding-window layers as full attention."""
        return True

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *_: Any, **__: Any
    ) -> str:
        return backends.select_backend(selected_backend, attn_selector_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.WeightlessWorker"
        # Old releases leave the default block size to the platform, and their CUDA platform picks 16.
        vllm_config.cache_config.block_size = vllm_config.cache_config.block_size or 16


def confirm_hooks() -> None:
    """Require that vLLM loaded this platform, and record whether the overridden methods still exist."""
    from vllm.platforms import current_platform

    if not isinstance(current_platform, WeightlessPlatform):
        raise RuntimeError("vLLM did not load kvconform's platform plugin, which a weightless server needs")
    names = list(_LAYOUT_METHODS)
    if releases.has("hybrid KV cache"):
        names.append("support_hybrid_kv_cache")
    for name in names:
        with hook(f"Platform.{name}", changes_hits=True):
            require(Platform, name)
