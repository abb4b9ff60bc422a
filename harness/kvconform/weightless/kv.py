"""Tiny real KV tensors behind the real KV connector: the shadow KV for what leaves the engine.

A position's values are a hash of its layer and of every token up to it, so KV that comes back damaged,
shifted or from another prompt does not match.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from . import lmcache, offload, releases
from .orders import orders
from .report import describe_group
from .sequences import Sequence, Work
from .shadow import first_read
from .steps import Judge
from .watcher import Watcher

_PRIME = 2**31 - 1
_EXACT_IN_FLOAT16 = 2039
# The connector acts on these itself. Every slot is written or loaded before it is read, so none needs zeros.
_FOLLOWED_FIELDS = frozenset(
    ["kv_connector_metadata", "has_sync_kv_loads", "has_pending_kv_transfers", "new_block_ids_to_zero"]
)


def _prefix_hashes(tokens: list[int]) -> Any:
    terms = (torch.tensor(tokens) + 1) * (torch.arange(len(tokens)) * 48271 % _PRIME + 1) % _PRIME
    return terms.cumsum(0) % _PRIME


class _Group:
    """The layers that share one block table."""

    def __init__(self, group: Any, tensors: dict[str, Any]) -> None:
        self.rules = describe_group(group)
        numbers = {layer: number for number, layer in enumerate(tensors)}
        self.layers = {numbers[layer]: releases.by_slot(tensors[layer]) for layer in group.layer_names}

    def write(self, table: list[int], hashes: Any, start: int, end: int) -> None:
        slots = self._slots(table, start, end)
        for number, view in self.layers.items():
            view[slots] = _values(hashes[start:end], number, view)

    def wrong_tokens(self, table: list[int], hashes: Any, reused: int) -> int:
        start = first_read(self.rules, reused)
        slots = self._slots(table, start, reused)
        wrong = [
            (view[slots] != _values(hashes[start:reused], number, view)).flatten(1).any(dim=1)
            for number, view in self.layers.items()
        ]
        return int(torch.stack(wrong).any(dim=0).sum())

    def _slots(self, table: list[int], start: int, end: int) -> tuple[Any, Any]:
        positions, size = torch.arange(start, end), self.rules["block_size"]
        return torch.tensor(table)[positions // size], positions % size


def _values(hashes: Any, layer: int, view: Any) -> Any:
    """What `view` should hold at the positions that have these hashes."""
    width = view[0, 0].numel()
    lanes = torch.arange(layer * width, (layer + 1) * width) * 16807 + 69621
    mixed = hashes[:, None] * lanes % _PRIME % _EXACT_IN_FLOAT16 + 1
    return mixed.to(torch.float16).reshape(len(hashes), *view.shape[2:])


class KvTransfer:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, watcher: Watcher) -> None:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
        from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole

        self.connector = KVConnectorFactory.create_connector(
            vllm_config, KVConnectorRole.WORKER, kv_cache_config
        )
        self.package = type(self.connector).__module__.partition(".")[0]
        self.tensors = releases.allocated_kv(vllm_config.cache_config, kv_cache_config, orders().head_size)
        if type(self.connector).__name__ == "OffloadingConnector":
            releases.register_copier(self.connector, self.tensors, partial(offload.Copier, self.tensors))
        else:
            self.connector.register_kv_caches(self.tensors)
            lmcache.unlink_shared_memory()
            lmcache.confirm_hooks(self.connector)
        # Only now, since a connector may have moved the tensors.
        self._groups = [_Group(group, self.tensors) for group in kv_cache_config.kv_cache_groups]
        self._hashes: WeakKeyDictionary[Sequence, Any] = WeakKeyDictionary()
        self._watcher = watcher
        self._judge = Judge(lambda _, work: self._compute(work), _FOLLOWED_FIELDS, watcher)

    def run(self, step: Any, work: list[Work]) -> Any:
        connector = self.connector
        releases.tell_of_preemptions(connector, step)
        connector.bind_connector_metadata(step.kv_connector_metadata)
        connector.start_load_kv(None)
        self._judge.run(step, work)
        connector.wait_for_save()
        lmcache.await_stores(connector)
        output = releases.transfer_output(connector, step)
        connector.clear_connector_metadata()
        return output

    def _compute(self, step: list[Work]) -> None:
        for work in step:
            for group, table, hashes in self._by_group(work.sequence):
                group.write(table, hashes, work.start, work.end)
        for work in step:  # only now, since a request may reuse what another computes in the same step
            if work.is_first:
                parts = self._by_group(work.sequence)
                wrong = max(group.wrong_tokens(table, hashes, work.start) for group, table, hashes in parts)
                self._watcher.kv_checked(work.sequence.name, work.start, wrong)

    def _by_group(self, sequence: Sequence) -> list[tuple[_Group, list[int], Any]]:
        if sequence not in self._hashes:
            output = [orders().output_token] * (sequence.most_output + 1)
            self._hashes[sequence] = _prefix_hashes(sequence.tokens + sequence.reply + output)
        hashes = self._hashes[sequence]
        return [(group, table, hashes) for group, table in zip(self._groups, sequence.tables, strict=True)]
