"""All that differs between vLLM releases. No other module here asks which release it is in.

Each is asked of the installed code where that can tell, and else of its number. vLLM is imported late, since
the parent patches some libraries first.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from types import SimpleNamespace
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
    "kv_connector_worker_meta": None,
    "kv_transfer_params": None,
    "num_external_computed_tokens": 0,
    "group_sizes": None,
    "block_indices": None,
    "ref_cnt": None,
    "awaiting_kvs": False,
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


def resolved_utilization(cache_config: Any) -> float:
    """Return the --gpu-memory-utilization in force. From 0.34 the field is None unless the flag is given."""
    resolved = getattr(cache_config, "resolved_gpu_memory_utilization", None)
    return float(resolved or cache_config.gpu_memory_utilization)


def without_an_imex_channel() -> AbstractContextManager[object]:
    """Keep the release from asking this machine for a device that only racks with NVLink usually have."""
    if not find_spec("vllm.utils.vmm_driver"):
        return nullcontext()
    return mock.patch("vllm.utils.vmm_driver.imex_channel_available", return_value=False, create=True)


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


def cached_tokens(output: Any) -> tuple[int, int] | None:
    """What the API server would give as `cached_tokens`, and a connector's part, if this output says."""
    if hasattr(output, "prefill_stats"):
        stats = output.prefill_stats
        return stats and (int(stats.num_cached_tokens), int(stats.num_external_cached_tokens))
    return int(output.num_cached_tokens), int(optional(output, "num_external_computed_tokens"))


def has_external_hits(output: Any) -> bool:
    """Return whether this release's outputs tell a connector's part of a hit."""
    return hasattr(output, "prefill_stats") or hasattr(output, "num_external_computed_tokens")


def prompt_counters(output: Any, prompt: int) -> dict[str, int]:
    """What the API server adds to its counters of prompt tokens, at a request's first token."""
    kind = getattr(import_module("vllm.v1.metrics.stats"), "PromptTokenStats", None)
    if not (kind and (usage := cached_tokens(output))):
        return {}
    stats = kind()
    stats.update_from_output(
        *([output.prefill_stats] if hasattr(output, "prefill_stats") else [*usage, prompt])
    )
    return {name: value for name, value in dataclasses.asdict(stats).items() if isinstance(value, int)}


def reset_caches(engine: Any, with_running: bool) -> None:
    """As POST /reset_prefix_cache does, with as much of that as this release has."""
    wanted = {"reset_running_requests": with_running, "reset_connector": True}
    known = inspect.signature(engine.reset_prefix_cache).parameters
    engine.reset_prefix_cache(**{name: value for name, value in wanted.items() if name in known})


def balancer_reads_usage(client: type) -> bool:
    """Whether a rank's counts have a third, which is how full its cache is."""
    return "kv_cache_usage" in inspect.getsource(client)


