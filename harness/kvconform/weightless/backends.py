"""Selects an attention backend that loads without a GPU, but has the block layout of the GPU's backend."""

import builtins
import functools
import importlib
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from . import releases
from .config import worker_config
from .hooks import hook


def select_backend(selected: Any, layer: Any) -> str:
    """Return the import path of the attention backend to build a layer on.

    `selected` is the backend that a flag names, if any. `layer` is vLLM's attention selector config for the
    layer.
    """
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    name = worker_config().attention_backend
    if layer.use_mla:
        name = "FLASHMLA_SPARSE" if layer.use_sparse else "TRITON_MLA"
    stand_in = AttentionBackendEnum[name]
    if releases.has("block size by backend") and not layer.use_sparse:
        with hook("the GPU picks the attention backend", changes_hits=True):
            real = _backend_class(selected) if selected else _gpu_backend(layer, stand_in.get_class())
            if real:
                return _subclass_with_layout(real, stand_in.get_class())
    return str(stand_in.get_path())


def _gpu_backend(layer: Any, stand_in: Any) -> Any:
    """Return the backend that vLLM would pick on the case's GPU, or None if `stand_in` has the same layout.

    This does not check whether the backend's kernels are installed.
    """
    from vllm.platforms.interface import DeviceCapability

    kv_type = layer.kv_cache_dtype or "auto"
    gpu = worker_config().compute_capability
    if not gpu or (not layer.use_mla and kv_type in stand_in.supported_kv_cache_dtypes):
        return None
    capability = DeviceCapability(*divmod(gpu, 10))
    for candidate in _import_without_kernels("vllm.platforms.cuda")._get_backend_priorities(
        layer.use_mla, capability
    ):
        backend = _backend_class(candidate)
        if (
            backend.supports_compute_capability(capability)
            and kv_type in backend.supported_kv_cache_dtypes
            and backend.supports_head_size(layer.head_size)
            and backend.supports_block_size(layer.block_size)
        ):
            return backend
    raise LookupError(f"no attention backend supports this layer with the KV type {kv_type} on this GPU")


def _backend_class(backend: Any) -> Any:
    module, _, name = backend.get_path().rpartition(".")
    return getattr(_import_without_kernels(module), name)


@functools.cache
def _subclass_with_layout(real: Any, stand_in: Any) -> str:
    """Create a subclass of `stand_in` with the block layout of `real`, and return its import path.

    vLLM takes a backend by its path, so the subclass is given a name in this module.
    """

    class Layer(stand_in.get_impl_cls()):  # type: ignore[misc]
        """The stand-in's attention layer, which also accepts KV types that only the real backend has."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            replaced = ["auto" if _is_among(arg, real.supported_kv_cache_dtypes) else arg for arg in args]
            super().__init__(*replaced, **kwargs)

    members = releases.block_layout_methods(real)
    members["get_impl_cls"] = lambda: Layer
    name = f"PagedAs{real.__name__}"
    globals()[name] = type(name, (stand_in,), {key: staticmethod(value) for key, value in members.items()})
    return f"{__name__}.{name}"


def _is_among(value: object, words: list[str]) -> bool:
    return isinstance(value, str) and value in words


@functools.cache
def _import_without_kernels(name: str) -> ModuleType:
    """Import a module or, if that fails, return a copy of it in which missing imports are mocks."""
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError):
        spec = importlib.util.find_spec(name)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_or_mock}
    try:
        # Some modules allocate GPU memory when they are imported.
        with mock.patch("torch.empty"), mock.patch("torch.zeros"):
            spec.loader.exec_module(module)
    finally:
        del sys.modules[name]
    return module


def _import_or_mock(name: str, scope: Any = None, _: Any = None, parts: Any = (), level: int = 0) -> Any:
    """Import like `__import__`, but return a mock for each module or name that is missing."""
    try:
        module = builtins.__import__(name, scope, None, parts, level)
    except ImportError:
        return mock.MagicMock()
    found = {part: getattr(module, part, mock.MagicMock()) for part in parts or ()}
    return SimpleNamespace(**found) if found else module
