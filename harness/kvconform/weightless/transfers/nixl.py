"""Replaces the worker side of NixlConnector, which cannot run without NIXL.

The prefill pool and the decode pool run in the same process.
"""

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


def replace_nixl_worker() -> AbstractContextManager[object]:
    """Return a context in which vLLM creates a `NixlWorker` instead of a NixlConnector.

    This also disables the handshake of the scheduler side, which would wait for peers on a fixed port.
    """
    registry = KVConnectorFactory._registry
    names = registry.keys() & {"NixlConnector", "NixlPullConnector"}
    for name in names:
        connector_class = registry[name]()
        connector_class.set_xfer_handshake_metadata = NixlWorker._do_nothing
        connector_class.set_xfer_handshake_metadata_pp_aware = NixlWorker._do_nothing
    return mock.patch.dict(registry, dict.fromkeys(names, lambda: NixlWorker))


class NixlWorker(ConnectorWorker, KVConnectorBase_V1, SupportsHMA):
    """A worker-side KV connector that pulls shadow KV from a prefill engine in the same process."""

    stores_output = False

    def attach(self, engine_blocks: EngineBlocks, engine_id: str) -> None:
        """Connect this worker to its engine's blocks, and let other engines find it by `engine_id`."""
        self._engine_blocks, self._bus = engine_blocks, engine_blocks.observer.bus
        self._pulls: dict[str, Copy] = {}
        self._offered: set[str] = set()
        """The requests whose blocks this engine holds for a decode engine to pull."""
        self._pulled: set[str] = set()
        """The requests whose blocks a decode engine has pulled from this engine."""
        _peers[engine_id] = self

    def start_load_kv(self, *_: Any, **__: Any) -> None:
        metadata = self._get_connector_metadata()
        self._offered |= metadata.reqs_to_send.keys()
        for request_id, pull in metadata.reqs_to_recv.items():
            peer = _peers[pull.remote.engine_id]
            # vLLM pairs local and remote blocks from the end, because the start may be cached locally.
            groups = list(zip(pull.local_block_ids, pull.remote.block_ids, strict=False))
            counts = [min(len(local), len(remote)) for local, remote in groups]
            local_blocks = [
                block for (blocks, _), count in zip(groups, counts, strict=True) for block in blocks[:count]
            ]
            remote_blocks = [
                block
                for (_, blocks), count in zip(groups, counts, strict=True)
                for block in blocks[len(blocks) - count :]
            ]
            size = sum(
                count * block_bytes
                for count, block_bytes in zip(counts, self._engine_blocks.bytes_by_group, strict=False)
            )
            self._engine_blocks.invalidate(local_blocks)
            copy = self._bus.send(
                PEER,
                size,
                functools.partial(self._finish_pull, request_id, local_blocks, peer, remote_blocks, pull),
            )
            if local_blocks or releases.optional(pull, "awaiting_kvs"):
                self._pulls[request_id] = copy

    def _finish_pull(
        self,
        request_id: str,
        local_blocks: list[int],
        peer: "NixlWorker",
        remote_blocks: list[int],
        pull: Any,
    ) -> None:
        """Copy the pulled blocks, and tell the prefill engine's worker that it can release them."""
        self._engine_blocks.write(local_blocks, peer._engine_blocks.read(remote_blocks))
        if local_blocks:
            self._engine_blocks.observer.on_kv_received(request_id)
        peer._pulled.add(pull.remote.request_id)

    def get_finished(self, finished: set[str]) -> tuple[set[str], set[str]]:
        sent = self._offered & self._pulled
        received = {request_id for request_id, copy in self._pulls.items() if self._bus.is_finished(copy)}
        self._offered, self._pulled = self._offered - sent, self._pulled - sent
        self._pulls = {
            request_id: copy for request_id, copy in self._pulls.items() if request_id not in received
        }
        return sent, received

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        """Ignore a call that only a layer-by-layer connector, or the scheduler side, has to act on."""

    wait_for_layer_load = save_kv_layer = wait_for_save = _do_nothing
    get_num_new_matched_tokens = update_state_after_alloc = build_connector_meta = _do_nothing
    request_finished_all_groups = _do_nothing
