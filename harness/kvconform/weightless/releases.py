"""Everything that differs between vLLM releases. No other module in this package tests for a release.

Each difference is detected in the installed code where possible, and otherwise from the version number. vLLM
is imported late, because the parent process patches some libraries first.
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

# These fields exist only in some releases. Each maps to the value to use when it is absent.
_DEFAULT_IF_ABSENT: dict[str, Any] = {
    "num_speculative_blocks": 0,
    "num_prefill_checkpoint_blocks": 0,
    "mamba_cache_mode": None,
    "num_hash_lookahead_tokens": 0,
    "prefix_match_unit": None,
    "tensor_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    # After a preemption, some releases send a request as new, with its output so far.
    "prefill_token_ids": None,
    "resumed_req_ids": (),
    "new_block_ids_to_zero": None,
    "kv_cache_block_copies": None,
    # From 0.36, a Mamba state that is saved within a step goes to a block that the scheduler names.
    "mamba_prefill_checkpoints": None,
    "connector_prefix_cache_stats": None,
    "kv_connector_worker_meta": None,
    "kv_transfer_params": None,
    "num_external_computed_tokens": 0,
    "group_sizes": None,
    "block_indices": None,
    "ref_cnt": None,
    "awaiting_kvs": False,
    "num_in_flight_tokens": 0,
    "scheduler_reserve_full_isl": False,
    "cache_aware_window": 0,
    "offload_prompt_only": False,
}
_FIRST_RELEASE_WITH = {
    "hybrid KV cache": "0.12",
    "block size by backend": "0.19",
    "tokenizer registry": "0.22",
    "linear attention kernel by GPU": "0.33",
}
_OUTPUTS, _WORKER_BASE = "vllm.v1.outputs", "vllm.v1.worker.worker_base"
_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1"


def optional(owner: Any, field: str) -> Any:
    """Return a field that only some releases have, or its default if this release lacks it."""
    return getattr(owner, field, _DEFAULT_IF_ABSENT[field])


def has(feature: str) -> bool:
    """Return whether this release has `feature`. A checkout without a version number counts as new."""
    installed = Version(version("vllm")).release
    return installed >= Version(_FIRST_RELEASE_WITH[feature]).release or installed < (0, 2)


def has_engine_argument(name: str) -> bool:
    return hasattr(import_module("vllm.engine.arg_utils").EngineArgs, name)


def argument_parser() -> Any:
    module = "vllm.utils.argparse_utils" if find_spec("vllm.utils.argparse_utils") else "vllm.utils"
    return import_module(module).FlexibleArgumentParser()


def resolved_utilization(cache_config: Any) -> float:
    """Return the effective --gpu-memory-utilization. From 0.34 the field is None unless the flag is given."""
    resolved = getattr(cache_config, "resolved_gpu_memory_utilization", None)
    return float(resolved or cache_config.gpu_memory_utilization)


def without_an_imex_channel() -> AbstractContextManager[object]:
    """Keep the release from looking for an IMEX channel, which usually only NVLink racks have."""
    if not find_spec("vllm.utils.vmm_driver"):
        return nullcontext()
    return mock.patch("vllm.utils.vmm_driver.imex_channel_available", return_value=False, create=True)


def block_layout_methods(backend: Any) -> dict[str, Any]:
    """Return the methods by which an attention backend chooses its block size and packs its blocks."""
    names = (
        "get_supported_kernel_block_sizes",
        "get_preferred_block_size",
        "supports_block_size",
        "customize_spec",
    )
    return {name: getattr(backend, name) for name in names if hasattr(backend, name)}


def has_named_mamba_checkpoints() -> bool:
    """Return whether the scheduler output names the block for each Mamba state saved within a step."""
    return "mamba_prefill_checkpoints" in _fields("vllm.v1.core.sched.output", "SchedulerOutput")


def empty_revision_arguments(function: Callable[..., Any]) -> dict[str, None]:
    """Return keyword arguments that set each of a function's revision parameters to None."""
    return {name: None for name in inspect.signature(function).parameters if "revision" in name}


@functools.cache
def _fields(module: str, name: str) -> dict[str, str]:
    """Return the type, as text, of each field of the dataclass `name` in `module`."""
    return {field.name: str(field.type) for field in dataclasses.fields(getattr(import_module(module), name))}


