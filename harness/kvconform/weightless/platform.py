"""What we tell vLLM on a GPU's behalf. docs/concepts/models.md lists it."""

from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum

from . import backends, releases
from .config import worker_config
from .hooks import hook, require

# Were one of these renamed, vLLM would take its own default for our answer, and say nothing.
_DECIDE_THE_LAYOUT = ("get_device_name", "get_device_total_memory", "get_attn_backend_cls")


class WeightlessPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"  # vLLM makes a torch.device of it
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
        """The wheel's kernels need a GPU, and nothing here calls them."""

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        """Without it, vLLM silently treats window layers as full attention."""
        return True

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *_: Any, **__: Any
    ) -> str:
        return backends.path_for(selected_backend, attn_selector_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.WeightlessWorker"
        # Old releases leave the default to the platform. This is what their CUDA platform picks.
        vllm_config.cache_config.block_size = vllm_config.cache_config.block_size or 16


def confirm_hooks() -> None:
    from vllm.platforms import current_platform

    if not isinstance(current_platform, WeightlessPlatform):
        raise RuntimeError("vLLM did not load our platform plugin")
    for name in (*_DECIDE_THE_LAYOUT, *["support_hybrid_kv_cache"] * releases.has("hybrid KV cache")):
        with hook(f"Platform.{name}", changes_hits=True):
            require(Platform, name)
