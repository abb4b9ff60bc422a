"""Tiny real KV tensors behind the real KV connector: the shadow KV for what leaves the engine.

A position's values are a hash of every token up to it, so KV that comes back damaged, shifted or from
another prompt does not match.
"""

import dataclasses
from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.v1 import outputs

from .sequences import Sequence, Work
from .shadow import log_check
from .stand_in import HEAD_SIZE, LAYERS

_PRIME = 2**31 - 1
_EXACT_IN_FLOAT16 = 2039


def _values(tokens: list[int]) -> Any:
    """[position, layer, key and value]"""
    terms = (torch.tensor(tokens) + 1) * (torch.arange(len(tokens)) * 48271 % _PRIME + 1) % _PRIME
    lanes = torch.arange(len(LAYERS) * 2 * HEAD_SIZE) * 16807 + 69621
    mixed = (terms.cumsum(0) % _PRIME)[:, None] * lanes % _PRIME % _EXACT_IN_FLOAT16 + 1
    return mixed.to(torch.float16).reshape(len(tokens), len(LAYERS), 2 * HEAD_SIZE)


def _allocate(vllm_config: Any, kv_cache_config: Any) -> dict[str, Any]:
    from vllm.v1.worker import utils

    cache = vllm_config.cache_config
    if hasattr(cache, "get_resolved_kv_cache_layout"):
        return dict(
            utils.allocate_kv_cache(
                kv_cache_config, torch.device("cpu"), cache.get_resolved_kv_cache_layout()
            )
        )
    # LMCache takes a CPU tensor to have this layout, and misreads another without a word.
    shape = (2, kv_cache_config.num_blocks, 1, cache.block_size, HEAD_SIZE)
    return {layer: torch.zeros(shape, dtype=torch.float16) for layer in LAYERS}


class KvTransfer:
    def __init__(self, vllm_config: Any, kv_cache_config: Any) -> None:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
        from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole

        self.block_size = vllm_config.cache_config.block_size
        self.connector = KVConnectorFactory.create_connector(
            vllm_config, KVConnectorRole.WORKER, kv_cache_config
        )
        self.tensors = _allocate(vllm_config, kv_cache_config)
        self.connector.register_kv_caches(self.tensors)
        self.values: WeakKeyDictionary[Sequence, Any] = WeakKeyDictionary()

    def run(self, step: Any, work: list[Work]) -> Any:
        connector, metadata = self.connector, step.kv_connector_metadata
        connector.handle_preemptions(metadata)
        connector.bind_connector_metadata(metadata)
        connector.start_load_kv(None)
        self._compute(work)
        connector.wait_for_save()
        sent, received = connector.get_finished(step.finished_req_ids)
        report = {
            "finished_sending": sent or None,
            "finished_recving": received or None,
            "invalid_block_ids": connector.get_block_ids_with_load_errors(),
        }
        if any(
            field.name == "kv_connector_worker_meta"
            for field in dataclasses.fields(outputs.KVConnectorOutput)
        ):
            report["kv_connector_worker_meta"] = connector.build_connector_worker_meta()
        connector.clear_connector_metadata()
        return outputs.KVConnectorOutput(**report)

    def _compute(self, step: list[Work]) -> None:
        for work in step:
            if work.sequence not in self.values:
                self.values[work.sequence] = _values(work.sequence.tokens)
            values = self.values[work.sequence][work.start : work.end]
            blocks, offsets = self._slots(work.sequence, work.start, len(values))
            for index, layer in enumerate(LAYERS):
                view = self._by_slot(layer)
                view[blocks, offsets] = values[:, index].reshape(-1, *view.shape[2:])
        for work in step:  # only now, since a request may reuse what another computes in the same step
            if work.is_first:
                self._verify(work.sequence, work.start)

    def _verify(self, sequence: Sequence, reused: int) -> None:
        expected = self.values[sequence][:reused]
        blocks, offsets = self._slots(sequence, 0, len(expected))
        found = torch.stack([self._by_slot(layer)[blocks, offsets].flatten(1) for layer in LAYERS], dim=1)
        log_check(sequence.name, len(expected), int((found != expected).flatten(1).any(dim=1).sum()))

    def _slots(self, sequence: Sequence, start: int, count: int) -> tuple[Any, Any]:
        positions = torch.arange(start, start + count)
        return torch.tensor(sequence.tables[0])[positions // self.block_size], positions % self.block_size

    def _by_slot(self, layer: str) -> Any:
        """A view whose first two indices are the block and the place within it."""
        tensor = self.tensors[layer]
        return tensor.permute(1, 3, 0, 2, 4) if tensor.dim() == 5 else tensor.transpose(1, 2)
