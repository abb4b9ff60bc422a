"""All that differs between vLLM releases. No other module here asks which release it is in.

Each is asked of the installed code where that can tell, and else of its number. vLLM is imported late, since
the parent patches some libraries first.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any
from unittest import mock

from packaging.version import Version

# Fields that only some releases have, each with what its absence means.
_WHERE_ABSENT: dict[str, Any] = {
    "num_speculative_blocks": 0,
    "num_prefill_checkpoint_blocks": 0,
    "mamba_cache_mode": None,
    "num_hash_lookahead_tokens": 0,
    "prefix_match_unit": None,
    "tensor_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "prefill_token_ids": None,  # after a preemption, some send a request as new, with its output so far
    "resumed_req_ids": (),
    "new_block_ids_to_zero": None,
    "kv_cache_block_copies": None,
    "mamba_prefill_checkpoints": None,  # from 0.36, a state that is saved within a step goes to a named block
    "connector_prefix_cache_stats": None,
    "ptrs": None,  # the newest releases offload by addresses, and not by blocks
}
_FIRST_WITH = {
    "hybrid KV cache": "0.12",
    "block size by backend": "0.19",
    "tokenizer registry": "0.22",
    "linear attention kernel by GPU": "0.33",
}
_OUTPUTS, _WORKER_BASE = "vllm.v1.outputs", "vllm.v1.worker.worker_base"
_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1"


def optional(owner: Any, field: str) -> Any:
    return getattr(owner, field, _WHERE_ABSENT[field])


def has(feature: str) -> bool:
    """A checkout without a number is taken to be new."""
    installed = Version(version("vllm")).release
    return installed >= Version(_FIRST_WITH[feature]).release or installed < (0, 2)


def has_engine_argument(name: str) -> bool:
    return hasattr(import_module("vllm.engine.arg_utils").EngineArgs, name)


def argument_parser() -> Any:
    module = "vllm.utils.argparse_utils" if find_spec("vllm.utils.argparse_utils") else "vllm.utils"
    return import_module(module).FlexibleArgumentParser()


def page_rules(backend: Any) -> dict[str, Any]:
    """The methods by which an attention backend decides on its blocks, and on how it packs them."""
    names = (
        "get_supported_kernel_block_sizes",
        "get_preferred_block_size",
        "supports_block_size",
        "customize_spec",
    )
    return {name: getattr(backend, name) for name in names if hasattr(backend, name)}


def names_checkpoints() -> bool:
    return "mamba_prefill_checkpoints" in _fields("vllm.v1.core.sched.output", "SchedulerOutput")


def without_revisions(function: Callable[..., Any]) -> dict[str, None]:
    return {name: None for name in inspect.signature(function).parameters if "revision" in name}


@functools.cache
def _fields(module: str, name: str) -> dict[str, str]:
    return {field.name: str(field.type) for field in dataclasses.fields(getattr(import_module(module), name))}


def group_facts(group: Any) -> tuple[str, Any, int, int]:
    """The name of its manager or, in older releases, of its spec; its rules; a block's tokens and bytes."""
    if hasattr(group, "manager_config"):
        config = group.manager_config
        return config.manager_cls.__name__, config.params, group.block_size, group.page_size_bytes
    spec = group.kv_cache_spec
    specs = list(getattr(spec, "kv_cache_specs", {}).values()) or [spec] * len(group.layer_names)
    return type(specs[0]).__name__, specs[0], spec.block_size, sum(one.page_size_bytes for one in specs)


def with_head_size(spec: Any, size: int, **more: Any) -> Any:
    values = {"head_size_v": size} if hasattr(spec, "head_size_v") else {}
    return dataclasses.replace(spec, head_size=size, **values, **more)


def no_compilation_time() -> Any:
    base = import_module(_WORKER_BASE)
    return base.CompilationTimes(0.0, 0.0) if hasattr(base, "CompilationTimes") else 0.0


@functools.cache
def samples_in_a_call_of_its_own() -> bool:
    return hasattr(import_module(_WORKER_BASE).WorkerBase, "sample_tokens")


def step_output(samples: list[list[int]], **fields: Any) -> Any:
    """From those of the fields that this release has."""
    import numpy as np
    from vllm.v1.outputs import ModelRunnerOutput

    known = _fields(_OUTPUTS, "ModelRunnerOutput")
    are_arrays = "ndarray" in known["sampled_token_ids"]
    fields["sampled_token_ids"] = (
        [np.array(one, dtype=np.int64) for one in samples] if are_arrays else samples
    )
    return ModelRunnerOutput(**{name: fields[name] for name in fields.keys() & known})