def group_properties(group: Any) -> tuple[str, Any, int, int]:
    """Return a KV cache group's class name, parameters, tokens per block and bytes per block.

    The class is the group's manager or, in older releases, its spec.
    """
    if hasattr(group, "manager_config"):
        config = group.manager_config
        return config.manager_cls.__name__, config.params, group.block_size, group.page_size_bytes
    spec = group.kv_cache_spec
    specs = list(getattr(spec, "kv_cache_specs", {}).values()) or [spec] * len(group.layer_names)
    block_bytes = sum(layer_spec.page_size_bytes for layer_spec in specs)
    return type(specs[0]).__name__, specs[0], spec.block_size, block_bytes


def zero_compilation_time() -> Any:
    base = import_module(_WORKER_BASE)
    return base.CompilationTimes(0.0, 0.0) if hasattr(base, "CompilationTimes") else 0.0


@functools.cache
def has_separate_sampling_call() -> bool:
    return hasattr(import_module(_WORKER_BASE).WorkerBase, "sample_tokens")


def make_step_output(samples: list[list[int]], **fields: Any) -> Any:
    """Build a `ModelRunnerOutput` from the sampled tokens and those `fields` that this release has."""
    known = _fields(_OUTPUTS, "ModelRunnerOutput")
    fields["sampled_token_ids"] = samples
    if "ndarray" in known["sampled_token_ids"]:
        import numpy as np

        fields["sampled_token_ids"] = [np.array(tokens, dtype=np.int64) for tokens in samples]
    return sys.modules[_OUTPUTS].ModelRunnerOutput(**{name: fields[name] for name in fields if name in known})


def make_core_request(**fields: Any) -> Any:
    """Build an `EngineCoreRequest`, with None for each required field that is not given.

    Each release requires more fields, for features that a plain request does not use.
    """
    request_class = import_module("vllm.v1.engine").EngineCoreRequest
    required = request_class.__struct_fields__[
        : len(request_class.__struct_fields__) - len(request_class.__struct_defaults__)
    ]
    return request_class(**dict.fromkeys(required) | fields)


@functools.cache
def takes_token_arrays() -> bool:
    """Return whether an `EngineCoreRequest` holds its prompt as a NumPy array, and not as a list."""
    return "ndarray" in str(
        import_module("vllm.v1.engine").EngineCoreRequest.__annotations__["prompt_token_ids"]
    )


def cached_tokens(output: Any) -> tuple[int, int] | None:
    """Return the `cached_tokens` that the API server would report, and the KV connector's part of them.

    Return None if this output does not carry those numbers.
    """
    if hasattr(output, "prefill_stats"):
        stats = output.prefill_stats
        return (int(stats.num_cached_tokens), int(stats.num_external_cached_tokens)) if stats else None
    return int(output.num_cached_tokens), int(optional(output, "num_external_computed_tokens"))


def has_external_hits(output: Any) -> bool:
    """Return whether this release's outputs report the KV connector's part of a hit."""
    return hasattr(output, "prefill_stats") or hasattr(output, "num_external_computed_tokens")


def reported_hits(output: Any, request: Any, prompt_tokens: int, block_size: int) -> tuple[int, int] | None:
    """Return `cached_tokens(output)` for a simulated request, with the same meaning on every release.

    In 0.15 only the scheduler's `request` has the KV connector's part. Before 0.20 that part includes the
    last token of a prompt that was fetched in full, although `cached_tokens` leaves that token out.
    """
    if not (usage := cached_tokens(output)):
        return None
    cached, external = usage
    if not has_external_hits(output):
        external = int(optional(request, "num_external_computed_tokens"))
    # A local hit is whole blocks, so such an external hit reaches from there to the prompt's end.
    if external and cached == prompt_tokens - 1 and (prompt_tokens - external) % block_size == 0:
        external -= 1
    return cached, external


def prompt_counters(output: Any, prompt_tokens: int) -> dict[str, int]:
    """Return what the API server adds to its prompt token counters when a request's first output arrives."""
    stats_class = getattr(import_module("vllm.v1.metrics.stats"), "PromptTokenStats", None)
    if not (stats_class and (usage := cached_tokens(output))):
        return {}
    stats = stats_class()
    if hasattr(output, "prefill_stats"):
        stats.update_from_output(output.prefill_stats)
    else:
        stats.update_from_output(*usage, prompt_tokens)
    return {name: value for name, value in vars(stats).items() if isinstance(value, int)}


