"""The worker half of the connector to LMCache's server. Each rank has its own, as the server awaits all."""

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
from ..lmcache_server import PORT_KEY, RequestedCapacity, tell_sizes
from .connector_worker import ConnectorWorker, EngineBlocks, worker_half
from .lmcache_wire import LmcacheRank, LmcacheTransport, copy_within_the_step
from .staging import BYTES_PER_TOKEN, StagingTensors

_CHUNK_SIZE = 256
_AMPLE_CHUNKS, _AMPLE_BYTES = 16_384, 2**30


class LmcacheClientWorker(ConnectorWorker):
    def __init__(self, vllm_config: Any, kv_cache_config: Any, pages: EngineBlocks) -> None:
        self._config, self._pages = vllm_config, pages
        self._block_sizes = [releases.group_facts(group)[2] for group in kv_cache_config.kv_cache_groups]
        # One layer stands for each group.
        self._layout = copy.copy(kv_cache_config)
        self._layout.kv_cache_groups = [
            dataclasses.replace(group, layer_names=group.layer_names[:1])
            for group in kv_cache_config.kv_cache_groups
        ]
        self._size_the_server()
        self.ranks = [self._connected(number) for number in range(vllm_config.parallel_config.world_size)]
        _unlink_shared_memory()
        LmcacheTransport(pages.watcher.bus)  # the scheduler's half is made next

    def _size_the_server(self) -> None:
        """So that it holds as many of our small chunks as it would of the model's."""
        asked, model, block = (
            RequestedCapacity.from_variable(),
            self._config.model_config,
            math.lcm(*self._block_sizes),
        )
        chunk = -(-(asked.chunk_size or _CHUNK_SIZE) // block) * block
        writers = 1 if model.use_mla and not model.is_hybrid else self._config.parallel_config.world_size
        pages = zip(self._pages.bytes_by_group, self._block_sizes, strict=True)
        real_bytes = writers * sum(chunk // tokens * size for size, tokens in pages)
        staged_bytes = writers * chunk * BYTES_PER_TOKEN * len(self._block_sizes)
        if asked.bytes:
            chunks = asked.bytes // real_bytes
        elif asked.tokens:
            chunks = asked.tokens // chunk
        else:
            chunks = asked.chunks or min(_AMPLE_CHUNKS, _AMPLE_BYTES // staged_bytes)
        self.capacity = chunk, chunks
        port = self._config.kv_transfer_config.kv_connector_extra_config[PORT_KEY]
        tell_sizes(port, asked.chunk_size or chunk, max(chunks, 1) * staged_bytes)

    def _connected(self, number: int) -> Any:
        staging = StagingTensors(self._config, self._block_sizes, None if number else self._pages)
        LmcacheTransport(self._pages.watcher.bus, rank := LmcacheRank(number, self._pages, staging))
        try:
            with mock.patch.object(self._config.parallel_config, "rank", number):
                connector = worker_half(self._config, self._layout)
        except ValueError as refusal:
            raise SilentEngineFault(f"LMCache's connector refuses: {refusal}") from None
        groups = zip(self._layout.kv_cache_groups, staging.tensors, strict=True)
        # It would view a GPU's pages anew, and ours are in their final shape.
        as_they_are = {"apply_kv_cache_group_edits": lambda _, tensors, *__, **___: tensors}
        with (
            mock.patch.dict(vars(inspect.getmodule(connector)), as_they_are),
            releases.in_the_layout_of_our_tensors(self._config.cache_config),
        ):
            connector.register_kv_caches({layer: one for group, one in groups for layer in group.layer_names})
        adapter = connector.worker_adapter
        rank.groups.extend([info.engine_group_id for info in adapter.engine_group_infos] or [0])
        if not releases.lmcache_server_copies(adapter.transfer_ctx):
            copy_within_the_step(adapter.transfer_ctx, rank)
        return connector


def _unlink_shared_memory() -> None:
    """Without a GPU, the KV reaches the server through files. It has mapped them by now.

    LMCache unlinks them only at a clean exit, so each server that is ended would leave its own behind.
    """
    for path in Path("/dev/shm").glob(f"lmcache_kv_{os.getpid()}_*"):
        path.unlink()
