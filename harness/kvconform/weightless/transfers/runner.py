"""Calls the worker side of a KV connector in the same way as vLLM's GPU model runner."""

import functools
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, cast

from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator

from .. import releases
from ..hooks import hook
from .connector_worker import ConnectorWorker, EngineBlocks, create_worker_connector
from .offload import OffloadingWorker
from .simple import SimpleOffloadWorker

# Without `attn_metadata`, LMCache silently fetches nothing.
_FORWARD_CONTEXT = SimpleNamespace(attn_metadata=True)


def _sub_connectors(connector: Any) -> list[Any]:
    """Return the connectors within a MultiConnector, or else a list of just `connector`."""
    return connector._connectors if type(connector).__name__ == "MultiConnector" else [connector]


class ConnectorRunner:
    """Creates an engine's worker-side KV connectors, and calls them at each step."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, engine_blocks: EngineBlocks) -> None:
        self._world_size = vllm_config.parallel_config.world_size
        self._block_size = vllm_config.cache_config.block_size
        self._engine_blocks = engine_blocks
        self._engine_id = vllm_config.kv_transfer_config.engine_id
        self.ranks: list[Any]
        """The connector of each rank, or only that of the first rank, which then represents all."""
        self.workers: list[ConnectorWorker]
        if vllm_config.kv_transfer_config.kv_connector == "LMCacheMPConnector":
            from .lmcache_client import LmcacheClientWorker

            client = LmcacheClientWorker(vllm_config, kv_cache_config, engine_blocks)
            self.ranks, self.workers = client.ranks, [client]
        else:
            self._connect_the_first_rank(vllm_config, kv_cache_config)
        self.stores_output = any(worker.stores_output for worker in self.workers)
        self.package = type(self.ranks[0]).__module__.partition(".")[0]
        self._aggregator = KVOutputAggregator(len(self.ranks))

    def _connect_the_first_rank(self, vllm_config: Any, kv_cache_config: Any) -> None:
        config_text = repr(vllm_config.kv_transfer_config)
        with ExitStack() as patches:
            if "LMCacheConnectorV1" in config_text:
                from .lmcache_engine import LmcacheEngineWorker

                self._lmcache = LmcacheEngineWorker(self._engine_blocks, self._block_size)
                patches.enter_context(self._lmcache.patch_for_shadow_kv())
            if "NixlConnector" in config_text:
                from .nixl import replace_nixl_worker

                patches.enter_context(replace_nixl_worker())
            if (
                vllm_config.model_config.use_mla
                and self._world_size > 1
                and "OffloadingConnector" in config_text
            ):
                with hook("MLA's ranks share one copy in the CPU tier", changes_hits=True):
                    releases.share_cpu_tier_between_ranks()
            self.ranks = [create_worker_connector(vllm_config, kv_cache_config)]
            self.workers = [self._attach_worker(part) for part in _sub_connectors(self.ranks[0])]

    def _attach_worker(self, connector: Any) -> ConnectorWorker:
        """Replace the GPU copies of one connector, and return the `ConnectorWorker` that now does them."""
        match type(connector).__name__:
            case "OffloadingConnector":
                return OffloadingWorker(connector, self._engine_blocks, self._block_size)
            case "SimpleCPUOffloadConnector":
                return SimpleOffloadWorker(connector, self._engine_blocks, self._block_size)
            case "LMCacheConnectorV1" | "LMCacheConnectorV1Dynamic":
                self._lmcache.attach(connector)
                return self._lmcache
        connector.attach(self._engine_blocks, self._engine_id)  # This connector is kvconform's `NixlWorker`.
        return cast(ConnectorWorker, connector)

    def handle_preemptions(self, scheduler_output: Any) -> None:
        for connector in self.ranks:
            releases.notify_preemptions(connector, scheduler_output)

    def fetch(self, scheduler_output: Any) -> set[int]:
        """Start a step's fetches, and return the blocks whose fetch has failed."""
        for connector in self.ranks:
            connector.bind_connector_metadata(scheduler_output.kv_connector_metadata)
            connector.start_load_kv(_FORWARD_CONTEXT)
        return {block for connector in self.ranks for block in connector.get_block_ids_with_load_errors()}

    def store(self, scheduler_output: Any, invalid: set[int]) -> Any:
        """Finish a step's stores, and return the combined `KVConnectorOutput` of all ranks."""
        for connector in self.ranks:
            connector.wait_for_save()
        for worker in self.workers:
            worker.finish_step()
        outputs = [
            releases.collect_connector_output(connector, scheduler_output, invalid)
            for connector in self.ranks
        ]
        for connector in self.ranks:
            connector.clear_connector_metadata()
        if len(outputs) > 1:
            by_rank = [SimpleNamespace(kv_connector_output=output) for output in outputs]
            return self._aggregator.aggregate(by_rank).kv_connector_output
        (output,) = outputs
        if (rank_meta := releases.optional(output, "kv_connector_worker_meta")) is not None:
            # The scheduler expects a report from every rank, so the first rank's is repeated.
            output.kv_connector_worker_meta = functools.reduce(
                lambda total, meta: total.aggregate(meta), [rank_meta] * self._world_size
            )
        return output

    def count_locks(self, scheduler_side: Any) -> int:
        """Return how many entries of the connectors' cache tiers cannot be evicted."""
        pairs = zip(self.workers, _sub_connectors(scheduler_side), strict=True)
        return sum(worker.count_locks(part) for worker, part in pairs)
