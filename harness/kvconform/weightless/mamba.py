"""Tells Mamba layers that they run on a GPU while they are built, which decides the states they can save."""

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
_WHEEL_CUDA_MAJOR = 13


class AnyGpu(WeightlessPlatform):
    """A platform that claims to be some GPU, because Mamba layers save state within a step only on a GPU.

    It is patched only into chosen modules, since other layers would look for GPU kernels.
    """

    def is_cuda_alike(self) -> bool:
        return True


class _ConfiguredGpu(AnyGpu):
    """A platform that claims to be the case's GPU, used only while a kernel is chosen by name.

    The rest of a layer must not see this platform, because it would then load the kernel.
    """

    def is_cuda(self) -> bool:
        return bool(worker_config().compute_capability)

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(*divmod(worker_config().compute_capability or 0, 10))

    @classmethod
    def get_cuda_runtime_major(cls) -> int:
        return _WHEEL_CUDA_MAJOR


def _mamba_modules() -> list[ModuleType]:
    """Return the imported Mamba modules that refer to `current_platform`."""
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("vllm.model_executor.layers.mamba.") and "current_platform" in vars(module)
    ]


def _wrap_kernel_choice(module: ModuleType) -> Callable[..., Any]:
    """Wrap a module's function that chooses the linear attention kernel, so that it sees the case's GPU."""
    choose = getattr(module, _KERNEL_CHOICE)

    def choose_for_this_gpu(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(module, "current_platform", _ConfiguredGpu()):
            return choose(*args, **kwargs)

    return choose_for_this_gpu


@contextmanager
def pretend_to_be_on_a_gpu() -> Iterator[None]:
    """Make vLLM's Mamba modules see a GPU platform within the `with` block."""
    with ExitStack() as patches:
        for module in _mamba_modules():
            patches.enter_context(mock.patch.object(module, "current_platform", AnyGpu()))
            if _KERNEL_CHOICE in vars(module) and releases.has("linear attention kernel by GPU"):
                patches.enter_context(mock.patch.object(module, _KERNEL_CHOICE, _wrap_kernel_choice(module)))
        yield


def confirm_hooks(layers: dict[str, Any]) -> None:
    """Record whether this release still has the names that `pretend_to_be_on_a_gpu` patches."""
    with hook("Mamba layers are told of a GPU", changes_hits=True):
        if not _mamba_modules():
            raise LookupError("no module of vllm.model_executor.layers.mamba has current_platform")
    is_gated_delta = any("GatedDelta" in type(layer).__name__ for layer in layers.values())
    if is_gated_delta and releases.has("linear attention kernel by GPU"):
        with hook("the GPU picks linear attention's kernel", changes_hits=True):
            if not any(_KERNEL_CHOICE in vars(module) for module in _mamba_modules()):
                raise LookupError(f"no module of vllm.model_executor.layers.mamba has {_KERNEL_CHOICE}")
