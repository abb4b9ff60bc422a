"""Builds the real model on torch's meta device, where it takes no memory, to learn its layers' KV needs."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm.config import set_current_vllm_config

from . import mamba
from .config import worker_config


def build_model(vllm_config: Any) -> Any:
    """Build and return the model. Each layer that has KV registers itself in the config as it is built."""
    layers = vllm_config.compilation_config.static_forward_context
    speculation = vllm_config.speculative_config
    with set_current_vllm_config(vllm_config), _without_other_ranks(vllm_config.parallel_config):
        _init_as_first_rank(vllm_config.parallel_config.tensor_parallel_size)
        model = _build(vllm_config, vllm_config.model_config)
        draft = speculation.draft_model_config if speculation else None
        if draft and draft is not vllm_config.model_config:  # ngram has no draft model.
            main_layers = set(layers)
            _build(vllm_config, draft)
            for name in layers.keys() - main_layers:
                layers[name].is_draft_layer = True
    return model


def collect_kv_specs(vllm_config: Any, collector: str) -> dict[str, Any]:
    """Return each layer's KV spec, from the function of vLLM's GPU worker that `collector` names."""
    from vllm.v1.worker.gpu import attn_utils

    with set_current_vllm_config(vllm_config):
        return dict(getattr(attn_utils, collector)(vllm_config))


def _without_other_ranks(parallel_config: Any) -> AbstractContextManager[object]:
    """Turn off data and expert parallelism, because spreading the experts does not affect the KV cache."""
    return mock.patch.multiple(
        parallel_config, data_parallel_size=1, data_parallel_rank=0, enable_expert_parallel=False
    )


def _init_as_first_rank(tp_size: int) -> None:
    """Set up vLLM's distributed state as the first of `tp_size` tensor-parallel ranks."""
    from vllm import distributed

    if not distributed.model_parallel_is_initialized():  # Simulated cores share one process.
        store = Path(f"rendezvous-{os.getpid()}").absolute()
        store.unlink(missing_ok=True)
        distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
    # Each layer then takes one rank's share of the heads.
    distributed.get_tp_group().world_size = tp_size


def _build(vllm_config: Any, model_config: Any) -> Any:
    from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    cache = vllm_config.cache_config
    if getattr(vllm_config.quant_config, "kv_cache_scheme", None) and cache.cache_dtype == "auto":
        cache.cache_dtype = "fp8"  # Each attention layer would infer this from the checkpoint.
    # Quantized layers look for GPU kernels as they are built, and nothing else about the weights affects the
    # KV cache.
    vllm_config.quant_config = model_config.quantization = None
    get_model_architecture(model_config)  # This imports the layers, so that they can be patched.
    is_sparse = "index_topk" in model_config.hf_text_config.to_dict()
    with _without_kernels(is_sparse), set_default_torch_dtype(model_config.dtype), torch.device("meta"):
        return initialize_model(vllm_config, model_config=model_config)


@contextmanager
def _without_kernels(has_sparse_attention: bool) -> Iterator[None]:
    """Patch vLLM so that the model's layers can be built without GPU kernels."""
    with mamba.pretend_to_be_on_a_gpu(), ExitStack() as patches:
        # The build fails unless the choice of MLA's prefill backend is mocked.
        for name, module in list(sys.modules.items()):
            if name.endswith(".mla_attention") and "get_mla_prefill_backend" in vars(module):
                patches.enter_context(mock.patch.object(module, "get_mla_prefill_backend"))
        # vLLM refuses experts without a gate, such as Nemotron's, on any platform but a GPU.
        experts = sys.modules.get("vllm.model_executor.layers.fused_moe.config")
        if experts and "current_platform" in vars(experts):
            patches.enter_context(mock.patch.object(experts, "current_platform", mamba.AnyGpu()))
        if has_sparse_attention:
            for patch in _sparse_attention_patches():
                patches.enter_context(patch)
        yield


def _sparse_attention_patches() -> Iterator[AbstractContextManager[object]]:
    """Yield the patches that the sparse attention of DeepSeek V3.2 and V4 needs.

    These layers create CUDA streams and a workspace, and ask which GPU they are on.
    """
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.worker.workspace import init_workspace_manager

    gpu = DeviceCapability(*divmod(worker_config().compute_capability or 90, 10))
    yield from map(mock.patch, ("torch.cuda.Stream", "torch.cuda.Event", "torch.Event"))
    yield mock.patch.multiple(torch.accelerator, current_device_index=lambda: 0, empty_cache=mock.Mock())
    yield mock.patch.multiple(
        type(current_platform),
        get_device_capability=staticmethod(lambda device_id=0: gpu),
        get_mla_prefill_backend_cls=mock.Mock(),
        device_type="meta",
        create=True,
    )
    init_workspace_manager(torch.device("meta"))
