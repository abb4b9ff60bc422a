"""A connector's worker half, called as a GPU's model runner calls it."""

import functools
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole

from .. import releases
from ..hooks import hook
from . import lmcache_client
from .half import Half, Pages
from .offload import Offloading
from .simple import Simple

_IN_A_STEP = SimpleNamespace(attn_metadata=True)  # without that, LMCache loads nothing and says nothing


def _parts(connector: Any) -> list[Any]:
    return connector._connectors if type(connector).__name__ == "MultiConnector" else [connector]


class Transfer:
    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, pages: Pages, tensors: dict[str, Any] | None
    ) -> None:
        """`tensors` is the KV that is really held, for a server of its own to copy."""
        self._ranks, asked = vllm_config.parallel_config.world_size, repr(vllm_config.kv_transfer_config)
        self._block_size, self._pages = vllm_config.cache_config.block_size, pages
        self._engine_id = vllm_config.kv_transfer_config.engine_id
        with ExitStack() as patches:
            if "LMCacheConnectorV1" in asked:
                from .lmcache_engine import InProcess

                self._lmcache = InProcess(pages, self._block_size)
                patches.enter_context(self._lmcache.hollowed())
            if "NixlConnector" in asked:
                from .nixl import standing_in

                patches.enter_context(standing_in())
            if vllm_config.model_config.use_mla and self._ranks > 1 and "OffloadingConnector" in asked:
                with hook("MLA's ranks share one copy in the CPU tier", changes_hits=True):
                    releases.share_the_cpu_tier()
            self.connector = KVConnectorFactory.create_connector(
                vllm_config, KVConnectorRole.WORKER, kv_cache_config
            )
            self.halves = [self._half(part, tensors) for part in _parts(self.connector)]
        self.package = type(self.connector).__module__.partition(".")[0]

    def _half(self, connector: Any, tensors: dict[str, Any] | None) -> Half:
        match type(connector).__name__:
            case "OffloadingConnector":
                return Offloading(connector, self._pages, self._block_size)
            case "SimpleCPUOffloadConnector":
                return Simple(connector, self._pages, self._block_size)
            case "LMCacheConnectorV1" | "LMCacheConnectorV1Dynamic":
                self._lmcache.attach(connector)
                return self._lmcache
        if isinstance(connector, Half):
            connector.attach(self._pages, self._engine_id)  # type: ignore[attr-defined]
            return connector
        return lmcache_client.Client(connector, tensors)

    def flush(self, step: Any) -> None:
        releases.tell_of_preemptions(self.connector, step)

    def load(self, step: Any) -> set[int]:
        """Gives the blocks whose loads have failed."""
        self.connector.bind_connector_metadata(step.kv_connector_metadata)
        self.connector.start_load_kv(_IN_A_STEP)
        return set(self.connector.get_block_ids_with_load_errors())

    def store(self, step: Any, invalid: set[int]) -> Any:
        """Gives what the ranks report together."""
        self.connector.wait_for_save()
        for half in self.halves:
            half.finish_step()
        output = releases.transfer_output(self.connector, step, invalid)
        self.connector.clear_connector_metadata()
        if (own := releases.optional(output, "kv_connector_worker_meta")) is not None:
            output.kv_connector_worker_meta = functools.reduce(
                lambda some, one: some.aggregate(one), [own] * self._ranks
            )
        return output

    def locks(self, scheduler_side: Any) -> int:
        return sum(half.locks(part) for half, part in zip(self.halves, _parts(scheduler_side), strict=True))
