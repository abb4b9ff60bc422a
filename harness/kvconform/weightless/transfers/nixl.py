"""In place of NixlConnector's worker half, which cannot run without NIXL. Both pools share a process."""

import functools
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from .. import releases
from ..bus import PEER, Copy
from .connector_worker import ConnectorWorker, EngineBlocks

_peers: dict[str, "NixlWorker"] = {}


def standing_in() -> AbstractContextManager[object]:
    """Around the making of the worker half. The scheduler half would wait for peers on a fixed port."""
    registry = KVConnectorFactory._registry
    names = registry.keys() & {"NixlConnector", "NixlPullConnector"}
    for theirs in (registry[name]() for name in names):
        theirs.set_xfer_handshake_metadata = theirs.set_xfer_handshake_metadata_pp_aware = NixlWorker._nothing
    return mock.patch.dict(registry, dict.fromkeys(names, lambda: NixlWorker))


class NixlWorker(ConnectorWorker, KVConnectorBase_V1, SupportsHMA):
    def attach(self, pages: EngineBlocks, engine_id: str) -> None:
        self._pages, self._bus = pages, pages.watcher.bus
        self._pulls: dict[str, Copy] = {}
        self._lent: set[str] = set()
        self._taken: set[str] = set()
        _peers[engine_id] = self

    def start_load_kv(self, *_: Any, **__: Any) -> None:
        orders = self._get_connector_metadata()
        self._lent |= orders.reqs_to_send.keys()
        for name, pull in orders.reqs_to_recv.items():
            lender = _peers[pull.remote.engine_id]
            # vLLM pairs them from the end, since the start may be cached here.
            groups = list(zip(pull.local_block_ids, pull.remote.block_ids, strict=False))
            counts = [min(len(own), len(theirs)) for own, theirs in groups]
            own = [
                block for (blocks, _), count in zip(groups, counts, strict=True) for block in blocks[:count]
            ]
            theirs = [
                block
                for (_, blocks), count in zip(groups, counts, strict=True)
                for block in blocks[len(blocks) - count :]
            ]
            size = sum(count * page for count, page in zip(counts, self._pages.bytes_by_group, strict=False))
            self._pages.spoil(own)
            copy = self._bus.send(PEER, size, functools.partial(self._land, name, own, lender, theirs, pull))
            if own or releases.optional(pull, "awaiting_kvs"):
                self._pulls[name] = copy

    def _land(self, name: str, own: list[int], lender: "NixlWorker", theirs: list[int], pull: Any) -> None:
        self._pages.write(own, lender._pages.read(theirs))
        if own:
            self._pages.watcher.received(name)
        lender._taken.add(pull.remote.request_id)

    def get_finished(self, finished: set[str]) -> tuple[set[str], set[str]]:
        sent, received = (
            self._lent & self._taken,
            {name for name, copy in self._pulls.items() if self._bus.is_over(copy)},
        )
        self._lent, self._taken = self._lent - sent, self._taken - sent
        self._pulls = {name: copy for name, copy in self._pulls.items() if name not in received}
        return sent, received

    def _nothing(self, *args: Any, **named: Any) -> None:
        """What is asked of a connector that copies layer by layer, or of a scheduler's half."""

    wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    get_num_new_matched_tokens = update_state_after_alloc = build_connector_meta = _nothing
    request_finished_all_groups = _nothing