def reset_caches(engine: Any, with_running: bool) -> None:
    """Reset the caches like POST /reset_prefix_cache, with those of its options that this release has."""
    wanted = {"reset_running_requests": with_running, "reset_connector": True}
    known = inspect.signature(engine.reset_prefix_cache).parameters
    engine.reset_prefix_cache(**{name: value for name, value in wanted.items() if name in known})


def balancer_reads_usage(client: type) -> bool:
    """Return whether the load balancer reads each rank's KV cache usage as well as its request counts."""
    return "kv_cache_usage" in inspect.getsource(client)


def kv_tensor(cache: Any, blocks: int, block_size: int, token_bytes: int) -> Any:
    """Return a zeroed KV cache tensor for one layer with one head.

    LMCache assumes that a CPU tensor has this layout, and misreads any other.
    """
    import torch

    elements = token_bytes // torch.float16.itemsize
    is_fused = hasattr(cache, "get_resolved_kv_cache_layout")
    shape = (blocks, 1, block_size, elements) if is_fused else (2, blocks, 1, block_size, elements // 2)
    return torch.zeros(shape, dtype=torch.float16)


def use_staging_layout(cache: Any) -> AbstractContextManager[object]:
    """Set the cache config's KV layout to that of `kv_tensor` within the `with` block."""
    return mock.patch.object(cache, "kv_cache_layout", "LBHNC", create=True)


def view_by_slot(tensor: Any) -> Any:
    """Return a view of a `kv_tensor` as 32-bit words, indexed first by block and then by slot."""
    words = tensor.numpy().view("uint32")
    return words.transpose(1, 3, 0, 2, 4) if words.ndim == 5 else words.swapaxes(1, 2)


@functools.cache
def _notifies_preemptions_by_id() -> bool:
    base = import_module(_CONNECTOR).KVConnectorBase_V1
    return "preempted_req_ids" in inspect.signature(base.handle_preemptions).parameters


def notify_preemptions(connector: Any, scheduler_output: Any) -> None:
    """Call a KV connector's `handle_preemptions` with the argument that this release expects."""
    if not _notifies_preemptions_by_id():
        connector.handle_preemptions(scheduler_output.kv_connector_metadata)
    elif scheduler_output.preempted_req_ids:
        connector.handle_preemptions(scheduler_output.preempted_req_ids)


def collect_connector_output(connector: Any, scheduler_output: Any, invalid: set[int]) -> Any:
    """Build the `KVConnectorOutput` of one step. `invalid` holds the blocks whose fetch has failed."""
    report: dict[str, Any] = {}
    # Test vLLM's base class, because a connector may have this method only for a newer release.
    if hasattr(sys.modules[_CONNECTOR].KVConnectorBase_V1, "get_transfer_results"):
        results = connector.get_transfer_results(scheduler_output.finished_req_ids)
        sent, received = results.finished_sending, results.finished_recving
        report["failed_recving"] = results.failed_recving
    else:
        sent, received = connector.get_finished(scheduler_output.finished_req_ids)
    report |= {"finished_sending": sent or None, "finished_recving": received or None}
    report["invalid_block_ids"] = invalid | connector.get_block_ids_with_load_errors()
    known = _fields(_OUTPUTS, "KVConnectorOutput")
    if "kv_connector_worker_meta" in known:
        report["kv_connector_worker_meta"] = connector.build_connector_worker_meta()
    if "kv_cache_events" in known:
        report["kv_cache_events"] = connector.get_kv_connector_kv_cache_events()
    return sys.modules[_OUTPUTS].KVConnectorOutput(**report)


def offload_geometry(spec: Any) -> tuple[int, int]:
    """Return the blocks per chunk and the number of chunks of OffloadingConnector's CPU tier."""
    if hasattr(spec, "blocks_per_chunk"):
        size = spec.blocks_per_chunk
    else:
        size = getattr(spec, "block_size_factor", None) or spec.offloaded_block_size // spec.gpu_block_size
    return size, spec.num_chunks if hasattr(spec, "num_chunks") else spec.num_blocks


def supports_failed_fetches(connector_worker: Any) -> bool:
    """Return whether OffloadingConnector can report a failed fetch. Other releases assert that none fails."""
    return hasattr(connector_worker, "take_failed_recving")


def share_cpu_tier_between_ranks() -> None:
    """Make all ranks share one copy of MLA's KV in the CPU tier.

    vLLM does that only with the mp executor on CUDA, so both conditions are patched.
    """
    connector = import_module(f"{_CONNECTOR}.offloading_connector")
    if not hasattr(connector, "build_offloading_config"):
        return
    build = connector.build_offloading_config

    def build_for_mp(vllm_config: Any, *args: Any) -> Any:
        with mock.patch.object(vllm_config.parallel_config, "distributed_executor_backend", "mp"):
            return build(vllm_config, *args)

    vars(connector)["build_offloading_config"] = build_for_mp
    import_module("vllm.v1.kv_offload.cpu.spec").CPUOffloadingSpec._uses_shared_region = lambda _: True


def register_copier(connector_worker: Any, copier: Any) -> Callable[[int, bool], Any]:
    """Install `copier` in OffloadingConnector's worker, in place of calling `register_kv_caches`.

    Return the constructor of the results that the copier must report.
    """
    if not hasattr(connector_worker.spec, "get_worker"):
        return _register_handlers(connector_worker.worker, copier)
    connector_worker.worker, connector_worker._kv_caches = copier, None
    module = vars(inspect.getmodule(connector_worker))
    if "resolve_device_pointers" in module:  # The copier works with block ids, not with addresses.
        module["resolve_device_pointers"] = lambda blocks, _: blocks
    result: Callable[[int, bool], Any] = import_module("vllm.v1.kv_offload.base").TransferResult
    return result


@dataclasses.dataclass(frozen=True)
class LmcacheParts:
    """The parts of in-process LMCache that kvconform patches, whose import paths differ between releases."""

    mock_copier: type
    engines: Any
    memory: Any


def _lmcache_engine_package() -> str:
    return "lmcache.inprocess.v1" if find_spec("lmcache.inprocess") else "lmcache.v1"


def lmcache_parts() -> LmcacheParts:
    package = _lmcache_engine_package()
    has_copier_package = hasattr(import_module(f"{package}.gpu_connector"), "__path__")
    copier_package = f"{package}.gpu_connector" if has_copier_package else package
    return LmcacheParts(
        import_module(f"{copier_package}.mock_gpu_connector").MockGPUConnector,
        import_module(f"{package}.cache_engine").LMCacheEngineBuilder,
        import_module("lmcache.v1.memory_management"),
    )


@contextmanager
def replace_lmcache_copier(make: Callable[[Any], Any]) -> Iterator[None]:
    """Make LMCache get its GPU connector from `make` within the `with` block.

    `make` is called with the model's metadata.
    """
    module = import_module(f"{_lmcache_engine_package()}.gpu_connector")
    # Older releases count the GPUs to place the GPU connector, and refuse to start if there are none.
    devices = SimpleNamespace(device_count=lambda: sys.maxsize), "cpu"
    with (
        mock.patch.object(module, "CreateGPUConnector", lambda config, metadata, *_, **__: make(metadata)),
        mock.patch("lmcache.integration.vllm.utils.get_vllm_torch_dev", return_value=devices, create=True),
    ):
        yield


def register_no_kv_with_lmcache(connector: Any, empty: Any) -> None:
    """Register an empty tensor as the KV cache of in-process LMCache.

    Older releases would take a chunk's shape from that tensor instead of the model, so that step is mocked.
    """
    with mock.patch.object(connector._lmcache_engine, "_build_kv_layer_groups", create=True):
        connector.register_kv_caches({"none": empty})


def lmcache_message_client() -> Any:
    """Return the class of LMCache's message queue client."""
    package = "lmcache.v1.multiprocess"
    return import_module(
        f"{package}.mq" if find_spec(f"{package}.mq") else f"{package}.transport.zmq_impl.mq"
    ).MessageQueueClient


def lmcache_server_copies(transfer_context: Any) -> bool:
    """Return whether LMCache's server copies the KV. Otherwise the worker copies it."""
    return type(transfer_context).__name__ == "LMCacheDrivenTransferContext"


def lmcache_is_healthy(engine: Any) -> bool:
    return not hasattr(engine, "is_healthy") or bool(engine.is_healthy())


def _register_handlers(worker: Any, copier: Any) -> Callable[[int, bool], Any]:
    """Register `copier` for both directions, because through 0.24 a worker has one handler for each."""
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
