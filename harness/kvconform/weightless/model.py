"""The real model on torch's meta device, where it takes no memory. Its layers say what KV they need."""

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
    """Build the model and return it. Each layer that has KV enters itself in the config as it is built."""
    layers = vllm_config.compilation_config.static_forward_context
    speculation = vllm_config.speculative_config
    with set_current_vllm_config(vllm_config), _without_other_ranks(vllm_config.parallel_config):
        _become_the_first_rank(vllm_config.parallel_config.tensor_parallel_size)
        model = _build(vllm_config, vllm_config.model_config)
        draft = speculation and speculation.draft_model_config
        if draft and draft is not vllm_config.model_config:  # ngram has no model of its own
            before = set(layers)
            _build(vllm_config, draft)
            for name in layers.keys() - before:
                layers[name].is_draft_layer = True
    return model


def layer_needs(vllm_config: Any, collector: str) -> dict[str, Any]:
    """By one of the functions with which vLLM's GPU worker collects them."""
    from vllm.v1.worker.gpu import attn_utils

    with set_current_vllm_config(vllm_config):
        return dict(getattr(attn_utils, collector)(vllm_config))


def _without_other_ranks(parallel_config: Any) -> AbstractContextManager[object]:
    """Experts would be spread over the ranks, which has no say in the cache."""
    return mock.patch.multiple(
        parallel_config, data_parallel_size=1, data_parallel_rank=0, enable_expert_parallel=False
    )


def _become_the_first_rank(ranks: int) -> None:
    from vllm import distributed

    if not distributed.model_parallel_is_initialized():  # the cores of a load share one process
        (store := Path(f"rendezvous-{os.getpid()}").absolute()).unlink(missing_ok=True)
        distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
    distributed.get_tp_group().world_size = ranks  # so that each layer takes one rank's share of the heads


def _build(vllm_config: Any, model_config: Any) -> Any:
    from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    cache = vllm_config.cache_config
    if getattr(vllm_config.quant_config, "kv_cache_scheme", None) and cache.cache_dtype == "auto":
        cache.cache_dtype = "fp8"  # as each attention layer would conclude from the checkpoint
    # Quantized layers look for GPU kernels as they are built, and weights have no further say in the cache.
    vllm_config.quant_config = model_config.quantization = None
    get_model_architecture(model_config)  # imports the layers, so that they can be patched
    is_sparse = "index_topk" in model_config.hf_text_config.to_dict()
    with _without_kernels(is_sparse), set_default_torch_dtype(model_config.dtype), torch.device("meta"):
        return initialize_model(vllm_config, model_config=model_config)


@contextmanager
def _without_kernels(has_sparse_attention: bool) -> Iterator[None]:
    with mamba.told_of_a_gpu(), ExitStack() as patches:
        for name, module in list(sys.modules.items()):  # without this one, the build fails
            if name.endswith(".mla_attention") and "get_mla_prefill_backend" in vars(module):
                patches.enter_context(mock.patch.object(module, "get_mla_prefill_backend"))
        # Experts without a gate, as Nemotron has, are refused on any platform but a GPU's.
        experts = sys.modules.get("vllm.model_executor.layers.fused_moe.config")
        if experts and "current_platform" in vars(experts):
            patches.enter_context(mock.patch.object(experts, "current_platform", mamba.AnyGpu()))
        if has_sparse_attention:
            for patch in _for_sparse_attention():
                patches.enter_context(patch)
        yield


def _for_sparse_attention() -> Iterator[AbstractContextManager[object]]:
    """The layers of DeepSeek V3.2 and V4 take streams and a workspace, and ask which GPU they are on."""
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
