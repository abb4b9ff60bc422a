"""Tiny real KV tensors behind the real KV connector.

A position's values are a hash of every token up to it, so KV that comes back damaged, shifted or from
another prompt does not match.
"""

import dataclasses
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1 import outputs

LAYERS = ("model.layers.0.self_attn.attn", "model.layers.1.self_attn.attn")
HEAD_SIZE = 8
TOKEN_BYTES = len(LAYERS) * 2 * HEAD_SIZE * 2
_PRIME = 2**31 - 1
_EXACT_IN_FLOAT16 = 2039

logger = init_logger("vllm.kvconform")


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
        self.values: dict[str, Any] = {}
        self.blocks: dict[str, list[int]] = {}

    def run(self, step: Any, computed: dict[str, int]) -> Any:
        connector, metadata = self.connector, step.kv_connector_metadata
        connector.handle_preemptions(metadata)
        connector.bind_connector_metadata(metadata)
        connector.start_load_kv(None)
        self._compute(step, computed)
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

    def _compute(self, step: Any, computed: dict[str, int]) -> None:
        for name in step.finished_req_ids:
            self.values.pop(name, None)
            self.blocks.pop(name, None)
        for request in step.scheduled_new_reqs:
            self.values[request.req_id] = _values(request.prompt_token_ids)
            self.blocks[request.req_id] = list(request.block_ids[0])
            self._verify(request.req_id, request.num_computed_tokens)
        seen = step.scheduled_cached_reqs
        for name, more in zip(seen.req_ids, seen.new_block_ids, strict=True):
            kept = [] if name in seen.resumed_req_ids else self.blocks[name]
            self.blocks[name] = kept + list(more[0] if more else ())
        for name, scheduled in step.num_scheduled_tokens.items():
            values = self.values[name][computed[name] : computed[name] + scheduled]
            blocks, offsets = self._slots(name, computed[name], len(values))
            for index, layer in enumerate(LAYERS):
                view = self._by_slot(layer)
                view[blocks, offsets] = values[:, index].reshape(-1, *view.shape[2:])

    def _verify(self, name: str, reused: int) -> None:
        expected = self.values[name][:reused]
        blocks, offsets = self._slots(name, 0, len(expected))
        found = torch.stack([self._by_slot(layer)[blocks, offsets].flatten(1) for layer in LAYERS], dim=1)
        wrong = int((found != expected).flatten(1).any(dim=1).sum())
        logger.info("Request %s KV checked, reused: %d, wrong: %d", name, len(expected), wrong)

    def _slots(self, name: str, start: int, count: int) -> tuple[Any, Any]:
        positions = torch.arange(start, start + count)
        return torch.tensor(self.blocks[name])[positions // self.block_size], positions % self.block_size

    def _by_slot(self, layer: str) -> Any:
        """A view whose first two indices are the block and the place within it."""
        tensor = self.tensors[layer]
        return tensor.permute(1, 3, 0, 2, 4) if tensor.dim() == 5 else tensor.transpose(1, 2)
