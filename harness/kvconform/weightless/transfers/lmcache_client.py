"""Runs the worker side of LMCacheMPConnector, which connects to LMCache's server."""

import copy
import dataclasses
import inspect
import math
import os
from pathlib import Path
from typing import Any
from unittest import mock

from .. import releases
from ..failures import SilentEngineFault
from ..lmcache_server import PORT_KEY, RequestedCapacity, publish_sizes
from .connector_worker import ConnectorWorker, EngineBlocks, create_worker_connector
from .lmcache_wire import LmcacheRank, LmcacheTransport, copy_within_the_step
from .staging import BYTES_PER_TOKEN, StagingTensors

_CHUNK_SIZE = 256
# An unbounded cache gets the smaller of these two sizes.
_UNBOUNDED_CHUNKS, _UNBOUNDED_BYTES = 16_384, 2**30


class LmcacheClientWorker(ConnectorWorker):
    """The worker-side connectors to LMCache's server: one per rank, because the server awaits all ranks."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, engine_blocks: EngineBlocks) -> None:
        self._config, self._engine_blocks = vllm_config, engine_blocks
        self._block_sizes = [releases.group_properties(group)[2] for group in kv_cache_config.kv_cache_groups]
        # One layer represents each group.
        self._layout = copy.copy(kv_cache_config)
        self._layout.kv_cache_groups = [
            dataclasses.replace(group, layer_names=group.layer_names[:1])
            for group in kv_cache_config.kv_cache_groups
        ]
        self._size_the_server()
        self.ranks = [self._connect_rank(number) for number in range(vllm_config.parallel_config.world_size)]
        _unlink_shared_memory()
        # This transport is for the scheduler side, which vLLM creates next.
        LmcacheTransport(engine_blocks.observer.bus)

    def _size_the_server(self) -> None:
        """Size the server so that it holds as many small staged chunks as it would hold real ones."""
        requested = RequestedCapacity.from_variable()
        model = self._config.model_config
        block_tokens = math.lcm(*self._block_sizes)
        chunk_tokens = -(-(requested.chunk_size or _CHUNK_SIZE) // block_tokens) * block_tokens
        writers = 1 if model.use_mla and not model.is_hybrid else self._config.parallel_config.world_size
        group_sizes = zip(self._engine_blocks.bytes_by_group, self._block_sizes, strict=True)
        real_bytes = writers * sum(chunk_tokens // tokens * size for size, tokens in group_sizes)
        staged_bytes = writers * chunk_tokens * BYTES_PER_TOKEN * len(self._block_sizes)
        if requested.bytes:
            chunks = requested.bytes // real_bytes
        elif requested.tokens:
            chunks = requested.tokens // chunk_tokens
        else:
            chunks = requested.chunks or min(_UNBOUNDED_CHUNKS, _UNBOUNDED_BYTES // staged_bytes)
        self.capacity = chunk_tokens, chunks
        port = self._config.kv_transfer_config.kv_connector_extra_config[PORT_KEY]
        publish_sizes(port, requested.chunk_size or chunk_tokens, max(chunks, 1) * staged_bytes)

    def _connect_rank(self, number: int) -> Any:
        """Create the connector of rank `number`, and register its staging tensors with the server."""
        staging = StagingTensors(self._config, self._block_sizes, None if number else self._engine_blocks)
        rank = LmcacheRank(number, self._engine_blocks, staging)
        LmcacheTransport(self._engine_blocks.observer.bus, rank)
        try:
            with mock.patch.object(self._config.parallel_config, "rank", number):
                connector = create_worker_connector(self._config, self._layout)
        except ValueError as refusal:
            raise SilentEngineFault(f"LMCache's connector refuses this deployment: {refusal}") from None
        groups = zip(self._layout.kv_cache_groups, staging.tensors, strict=True)
        # The connector would reshape a GPU's KV tensors, but the staging tensors already have their final
        # shape.
        no_reshaping = {"apply_kv_cache_group_edits": lambda _, tensors, *__, **___: tensors}
        with (
            mock.patch.dict(vars(inspect.getmodule(connector)), no_reshaping),
            releases.use_staging_layout(self._config.cache_config),
        ):
            connector.register_kv_caches(
                {layer: tensor for group, tensor in groups for layer in group.layer_names}
            )
        adapter = connector.worker_adapter
        rank.groups.extend([info.engine_group_id for info in adapter.engine_group_infos] or [0])
        if not releases.lmcache_server_copies(adapter.transfer_ctx):
            copy_within_the_step(adapter.transfer_ctx, rank)
        return connector


def _unlink_shared_memory() -> None:
    """Delete the shared memory files that carry KV to the server without a GPU, now that it has mapped them.

    LMCache deletes them only at a clean exit, so each server that is killed would leave its files behind.
    """
    for path in Path("/dev/shm").glob(f"lmcache_kv_{os.getpid()}_*"):
        path.unlink()