def core_request(**fields: Any) -> Any:
    """Each release requires some more fields, for features that a plain request leaves empty."""
    kind = import_module("vllm.v1.engine").EngineCoreRequest
    required = kind.__struct_fields__[: len(kind.__struct_fields__) - len(kind.__struct_defaults__)]
    return kind(**dict.fromkeys(required) | fields)


def cached_tokens(output: Any) -> int | None:
    """What the API server would give as `cached_tokens`, if this output says."""
    if hasattr(output, "prefill_stats"):
        return None if output.prefill_stats is None else int(output.prefill_stats.num_cached_tokens)
    return int(output.num_cached_tokens)


def balancer_reads_usage(client: type) -> bool:
    """Whether a rank's counts have a third, which is how full its cache is."""
    return "kv_cache_usage" in inspect.getsource(client)


def allocated_kv(cache: Any, kv_cache_config: Any, head_size: int) -> dict[str, Any]:
    import torch
    from vllm.v1.worker import utils

    if hasattr(cache, "get_resolved_kv_cache_layout"):
        return dict(
            utils.allocate_kv_cache(
                kv_cache_config, torch.device("cpu"), cache.get_resolved_kv_cache_layout()
            )
        )
    # LMCache takes a CPU tensor to have this layout, and misreads another without a word.
    shape = (2, kv_cache_config.num_blocks, 1, cache.block_size, head_size)
    layers = (layer for group in kv_cache_config.kv_cache_groups for layer in group.layer_names)
    return {layer: torch.zeros(shape, dtype=torch.float16) for layer in layers}


def by_slot(tensor: Any) -> Any:
    """A view of either layout whose first two indices are the block and the place within it."""
    return tensor.permute(1, 3, 0, 2, 4) if tensor.dim() == 5 else tensor.transpose(1, 2)


def tell_of_preemptions(connector: Any, step: Any) -> None:
    base = import_module(_CONNECTOR).KVConnectorBase_V1
    if "preempted_req_ids" not in inspect.signature(base.handle_preemptions).parameters:
        connector.handle_preemptions(step.kv_connector_metadata)
    elif step.preempted_req_ids:
        connector.handle_preemptions(step.preempted_req_ids)


def transfer_output(connector: Any, step: Any) -> Any:
    # vLLM decides this. A connector may have the method for the sake of a newer release.
    if hasattr(import_module(_CONNECTOR).KVConnectorBase_V1, "get_transfer_results"):
        results = connector.get_transfer_results(step.finished_req_ids)
        sent, received = results.finished_sending, results.finished_recving
    else:
        sent, received = connector.get_finished(step.finished_req_ids)
    report = {"finished_sending": sent or None, "finished_recving": received or None}
    report["invalid_block_ids"] = connector.get_block_ids_with_load_errors()
    if "kv_connector_worker_meta" in _fields(_OUTPUTS, "KVConnectorOutput"):
        report["kv_connector_worker_meta"] = connector.build_connector_worker_meta()
    return import_module(_OUTPUTS).KVConnectorOutput(**report)


def register_copier(connector: Any, tensors: dict[str, Any], copier: Callable[[Any], Any]) -> None:
    """In place of the CPU tier's `register_kv_caches`. `copier` makes one, given the type of its results."""
    side = connector.connector_worker
    if not hasattr(side.spec, "get_worker"):
        _register_handlers(side.worker, copier)
    elif hasattr(base := import_module("vllm.v1.kv_offload.base"), "DevicePointers"):
        with mock.patch.object(side.spec, "get_worker", return_value=copier(base.TransferResult)):
            connector.register_kv_caches(tensors)
    else:  # their own registration asks real layers for their backend
        side.worker = copier(base.TransferResult)


def _register_handlers(worker: Any, copier: Callable[[Any], Any]) -> None:
    """Through 0.24, a worker has a handler for each direction."""
    from vllm.v1.kv_offload.worker.worker import TransferResult

    if find_spec("vllm.v1.kv_offload.mediums"):
        from vllm.v1.kv_offload.mediums import CPULoadStoreSpec, GPULoadStoreSpec
    else:
        from vllm.v1.kv_offload.base import GPULoadStoreSpec
        from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
    handler = copier(TransferResult if dataclasses.is_dataclass(TransferResult) else lambda *pair: pair)
    worker.register_handler(GPULoadStoreSpec, CPULoadStoreSpec, handler)
    worker.register_handler(CPULoadStoreSpec, GPULoadStoreSpec, handler)
