from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum


class WeightlessPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "weightless"
    device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels need a GPU, and nothing here calls them."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.WeightlessWorker"
        # Old releases leave the default to the platform. This is what their CUDA platform picks.
        vllm_config.cache_config.block_size = vllm_config.cache_config.block_size or 16