def kv_tensor(cache: Any, blocks: int, block_size: int, token_bytes: int) -> Any:
    """Of one layer with one head. LMCache takes a CPU tensor to have this layout, and misreads another."""
    import torch

    numbers = token_bytes // torch.float16.itemsize
    is_fused = hasattr(cache, "get_resolved_kv_cache_layout")
    shape = (blocks, 1, block_size, numbers) if is_fused else (2, blocks, 1, block_size, numbers // 2)
    return torch.zeros(shape, dtype=torch.float16)


def in_the_layout_of_our_tensors(cache: Any) -> AbstractContextManager[object]:
    return mock.patch.object(cache, "kv_cache_layout", "LBHNC", create=True)


def by_slot(tensor: Any) -> Any:
    """A view of a `kv_tensor` as 32-bit words, whose first two indices are the block and the place in it."""
    words = tensor.numpy().view("uint32")
    return words.transpose(1, 3, 0, 2, 4) if words.ndim == 5 else words.swapaxes(1, 2)


def tell_of_preemptions(connector: Any, step: Any) -> None:
    base = import_module(_CONNECTOR).KVConnectorBase_V1
    if "preempted_req_ids" not in inspect.signature(base.handle_preemptions).parameters:
        connector.handle_preemptions(step.kv_connector_metadata)
    elif step.preempted_req_ids:
        connector.handle_preemptions(step.preempted_req_ids)


def transfer_output(connector: Any, step: Any, invalid: set[int]) -> Any:
    report: dict[str, Any] = {}
    # vLLM decides this. A connector may have the method for the sake of a newer release.
    if hasattr(import_module(_CONNECTOR).KVConnectorBase_V1, "get_transfer_results"):
        results = connector.get_transfer_results(step.finished_req_ids)
        sent, received = results.finished_sending, results.finished_recving
        report["failed_recving"] = results.failed_recving
    else:
        sent, received = connector.get_finished(step.finished_req_ids)
    report |= {"finished_sending": sent or None, "finished_recving": received or None}
    report["invalid_block_ids"] = invalid | connector.get_block_ids_with_load_errors()
    known = _fields(_OUTPUTS, "KVConnectorOutput")
    if "kv_connector_worker_meta" in known:
        report["kv_connector_worker_meta"] = connector.build_connector_worker_meta()
    if "kv_cache_events" in known:
        report["kv_cache_events"] = connector.get_kv_connector_kv_cache_events()
    return import_module(_OUTPUTS).KVConnectorOutput(**report)


def offload_geometry(spec: Any) -> tuple[int, int]:
    """The blocks of a chunk, and the chunks of the CPU tier."""
    if hasattr(spec, "blocks_per_chunk"):
        size = spec.blocks_per_chunk
    else:
        size = getattr(spec, "block_size_factor", None) or spec.offloaded_block_size // spec.gpu_block_size
    return size, spec.num_chunks if hasattr(spec, "num_chunks") else spec.num_blocks


def takes_failed_loads(side: Any) -> bool:
    """Others assert that none fails."""
    return hasattr(side, "take_failed_recving")


def share_the_cpu_tier() -> None:
    """vLLM keeps one copy of MLA's KV for all ranks only with the mp executor, and on CUDA."""
    connector = import_module(f"{_CONNECTOR}.offloading_connector")
    if not hasattr(connector, "build_offloading_config"):
        return
    build = connector.build_offloading_config

    def build_for_mp(vllm_config: Any, *args: Any) -> Any:
        with mock.patch.object(vllm_config.parallel_config, "distributed_executor_backend", "mp"):
            return build(vllm_config, *args)

    vars(connector)["build_offloading_config"] = build_for_mp
    import_module("vllm.v1.kv_offload.cpu.spec").CPUOffloadingSpec._uses_shared_region = lambda _: True


def register_copier(side: Any, copier: Any) -> Callable[[int, bool], Any]:
    """In place of the CPU tier's `register_kv_caches`. Gives the type of the copier's results."""
    if not hasattr(side.spec, "get_worker"):
        return _register_handlers(side.worker, copier)
    side.worker, side._kv_caches = copier, None
    module = vars(inspect.getmodule(side))
    if "resolve_device_pointers" in module:  # the copier goes by blocks, and not by addresses
        module["resolve_device_pointers"] = lambda blocks, _: blocks
    result: Callable[[int, bool], Any] = import_module("vllm.v1.kv_offload.base").TransferResult
    return result


@dataclasses.dataclass(frozen=True)
class LmcacheParts:
    mock_copier: type
    engines: Any
    memory: Any


def _lmcache_engine_package() -> str:
    return "lmcache.inprocess.v1" if find_spec("lmcache.inprocess") else "lmcache.v1"


def lmcache_parts() -> LmcacheParts:
    package = _lmcache_engine_package()
    has_copier_package = hasattr(import_module(f"{package}.gpu_connector"), "__path__")
    return LmcacheParts(
        import_module(
            f"{package}.{'gpu_connector.' * has_copier_package}mock_gpu_connector"
        ).MockGPUConnector,
        import_module(f"{package}.cache_engine").LMCacheEngineBuilder,
        import_module("lmcache.v1.memory_management"),
    )


@contextmanager
def lmcache_copier(make: Callable[[Any], Any]) -> Iterator[None]:
    """While it holds, LMCache takes its copier from `make`, which is given the model's metadata."""
    module = import_module(f"{_lmcache_engine_package()}.gpu_connector")
    # Older releases count the GPUs to place that copier, and refuse to start without any.
    devices = SimpleNamespace(device_count=lambda: sys.maxsize), "cpu"
    with (
        mock.patch.object(module, "CreateGPUConnector", lambda config, metadata, *_, **__: make(metadata)),
        mock.patch("lmcache.integration.vllm.utils.get_vllm_torch_dev", return_value=devices, create=True),
    ):
        yield


def register_no_kv_with_lmcache(connector: Any, empty: Any) -> None:
    """Older releases would take the shape of a chunk from these tensors, and not from the model."""
    with mock.patch.object(connector._lmcache_engine, "_build_kv_layer_groups", create=True):
        connector.register_kv_caches({"none": empty})


def lmcache_message_client() -> Any:
    package = "lmcache.v1.multiprocess"
    return import_module(
        f"{package}.mq" if find_spec(f"{package}.mq") else f"{package}.transport.zmq_impl.mq"
    ).MessageQueueClient


def lmcache_server_copies(transfer_context: Any) -> bool:
    """Or else the worker does."""
    return type(transfer_context).__name__ == "LMCacheDrivenTransferContext"


def lmcache_is_healthy(engine: Any) -> bool:
    return not hasattr(engine, "is_healthy") or bool(engine.is_healthy())


def _register_handlers(worker: Any, copier: Any) -> Callable[[int, bool], Any]:
    """Through 0.24, a worker has a handler for each direction."""
    from vllm.v1.kv_offload.worker.worker import TransferResult

    if find_spec("vllm.v1.kv_offload.mediums"):
        from vllm.v1.kv_offload.mediums import CPULoadStoreSpec, GPULoadStoreSpec
    else:
        from vllm.v1.kv_offload.base import GPULoadStoreSpec
        from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
    worker.register_handler(GPULoadStoreSpec, CPULoadStoreSpec, copier)
    worker.register_handler(CPULoadStoreSpec, GPULoadStoreSpec, copier)
    is_a_pair = not dataclasses.is_dataclass(TransferResult)
    return (lambda *pair: pair) if is_a_pair else TransferResult
