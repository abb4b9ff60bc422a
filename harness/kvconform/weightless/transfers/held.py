"""Tiny real KV tensors, for a tier whose server copies them itself. They are that tier's shadow KV.

A position's values are a hash of its layer and of every token up to it, so KV that comes back damaged,
shifted or from another prompt does not match.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .. import releases
from ..orders import orders
from ..report import describe_group
from ..sequences import Sequence, Work
from ..shadow import first_read
from ..watcher import Watcher

_PRIME = 2**31 - 1
_EXACT_IN_FLOAT16 = 2039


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


class HeldKv:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, watcher: Watcher) -> None:
        self.tensors = releases.allocated_kv(vllm_config.cache_config, kv_cache_config, orders().head_size)
        self._config, self._watcher = kv_cache_config, watcher
        self._hashes: WeakKeyDictionary[Sequence, Any] = WeakKeyDictionary()

    @functools.cached_property
    def _groups(self) -> list[_Group]:
        """Only at the first step, since a connector may have moved the tensors."""
        return [_Group(group, self.tensors) for group in self._config.kv_cache_groups]

    def prepare(self, orders: Any) -> None:
        """Every slot is written or loaded before it is read, so none needs zeros."""

    def excuse(self, invalid: set[int], step: list[Work]) -> None:
        """Nothing makes its loads fail."""

    def run(self, _: Any, step: list[Work]) -> None:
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
