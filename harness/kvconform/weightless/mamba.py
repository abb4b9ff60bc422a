"""What Mamba layers are told of the GPU while they are built. It decides which states they can save."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

from vllm.platforms.interface import DeviceCapability

from . import releases
from .config import worker_config
from .hooks import hook
from .platform import WeightlessPlatform

_KERNEL_CHOICE = "_resolve_gdn_prefill_backend"
_CUDA_OF_THE_WHEELS = 13


class AnyGpu(WeightlessPlatform):
    """Mamba layers offer to save a state within a step only on a GPU. Other layers would look for kernels."""

    def is_cuda_alike(self) -> bool:
        return True


class _ThisGpu(AnyGpu):
    """Only for choosing a kernel by its name. The rest of a layer would go on to load it."""

    def is_cuda(self) -> bool:
        return bool(worker_config().compute_capability)

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(*divmod(worker_config().compute_capability or 0, 10))

    @classmethod
    def get_cuda_runtime_major(cls) -> int:
        return _CUDA_OF_THE_WHEELS


def _modules() -> list[ModuleType]:
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("vllm.model_executor.layers.mamba.") and "current_platform" in vars(module)
    ]


def _on_this_gpu(module: ModuleType) -> Callable[..., Any]:
    choose = getattr(module, _KERNEL_CHOICE)

    def choose_for_this_gpu(*args: Any, **named: Any) -> Any:
        with mock.patch.object(module, "current_platform", _ThisGpu()):
            return choose(*args, **named)

    return choose_for_this_gpu


@contextmanager
def told_of_a_gpu() -> Iterator[None]:
    with ExitStack() as patches:
        for module in _modules():
            patches.enter_context(mock.patch.object(module, "current_platform", AnyGpu()))
            if _KERNEL_CHOICE in vars(module) and releases.has("linear attention kernel by GPU"):
                patches.enter_context(mock.patch.object(module, _KERNEL_CHOICE, _on_this_gpu(module)))
        yield


def confirm_hooks(layers: dict[str, Any]) -> None:
    with hook("Mamba layers are told of a GPU", changes_hits=True):
        if not _modules():
            raise LookupError("no module of vllm.model_executor.layers.mamba has current_platform")
    is_gated_delta = any("GatedDelta" in type(layer).__name__ for layer in layers.values())
    if is_gated_delta and releases.has("linear attention kernel by GPU"):
        with hook("the GPU picks linear attention's kernel", changes_hits=True):
            if not any(_KERNEL_CHOICE in vars(module) for module in _modules()):
                raise LookupError(f"no module of vllm.model_executor.layers.mamba has {_KERNEL_CHOICE}")
