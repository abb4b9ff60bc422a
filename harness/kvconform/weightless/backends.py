"""Layers are built on an attention backend that loads without a GPU, with the pages of the GPU's own."""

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


def path_for(selected: Any, layer: Any) -> str:
    """`selected` is the backend that a flag names, and `layer` what vLLM tells of the layer that asks."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    name = worker_config().attention_backend
    if layer.use_mla:
        name = "FLASHMLA_SPARSE" if layer.use_sparse else "TRITON_MLA"
    stand_in = AttentionBackendEnum[name]
    if releases.has("block size by backend") and not layer.use_sparse:
        with hook("the GPU picks the attention backend", changes_hits=True):
            if real := _class_of(selected) if selected else _picked_by_the_gpu(layer, stand_in.get_class()):
                return _with_pages_of(real, stand_in.get_class())
    return str(stand_in.get_path())


def _picked_by_the_gpu(layer: Any, stand_in: Any) -> Any:
    """None where the stand-in's pages are the same. Whether a kernel is installed is not asked."""
    from vllm.platforms.interface import DeviceCapability

    kv_type, gpu = layer.kv_cache_dtype or "auto", worker_config().compute_capability
    if not gpu or (not layer.use_mla and kv_type in stand_in.supported_kv_cache_dtypes):
        return None
    capability = DeviceCapability(*divmod(gpu, 10))
    for candidate in _without_kernels("vllm.platforms.cuda")._get_backend_priorities(
        layer.use_mla, capability
    ):
        backend = _class_of(candidate)
        if (
            backend.supports_compute_capability(capability)
            and kv_type in backend.supported_kv_cache_dtypes
            and backend.supports_head_size(layer.head_size)
            and backend.supports_block_size(layer.block_size)
        ):
            return backend
    raise LookupError(f"none takes the KV type {kv_type} on this GPU")


def _class_of(backend: Any) -> Any:
    module, _, name = backend.get_path().rpartition(".")
    return getattr(_without_kernels(module), name)


@functools.cache
def _with_pages_of(real: Any, stand_in: Any) -> str:
    """vLLM takes a backend by its path, so the class gets a name in this module."""

    class Layer(stand_in.get_impl_cls()):  # type: ignore[misc]
        def __init__(self, *args: Any, **named: Any) -> None:
            """Its own would refuse a KV type that only the real backend has."""
            super().__init__(
                *("auto" if _is_among(one, real.supported_kv_cache_dtypes) else one for one in args), **named
            )

    members = releases.page_rules(real)
    members["get_impl_cls"] = lambda: Layer
    name = f"PagedAs{real.__name__}"
    globals()[name] = type(name, (stand_in,), {key: staticmethod(value) for key, value in members.items()})
    return f"{__name__}.{name}"


def _is_among(value: object, words: list[str]) -> bool:
    return isinstance(value, str) and value in words


@functools.cache
def _without_kernels(name: str) -> ModuleType:
    """Where the module cannot be imported, a copy of it that has mocks for what is missing."""
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError):
        spec = importlib.util.find_spec(name)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_or_mock}
    try:
        with mock.patch("torch.empty"), mock.patch("torch.zeros"):  # some take GPU memory as they load
            spec.loader.exec_module(module)
    finally:
        del sys.modules[name]
    return module


def _import_or_mock(name: str, scope: Any = None, _: Any = None, parts: Any = (), level: int = 0) -> Any:
    try:
        module = builtins.__import__(name, scope, None, parts, level)
    except ImportError:
        return mock.MagicMock()
    found = {part: getattr(module, part, mock.MagicMock()) for part in parts or ()}
    return SimpleNamespace(**found) if found else module
