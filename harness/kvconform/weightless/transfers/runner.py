"""A connector's worker half, called as a GPU's model runner calls it."""

import functools
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, cast

from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator

from .. import releases
from ..hooks import hook
from .connector_worker import ConnectorWorker, EngineBlocks, worker_half
from .offload import OffloadingWorker
from .simple import SimpleOffloadWorker

_IN_A_STEP = SimpleNamespace(attn_metadata=True)  # without that, LMCache loads nothing and says nothing


def _parts(connector: Any) -> list[Any]:
    return connector._connectors if type(connector).__name__ == "MultiConnector" else [connector]


class ConnectorRunner:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, pages: EngineBlocks) -> None:
        self._world_size, self._block_size = (
            vllm_config.parallel_config.world_size,
            vllm_config.cache_config.block_size,
        )
        self._pages, self._engine_id = pages, vllm_config.kv_transfer_config.engine_id
        self.ranks: list[Any]
        """The connector of each, or of the first, which then stands for all."""
        self.halves: list[ConnectorWorker]
        if vllm_config.kv_transfer_config.kv_connector == "LMCacheMPConnector":
            from .lmcache_client import LmcacheClientWorker

            client = LmcacheClientWorker(vllm_config, kv_cache_config, pages)
            self.ranks, self.halves = client.ranks, [client]
        else:
            self._connect_the_first_rank(vllm_config, kv_cache_config)
        self.package = type(self.ranks[0]).__module__.partition(".")[0]
        self._aggregator = KVOutputAggregator(len(self.ranks))

    def _connect_the_first_rank(self, vllm_config: Any, kv_cache_config: Any) -> None:
        asked = repr(vllm_config.kv_transfer_config)
        with ExitStack() as patches:
            if "LMCacheConnectorV1" in asked:
                from .lmcache_engine import LmcacheEngineWorker

                self._lmcache = LmcacheEngineWorker(self._pages, self._block_size)
                patches.enter_context(self._lmcache.hollowed())
            if "NixlConnector" in asked:
                from .nixl import standing_in

                patches.enter_context(standing_in())
            if vllm_config.model_config.use_mla and self._world_size > 1 and "OffloadingConnector" in asked:
                with hook("MLA's ranks share one copy in the CPU tier", changes_hits=True):
                    releases.share_the_cpu_tier()
            self.ranks = [worker_half(vllm_config, kv_cache_config)]
            self.halves = [self._half(part) for part in _parts(self.ranks[0])]

    def _half(self, connector: Any) -> ConnectorWorker:
        match type(connector).__name__:
            case "OffloadingConnector":
                return OffloadingWorker(connector, self._pages, self._block_size)
            case "SimpleCPUOffloadConnector":
                return SimpleOffloadWorker(connector, self._pages, self._block_size)
            case "LMCacheConnectorV1" | "LMCacheConnectorV1Dynamic":
                self._lmcache.attach(connector)
                return self._lmcache
        connector.attach(self._pages, self._engine_id)  # our own, in NIXL's place
        return cast(ConnectorWorker, connector)

    def flush(self, step: Any) -> None:
        for connector in self.ranks:
            releases.tell_of_preemptions(connector, step)

    def load(self, step: Any) -> set[int]:
        """Gives the blocks whose loads have failed."""
        for connector in self.ranks:
            connector.bind_connector_metadata(step.kv_connector_metadata)
            connector.start_load_kv(_IN_A_STEP)
        return {block for connector in self.ranks for block in connector.get_block_ids_with_load_errors()}

    def store(self, step: Any, invalid: set[int]) -> Any:
        """Gives what the ranks report together."""
        for connector in self.ranks:
            connector.wait_for_save()
        for half in self.halves:
            half.finish_step()
        outputs = [releases.transfer_output(connector, step, invalid) for connector in self.ranks]
        for connector in self.ranks:
            connector.clear_connector_metadata()
        if len(outputs) > 1:
            by_rank = [SimpleNamespace(kv_connector_output=output) for output in outputs]
            return self._aggregator.aggregate(by_rank).kv_connector_output
        (output,) = outputs
        if (own := releases.optional(output, "kv_connector_worker_meta")) is not None:
            output.kv_connector_worker_meta = functools.reduce(
                lambda some, one: some.aggregate(one), [own] * self._world_size
            )
        return output

    def locks(self, scheduler_side: Any) -> int:
        return sum(half.locks(part) for half, part in zip(self.halves, _parts(scheduler_side), strict=True))
